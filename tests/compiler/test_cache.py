import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tensorsmith.compiler.cache import cached
from tensorsmith.errors import RunError, TensorsmithError


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fill(folder):
    (folder / "data").write_bytes(bytes(1000))


def elsewhere(keys, then="None"):
    make = f"lambda folder: ((folder / 'data').write_bytes(bytes(1000)), {then})"
    code = "import os\nfrom tensorsmith.compiler.cache import cached\n"
    code += f"for key in {keys!r}: cached('stage', key, {make})"
    return subprocess.run([sys.executable, "-c", code], check=False).returncode


def entries(root):
    return sorted(path.name for path in (root / "stage").iterdir())


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"1" * 1000), lambda path: path.unlink()])
def test_an_entry_is_reused_until_it_is_damaged(damage):
    folder, hit = cached("stage", "a", fill)
    assert not hit
    assert cached("stage", "a", pytest.fail) == (folder, True)
    damage(folder / "data")
    assert cached("stage", "a", fill) == (folder, False)
    assert (folder / "data").read_bytes() == bytes(1000)


def test_what_a_killed_writer_left_is_not_trusted_and_is_removed(root):
    assert elsewhere("a", then="os._exit(9)") == 9
    assert len(entries(root)) == 1
    assert not cached("stage", "a", fill)[1]
    assert entries(root) == ["a"]


def test_a_full_disk_leaves_nothing(root):
    def make(folder):
        fill(folder)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match=r"No space.*TENSORSMITH_CACHE"):
        cached("stage", "a", make)
    assert entries(root) == []


def test_writers_of_one_key_at_once_get_one_whole_entry(root):
    both = Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        found = list(
            pool.map(lambda _: cached("stage", "a", lambda f: (both.wait(20), fill(f)))[0], range(2))
        )
    assert [len((folder / "data").read_bytes()) for folder in found] == [1000, 1000]
    assert entries(root) == ["a"]


def test_eviction_takes_the_least_recently_used_that_is_not_in_use(root, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_CACHE_GIB", f"{3500 / 2**30:.12f}")
    cached("stage", "a", fill)
    assert [elsewhere(keys) for keys in ("bc", "b", "d")] == [0, 0, 0]
    assert entries(root) == ["a", "b", "d"]


def test_bad_settings_name_their_variable(root, monkeypatch):
    root.write_text("a file")
    with pytest.raises(RunError, match="Set TENSORSMITH_CACHE"):
        cached("stage", "a", fill)
    monkeypatch.setenv("TENSORSMITH_CACHE_GIB", "lots")
    with pytest.raises(TensorsmithError, match="TENSORSMITH_CACHE_GIB is 'lots'"):
        cached("stage", "a", fill)
