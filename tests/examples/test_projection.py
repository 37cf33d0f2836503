import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.test_docs import ROOT, follow


def test_readme_holds_the_faulty_key_and_ends_with_the_table_it_shows(example, tmp_path):
    folder = shutil.copytree(example, tmp_path / "copy", ignore=shutil.ignore_patterns(".semel"))
    output = follow(example / "README.md", folder)
    assert "customer 3 is held" in output
    assert output.count("message e-4, dead letter") == 2
    with closing(sqlite3.connect(folder / ".semel/store.db")) as store:
        rows = store.execute("select * from customers order by id").fetchall()
    assert rows == [(1, "new@example.com"), (3, "three@example.com")]


@pytest.mark.slow
def test_the_runbook_rebuilds_a_spoiled_table(example, tmp_path, redis_url):
    folder = shutil.copytree(example, tmp_path / "copy", ignore=shutil.ignore_patterns(".semel"))
    urls = f"export SEMEL_BROKER={redis_url} SEMEL_STORE=sqlite:///store.db\n"
    follow(example / "README.md", folder, urls)
    with closing(sqlite3.connect(folder / "store.db")) as store:
        store.executescript("update customers set email = 'spoiled'")
        output = follow(ROOT / "docs/rebuilding.md", folder, urls)
        rows = store.execute("select * from customers order by id").fetchall()
    assert "runs again for 6 done messages" in output
    assert rows == [(1, "new@example.com"), (3, "three@example.com")]
