"""Runs one target's model on ONNX Runtime's CPU provider."""

from __future__ import annotations

import ctypes
import os
import re
import weakref
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnxruntime

from tensorsmith.adapters import HEADS, INDEX, SLOTS, STORE
from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.decoder import PoolRecord
from tensorsmith.dialect import DOMAIN, LOOKUP_NODE
from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.runtime import kernels
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Pins
from tensorsmith.runtime.executors.steps import BoundSteps
from tensorsmith.runtime.tables.huge_pages import read_into_huge_pages
from tensorsmith.runtime.tables.store import OpenTables, file_error
from tensorsmith.runtime.tables.totals import add_tables
from tensorsmith.runtime.threads import usable_cpus
from tensorsmith.signature import Batch

FATAL_ONLY = 4
LONGEST_SETTING = 2048
"""Threads whose pins take more letters keep the CPUs of the thread that loads."""
EXACT = {
    "session.disable_quant_qdq": "1",
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.x64quantprecision": "1",
}
"""Without these, ONNX Runtime rounds or saturates where an already quantized model does not ask for it."""


class CpuExecutor:
    """Takes batches that are already checked. Safe to call from many threads."""

    def __init__(
        self,
        folder: Path,
        target: TargetRecord,
        threads: int,
        pins: Pins = (),
        *,
        takes_turns: bool = False,
        maps_tables: bool = False,
    ) -> None:
        """One that `takes_turns` with other sessions leaves them the cores as soon as it is done.

        One that `maps_tables` holds no copy of any, and leaves the hashes of their files to the caller.
        """
        if str(folder) != str(folder).encode(errors="replace").decode():
            raise ArtifactError(
                f"ONNX Runtime cannot open {folder}, whose path is not UTF-8. Use another folder"
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = FATAL_ONLY
        for key, value in EXACT.items():
            options.add_session_config_entry(key, value)
        if threads > usable_cpus():
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if takes_turns:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        # The first thread is the caller's. CPUs count from 1 here.
        affinities = ";".join(",".join(str(cpu + 1) for cpu in core) for core in pins[1:])
        if 0 < len(affinities) <= LONGEST_SETTING:
            options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
        if not target.prepack:
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.vector_path: str | None = None
        if DOMAIN in target.needs:
            self.vector_path = kernels.vector_path()
            options.register_custom_ops_library(str(kernels.library_path()))
        # The session reads these arrays in place, so they live as long as it does.
        arrays = read_into_huge_pages(folder / f"{target.model}.data", [] if maps_tables else target.tables)
        self._copied = arrays.figures
        self._tables = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()
        }
        for name, table in self._tables.items():
            options.add_initializer(name, table)
        beside = (folder / target.model).parent
        self._stored = (
            OpenTables(beside, target.table_files, mapped=maps_tables) if target.table_files else None
        )
        try:
            with self._stored.offered() if self._stored else nullcontext():
                self.session = onnxruntime.InferenceSession(
                    str(folder / target.model),
                    options,
                    providers=["CPUExecutionProvider"],
                    enable_fallback=False,
                    disabled_optimizers=[] if target.fold_constants else ["ConstantFolding"],
                )
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise RunError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {target.model}, which needs the operator "
                f"sets {target.needs}: {error}"
            ) from error
        self._outputs = [output.name for output in self.session.get_outputs()]
        # The Python wrapper checks the feed again, which is a third of a small model's call.
        self._run = getattr(self.session, "_sess", self.session).run
        # Given none, ONNX Runtime makes new options for each call.
        self._run_options = onnxruntime.RunOptions()
        self._release = weakref.finalize(self, _keep_if_inherited, self.session, os.getpid())

    def run(self, batch: Batch) -> Batch:
        try:
            return dict(zip(self._outputs, self._run(self._outputs, batch, self._run_options)))  # noqa: B905
        except Exception as error:
            raise _explain(str(error), batch) from error

    def run_bound(self, binding: onnxruntime.IOBinding) -> None:
        """Runs on buffers that the caller has bound to `session`."""
        try:
            self.session._sess.run_with_iobinding(binding._iobinding, self._run_options)
        except RuntimeError as error:
            raise file_error(str(error)) or RunError(f"the engine failed in a step: {error}") from error

    def share(self, slots: Slots) -> None:
        """The session reads them in place."""

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> BoundSteps:
        return BoundSteps(self, pool, vocabulary, slots)

    def stats(self) -> dict[str, Any]:
        tables = {"tables": self._stored.stats() if self._stored else {}, "copied_tables": self._copied}
        return {"vector_path": self.vector_path} | add_tables([tables])

    def close(self) -> None:
        """Frees the weights now, for an owner that knows that no call is in flight."""
        self._release()
        del self.session, self._run, self._tables, self._stored


def _keep_if_inherited(session: onnxruntime.InferenceSession, owner: int) -> None:
    """Freeing a session joins its threads. A forked child has none of them, and would hang or crash."""
    if os.getpid() != owner:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


def _explain(message: str, batch: Batch) -> Exception:
    if kernels.INPUT_ERROR_PREFIX in message:
        return InputError(message.partition(kernels.INPUT_ERROR_PREFIX)[2].strip())
    if error := file_error(message):
        return error
    shapes = ", ".join(
        f"{name} {list(array.shape)}"
        for name, array in batch.items()
        if name not in (SLOTS, STORE, INDEX, HEADS)
    )
    if found := re.search(rf"Name:'{LOOKUP_NODE}(.*)__\d+'.*idx=(-?\d+) .*\[-(\d+),", message):
        index, rows = int(found[2]), int(found[3])
        return InputError(
            f"table {found[1]!r} got the id {index + rows if index < 0 else index}, computed from {shapes}. "
            f"Valid ids are 0 to {rows - 1} (a table of {rows} rows)"
        )
    if "out of data bounds" in message:
        return InputError(f"an index computed from the inputs ({shapes}) is negative or too large: {message}")
    return RunError(f"the engine failed on {shapes}: {message}")
