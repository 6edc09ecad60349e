"""Runs a target's engine on its device, one module or folder a device."""

from __future__ import annotations

from pathlib import Path

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.runtime.executors.base import Executor, Pins
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.executors.hosted import Hosted


def open_executor(folder: Path, name: str, target: TargetRecord, threads: int, pins: Pins = ()) -> Executor:
    """Raises a `TensorsmithError` if the target cannot run here."""
    executor = _open_device(folder, name, target, threads, pins)
    return Hosted(executor, folder, target.host, threads, pins) if target.host else executor


def _open_device(folder: Path, name: str, target: TargetRecord, threads: int, pins: Pins) -> Executor:
    # Imported late, since `onnx` alone would triple the time that a CPU engine or a rank takes to start.
    if name == "cuda":
        from tensorsmith.runtime.executors.cuda import open_cuda

        return open_cuda(folder, target)
    if name == "tensorrt":
        from tensorsmith.runtime.executors.tensorrt import TensorRtExecutor

        return TensorRtExecutor(folder, target)
    return CpuExecutor(folder, target, threads, pins)
