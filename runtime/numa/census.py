"""What the kernel says has happened: this process's pages on each node, and the machine's NUMA misses."""

from __future__ import annotations

import mmap
import os
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorsmith.runtime.numa.topology import node_folders, system_root
from tensorsmith.runtime.tables.sharing import NAME
from tensorsmith.runtime.threads import read_text

REST = 20
"""A count walks the page tables, so it is used again until it is this many times as old as it took."""
LONGEST_WAIT_SECONDS = 0.05
"""A count that took longer is renewed in the background."""
EVENTS = {"misses": "numa_miss", "remote_allocations": "other_node"}
ON_NODE = re.compile(r" N([0-9]+)=([0-9]+)")
FIELD = re.compile(r" (file|anon|mapped|kernelpagesize_kB)=(\S+)")


class Pages(NamedTuple):
    """By node, in pages of the smallest size. A node's number is a string, as JSON would make it."""

    total: Counter[str]
    private: Counter[str]
    """Those that it has allocated, and its copies of tables, which other processes on the node may share."""
    of_files: Counter[str]
    """Those of an artifact's files, in the page cache."""


def count_pages(text: str, folder: Path | None = None) -> Pages:
    """`text` is a process's `numa_maps`."""
    pages = Pages(Counter(), Counter(), Counter())
    prefix = folder and re.sub(r"[\n\t= ]", lambda found: f"\\{ord(found[0]):03o}", f"{folder}/")
    for line in text.split("\n"):
        if not (counts := ON_NODE.findall(line)):
            continue
        fields = dict(FIELD.findall(line))
        scale = max(1, int(fields.get("kernelpagesize_kB", 0)) * 1024 // mmap.PAGESIZE)
        # `mapped` is left out where it equals `anon`.
        private = "anon" in fields and "mapped" not in fields
        private = private or fields.get("file", "").startswith(f"/memfd:{NAME}")
        cached = prefix and fields.get("file", "").startswith(prefix)
        for node, count in counts:
            pages.total[node] += int(count) * scale
            if private or cached:
                (pages.private if private else pages.of_files)[node] += int(count) * scale
    return pages


def read_pages(folder: Path | None = None) -> Pages:
    return count_pages(read_text(Path("/proc/self/numa_maps")), folder)


def add_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


def with_ranks(own: dict[str, Any], ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """The caller's figures, with the pages of its ranks on this host, and the refusals of all."""
    host = socket.gethostname()
    here = [own, *(rank["numa"] for rank in ranks if rank["host"] == host and rank["pid"] != os.getpid())]
    refused = [each for rank in ranks for each in rank["numa"]["refused"]]
    pages = {key: add_counts(each[key] for each in here) for key in ("pages", "file_pages", "loaded_pages")}
    return own | pages | {"refused": list(dict.fromkeys(refused))}


class Census:
    """Any thread may ask, and often. Where the kernel has no NUMA support, the figures are empty."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._nodes = node_folders(system_root())
        self._start = self._events()
        self._pages = count_pages("")
        self._cost = self._due = 0.0

    def figures(self) -> dict[str, Any]:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REST * self._cost
            if self._cost < LONGEST_WAIT_SECONDS:
                self._count()
            else:
                with suppress(RuntimeError):  # No thread can be started, so the last count stands.
                    threading.Thread(target=self._count, name="tensorsmith census", daemon=True).start()
        pages, start = self._pages, self._start
        return {
            "page_bytes": mmap.PAGESIZE,
            "pages": dict(pages.total),
            "file_pages": dict(pages.of_files),
            **{
                name: {node: count - start[name].get(node, count) for node, count in counts.items()}
                for name, counts in self._events().items()
            },
        }

    def _count(self) -> None:
        started = time.thread_time()
        self._pages = read_pages(self._folder)
        self._cost = time.thread_time() - started
        self._due = time.monotonic() + REST * self._cost

    def _events(self) -> dict[str, dict[str, int]]:
        events: dict[str, dict[str, int]] = {name: {} for name in EVENTS}
        for node, folder in self._nodes.items():
            counts = dict(re.findall(r"(\w+) ([0-9]+)", read_text(folder / "numastat")))
            for name, key in EVENTS.items():
                if key in counts:
                    events[name][str(node)] = int(counts[key])
        return events
