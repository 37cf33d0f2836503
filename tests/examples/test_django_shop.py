"""examples/django_shop, run as its README says."""

import shutil
from urllib.parse import urlsplit

import pytest

from tests.test_docs import blocks, follow


@pytest.fixture
def folder(example, tmp_path):
    leftovers = shutil.ignore_patterns(".semel", "db.sqlite3*")
    return shutil.copytree(example, tmp_path / "copy", ignore=leftovers)


def test_demo_books_a_payment_sent_twice_once(example, folder):
    [ending] = blocks(example / "README.md", "text")
    output = follow(example / "README.md", folder)
    assert output.endswith(ending)
    assert output.count("We have received 25.00 EUR.") == 1


@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_own_tests_pass(scratch, folder, processes):
    servers = {}
    if scratch:
        url = urlsplit(scratch)
        servers = {"PGHOST": url.hostname, "PGPORT": url.port, "PGDATABASE": url.path[1:]}
        servers |= {"PGUSER": url.username, "PGPASSWORD": url.password or ""}
    tests = processes.python("-m", "pytest", cwd=folder, **servers)
    assert await tests.exited(590) == 0
    assert "5 passed" in tests.output
