"""How much more memory this process may take."""

from __future__ import annotations

import math
import re
from pathlib import Path

from tensorsmith.runtime.threads import memory_limit

# A container's limit and its counter of memory that cannot be reclaimed, in cgroup v2 and v1.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "anon"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def available_memory(root: Path = Path("/")) -> int | None:
    """The lesser of what the host and the container have left, in bytes. None where the system does not say."""
    left = []
    if (kibibytes := _number(root / "proc/meminfo", "MemAvailable:")) is not None:
        left.append(kibibytes * 1024)
    for folder, limit_file, counter in _CGROUPS:
        if (limit := _number(root / folder / limit_file, "")) is not None:
            left.append(max(0, limit - (_number(root / folder / "memory.stat", f"{counter} ") or 0)))
    if (tightest := memory_limit(root)) < math.inf:
        left.append(int(tightest))
    return min(left, default=None)


def _number(path: Path, prefix: str) -> int | None:
    try:
        found = re.search(rf"^{prefix} *(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
