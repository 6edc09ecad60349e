import errno
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import TableRecord
from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.numa.policy import Policy
from tensorsmith.runtime.tables import offers, pages, sharing
from tensorsmith.runtime.tables.huge_pages import read_into_huge_pages
from tensorsmith.runtime.tables.sharing import shared_memory
from tests.onnx_files import parse
from tests.towers import write_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sharing needs Linux")

SIZE = 3 * pages.HUGE_PAGE + 12_345
HOLDER = """
import sys, time
from tensorsmith.runtime.tables.sharing import shared_memory
size, made = int(sys.argv[2]), []

def fill(view):
    made.append(time.sleep(0.1))
    view[:] = b"x" * size

print(flush=True), input()
region = shared_memory(sys.argv[1], size, fill, lambda view: view.tobytes() == b"x" * size)
print(len(made), region.view.tobytes() == b"x" * size, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def key():
    return uuid.uuid4().hex


def take(key, fills, content=b"x", **options):
    def fill(view):
        fills.append(len(view))
        view[:] = content * SIZE

    return shared_memory(key, SIZE, fill, lambda view: view.tobytes() == content * SIZE, **options)


def mapped(process, field):
    """In bytes, over a process's tables."""
    parts = re.findall(r"memfd:tensorsmith-table.*?VmFlags", Path(f"/proc/{process}/smaps").read_text(), re.S)
    return 1024 * sum(int(re.search(rf"\n{field}: +(\d+)", part)[1]) for part in parts)


