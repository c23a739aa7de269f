import errno

import pytest
from numba.core import caching, config

from incrowd.jit import announce_compilation, jit


def add_one(value):
    return value + 1


def raise_disk_error(*_):
    raise OSError(errno.EROFS, "Read-only file system")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "save")],
    ids=["no writable directory", "full disk"],
)
def test_kernel_runs_without_usable_cache(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, raise_disk_error)
    assert jit()(add_one)(1) == 2


def test_only_first_run_announces_compilation(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    messages = []
    for value, options in ((1, {}), (1, {}), (1.5, {"is_announced": False})):
        announce_compilation.cache_clear()
        assert jit(**options)(add_one)(value) == value + 1
        messages.append(capsys.readouterr().err)
    announce_compilation()
    assert ["Compiling" in message for message in messages] == [True, False, False]
