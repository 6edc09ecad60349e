"""Runs a graph from the middle of the pipeline, by building a throwaway CPU engine from it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from tensorsmith.progress import ignore
from tensorsmith.runtime.executor import Executor
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.targets import BUILDERS


@contextmanager
def trial_engine(model: ir.Model, scratch: Path, target: str = "cpu") -> Iterator[Executor]:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        record = BUILDERS[target](model, Path(name) / target, ignore)
        executor = Executor(Path(name), record, usable_cpus())
        try:
            yield executor
        finally:
            executor.close()
