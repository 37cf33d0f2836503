"""docs/django.md, followed in a project that Django has just made."""

import sqlite3
from contextlib import closing

import pytest

from tests.test_docs import ROOT, blocks, follow, run


@pytest.mark.slow
def test_guide_books_one_payment_and_its_tests_pass(tmp_path):
    page = ROOT / "docs/django.md"
    run(tmp_path, "django-admin", "startproject", "config", ".")
    run(tmp_path, "django-admin", "startapp", "shop")
    for block in blocks(page, "py"):
        with (tmp_path / block.split()[1]).open("a") as file:
            file.write(block)
    output = follow(page, tmp_path)
    assert "1 done, 1 duplicate" in output and "Ran 2 tests" in output
    with closing(sqlite3.connect(tmp_path / "db.sqlite3")) as db:
        assert db.execute("select order_id, cents from shop_payment").fetchall() == [(1, 250)]
