import os
import subprocess

import pytest

import semel
from tests.compatibility.releases import RELEASED, Release, install_released


@pytest.fixture(scope="session")
def _released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    try:
        install_released(folder)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        reason = (
            f"git cannot read commit {RELEASED} ({getattr(error, 'stderr', error)!r}). "
            "Install git, and use a clone with its whole history: git fetch --unshallow."
        )
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return folder


@pytest.fixture
def old(_released, processes, tmp_path, broker_url, store_url):
    urls = {"SEMEL_BROKER": broker_url, "SEMEL_STORE": store_url}
    return Release("0.1.0", [_released], processes, tmp_path, **urls)


@pytest.fixture
def new(processes, tmp_path, broker_url, store_url):
    urls = {"SEMEL_BROKER": broker_url, "SEMEL_STORE": store_url}
    return Release(semel.__version__, [], processes, tmp_path, **urls)