def test_processes_that_start_at_once_hold_one_copy_which_outlives_its_maker(key):
    with ExitStack() as stack:
        command = [sys.executable, "-c", HOLDER, key, str(SIZE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        holders = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        for each in holders:
            stack.callback(each.kill)
            each.stdout.readline()
        for each in holders:
            each.stdin.write("\n")
        answers = {each.stdout.readline().strip(): each for each in holders}
        assert set(answers) == {"0 True", "1 True"}
        for each in holders:
            assert mapped(each.pid, "Rss") >= SIZE
            assert mapped(each.pid, "Pss") == pytest.approx(SIZE / 2, rel=0.01)
        answers["1 True"].kill()
        answers["1 True"].wait()
        region = take(key, fills := [])
        assert (fills, region.shared) == ([], True)
    name = sharing._name(key, SIZE)
    assert len(list(offers.offered(name))) == 1
    del region
    assert name not in offers.SOCKETS.read_text(errors="replace")


@pytest.mark.skipif(not pages.has_huge_pages(), reason="ordinary tables are copied only into huge pages")
def test_two_engines_hold_one_copy_of_an_ordinary_table_and_of_pinned_rows(tmp_path):
    table = np.random.default_rng(0).random((40_003, 61), np.float32)
    model = parse("g (int64[batch] ids) => (float[batch, 61] y) { y = Gather(table, ids) }", table=table)
    np.savez(tmp_path / "log.npz", ids=np.tile(np.arange(0, 40_000, 7), 4))
    tiered = {"place_tables": {"access_log": "../log.npz", "memory": "3MiB"}}
    paths = [
        tensorsmith.compile(write_recipe(tmp_path / name, model, passes=passes), tmp_path / name / "out")
        for name, passes in (("plain", {}), ("tiered", tiered))
    ]
    engines = [tensorsmith.load(path) for path in paths]
    pinned = engines[1].stats()["tables"]["table"]["shared_bytes"]
    assert pinned > 1 << 20
    assert engines[0].stats()["copied_tables"]["table"]["shared_bytes"] == table.nbytes
    code = "import sys, tensorsmith; held = list(map(tensorsmith.load, sys.argv[1:])); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *paths], **pipes) as other:
        other.stdout.readline()
        share = mapped(other.pid, "Pss")
        other.communicate(b"\n")
    assert share == pytest.approx((table.nbytes + pinned) / 2, rel=0.01)


def test_it_is_aligned_and_cannot_be_changed(key):
    region = take(key, [])
    assert region.address % pages.HUGE_PAGE == 0
    assert np.frombuffer(region.view, np.uint8).ctypes.data == region.address
    assert region.view.readonly
    [file] = offers.offered(sharing._name(key, SIZE))
    for change in (lambda: os.truncate(file.path, 0), lambda: Path(file.path).write_bytes(b"y")):
        with pytest.raises(PermissionError):
            change()
    if region.huge_pages:
        assert region.view.tobytes() == b"x" * SIZE
        assert mapped("self", "ShmemPmdMapped") >= 3 * pages.HUGE_PAGE


def test_an_array_keeps_the_memory_and_its_offer(key):
    array = np.frombuffer(take(key, fills := []).view, np.uint8)
    take(key, fills)
    assert (len(fills), array[-1]) == (1, ord("x"))


def test_a_copy_that_fails_the_check_is_passed_over(key):
    fills = []
    regions = [take(key, fills, content) for content in (b"a", b"b", b"b", b"a")]
    assert [bytes(each.view[:1]) for each in regions] == [b"a", b"b", b"b", b"a"]
    assert len(fills) == 2


def test_another_users_copy_is_never_attached(key):
    if os.geteuid():
        pytest.skip("only root can hand a file to another user")
    held = take(key, fills := [])
    [file] = offers.offered(sharing._name(key, SIZE))
    os.fchown(file.number, 65534, 65534)
    assert take(key, fills).shared == held.shared
    assert len(fills) == 2


def test_a_turn_that_nobody_uses_only_delays(key, monkeypatch):
    monkeypatch.setattr(sharing, "GRACE_SECONDS", 0.02)
    taken = offers.claim(sharing._name(key, SIZE))
    assert taken
    assert take(key, []).shared


def test_a_filler_that_fails_hands_on_its_turn(key):
    begun = threading.Event()

    def fail(view):
        begun.set()
        time.sleep(0.05)
        raise ArtifactError("cut short")

    with ThreadPoolExecutor(1) as pool:
        failed = pool.submit(shared_memory, key, SIZE, fail, lambda view: True)
        begun.wait()
        assert take(key, fills := []).shared
    assert isinstance(failed.exception(), ArtifactError)
    assert fills == [SIZE]
    assert not list(offers.offered(sharing._name(key, SIZE)))


def test_each_numa_node_has_its_own_copy(key, monkeypatch):
    fills, regions = [], []
    for node in (0, 1, 0):
        monkeypatch.setattr(sharing, "get_policy", lambda node=node: Policy(2, (node,)))
        regions.append(take(key, fills))
    assert len(fills) == 2


def test_where_sharing_is_refused_the_copy_is_private_and_says_why(key, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "memfd_create", refuse)
    region = take(key, [])
    assert region.view.tobytes() == b"x" * SIZE
    assert region.figures()["shared_bytes"] == 0
    assert "Operation not permitted" in region.figures()["why_private"]


@pytest.mark.skipif(not pages.has_huge_pages(), reason="this system has no transparent huge pages")
class TestOrdinaryTables:
    def test_private_huge_pages_come_before_shared_small_ones(self, key, monkeypatch):
        monkeypatch.setattr(pages.Pages, "collapse", lambda self: False)
        small, huge = take(key, []), take(key, [], huge_first=True)
        assert (small.shared, small.huge_pages, huge.shared, huge.huge_pages) == (True, False, False, True)
        assert huge.view.tobytes() == b"x" * SIZE

    def test_a_table_that_differs_in_its_last_byte_is_another(self, tmp_path):
        path, record = tmp_path / "data", TableRecord("t", "uint8", [900_001, 11], 77)
        content = bytearray(os.urandom(77 + 900_001 * 11))
        copies = []
        for last in (1, 2):
            content[-1] = last
            path.write_bytes(content)
            copies.append(read_into_huge_pages(path, [record])["t"])
        assert [each[-1, -1] for each in copies] == [1, 2]
        assert copies[1].tobytes() == content[77:]
        path.write_bytes(content[:-1])
        with pytest.raises(ArtifactError, match="cut short"):
            read_into_huge_pages(path, [record])
