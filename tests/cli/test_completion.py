import os
import subprocess
import sys
from pathlib import Path

TYPING = """
semel --install-completion > /dev/null && source ~/.bashrc
complete_with=$(complete -p semel | sed -E 's/.*-F ([^ ]+).*/\\1/')
for line in "semel dlq rep" "semel run --log-format j"; do
    COMP_WORDS=($line) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    $complete_with semel
    echo "${COMPREPLY[@]}"
done
"""


def test_bash_completes_commands_and_values_once_completion_is_installed(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"HOME": str(tmp_path), "PATH": path}
    shell = subprocess.run(["bash", "-c", TYPING], env=environment, capture_output=True, text=True)
    assert shell.stdout.split() == ["replay", "json"], shell.stderr


async def test_as_part_of_another_command_it_offers_no_completion(processes, tmp_path):
    program = "from semel.cli import main; main(['--install-completion'], 'manage.py semel')"
    command = processes.python("-c", program, HOME=tmp_path)
    assert await command.exited() == 2 and "No such option" in command.log
