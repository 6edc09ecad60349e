"""A closed loop of one-row requests from wrk, which takes little CPU from the server. Every answer is checked."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.serving.work import TOLERANCE

SCRIPT = Path(__file__).with_name("checked.lua")


@dataclass(frozen=True)
class Round:
    rate: float
    p50_ms: float
    p99_ms: float


def require_wrk() -> None:
    if shutil.which("wrk") is None:
        raise SystemExit("this benchmark needs wrk. Run: apt-get install wrk")


def drive(
    url: str, bodies: Sequence[bytes], answers: Sequence[float], connections: int, seconds: int
) -> Round:
    """A reply must hold its request's number as `id`, and the answer as the first value of `data`."""
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(b"%r %b\n" % pair for pair in zip(answers, bodies, strict=True))
        file.flush()
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", f"--script={SCRIPT}"]
        printed = subprocess.check_output(["wrk", *options, url, "--", file.name, str(TOLERANCE)])
    found = json.loads(printed.splitlines()[-1])
    if found["failed"] or not 0 < found["right"] == found["requests"]:
        raise RuntimeError(f"{url} gave wrong answers or none: {found}")
    return Round(found["requests"] * 1e6 / found["microseconds"], found["p50"] / 1000, found["p99"] / 1000)
