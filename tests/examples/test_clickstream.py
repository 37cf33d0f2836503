import shutil
import sqlite3
from contextlib import closing

import pytest

from semel.testing import crashtest
from tests.test_docs import follow


def test_readme_counts_and_uploads_each_good_click_once(example, tmp_path):
    folder = shutil.copytree(example, tmp_path / "copy", ignore=shutil.ignore_patterns(".semel"))
    output = follow(example / "README.md", folder)
    assert "invalid" in output and "rejected" in output
    assert [output.count(f'"id": "c-{n}"') for n in range(1, 8)] == [1, 1, 1, 0, 1, 0, 1]
    with closing(sqlite3.connect(folder / ".semel/store.db")) as store:
        rows = store.execute("select * from views order by page").fetchall()
    assert rows == [("/", 3), ("/pricing", 2)]


@pytest.mark.slow
def test_loader_ends_the_same_wherever_it_is_killed(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    click = {"id": "c-1", "visitor": "ann", "page": "/"}
    report = crashtest("loader:app", [{"topic": "clicks", "id": "c-1", "payload": click}])
    assert {"load", "upload"} <= {trial.boundary.handler for trial in report.trials}
