import os
from pathlib import Path

import pytest
from hypothesis import settings

from incrowd.jit import announce_compilation

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of public data and the independent scorer, which is not part of the project."""
    directory = Path(os.environ.get("INCROWD_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip(f"needs the public data sets in {directory}; set INCROWD_SHARED")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _never_the_users_ledger(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INCROWD_LEDGER", str(tmp_path_factory.mktemp("ledger") / "ledger.sqlite"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _announce_compilation_first():
    """So that no test's output depends on whether its kernels are cached."""
    announce_compilation()


@pytest.fixture(autouse=True)
def ledger_path(tmp_path_factory, monkeypatch):
    """Each test has a ledger of its own."""
    path = tmp_path_factory.mktemp("ledger") / "ledger.sqlite"
    monkeypatch.setenv("INCROWD_LEDGER", str(path))
    return path
