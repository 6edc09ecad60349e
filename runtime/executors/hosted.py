"""A GPU's executor whose tiered tables stay on the host: their lookups run first, and their results are fed to it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, Protocol

from tensorsmith.artifact.manifest import HostRecord
from tensorsmith.decoder import PoolRecord
from tensorsmith.errors import RunError
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Pins
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Batch

NO_STEPS = "an engine with tables on the host runs batches, and no decoder's steps"


class Fed(Protocol):
    def run(self, batch: Batch) -> Batch: ...

    def share(self, slots: Slots) -> None: ...

    def stats(self) -> dict[str, Any]: ...


class Lookups:
    def __init__(self, folder: Path, record: HostRecord, threads: int, pins: Pins = ()) -> None:
        self.executor = CpuExecutor(folder, record.graph, threads, pins, takes_turns=True)
        self.inputs = [each.name for each in self.executor.session.get_inputs()]
        self.outputs = [each.name for each in self.executor.session.get_outputs()]

    def run(self, batch: Batch) -> Batch:
        return self.executor.run({name: batch[name] for name in self.inputs})


class Hosted:
    """Lookups take no turn on the device, so one caller's overlap with another's work there."""

    def __init__(self, device: Fed, folder: Path, record: HostRecord, threads: int, pins: Pins = ()) -> None:
        self._device = device
        self._lookups = Lookups(folder, record, threads, pins)
        self._host_only = set(record.only_inputs)

    def inputs(self, of_device: Iterable[str]) -> list[str]:
        return sorted({*of_device, *self._lookups.inputs}.difference(self._lookups.outputs))

    def run(self, batch: Batch) -> Batch:
        rest = {name: array for name, array in batch.items() if name not in self._host_only}
        return self._device.run(rest | self._lookups.run(batch))

    def share(self, slots: Slots) -> None:
        self._device.share(slots)

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> NoReturn:
        raise RunError(NO_STEPS)

    def stats(self) -> dict[str, Any]:
        return self._lookups.executor.stats() | self._device.stats()

    def close(self) -> None:
        self._lookups.executor.close()
        del self._device
