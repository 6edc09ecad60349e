import mmap
import os
import threading
from contextlib import closing

import pytest

from tensorsmith.runtime.perf_events import CACHE_EVENTS, NO_COUNTERS, Counters, Event

PAGE_FAULTS = Event(1, 2)


def touch(pages):
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for page in range(pages):
            memory[page * mmap.PAGESIZE] = 1


def test_a_software_counter_sees_old_and_new_threads():
    go = threading.Event()
    old = threading.Thread(target=lambda: go.wait() and touch(1000))
    old.start()
    files = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with closing(Counters([os.getpid()], {"faults": PAGE_FAULTS, "unknown": Event(1, 9999)})) as counters:
        go.set()
        (new := threading.Thread(target=touch, args=[2000])).start()
        touch(4000)
        old.join(), new.join()
        counts, missing = counters.read()
    if "faults" in missing:
        pytest.skip(f"no counter can be opened here: {missing['faults']}")
    assert 7000 <= counts["faults"] < 7900
    assert missing == {"unknown": NO_COUNTERS}
    assert len(os.listdir("/proc/self/fd")) <= files  # noqa: PTH208


def test_each_hardware_event_has_a_count_or_a_reason():
    with closing(Counters([os.getpid()])) as counters:
        touch(100)
        counts, missing = counters.read()
    assert sorted([*counts, *missing]) == sorted(CACHE_EVENTS)
