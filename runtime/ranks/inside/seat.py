"""What a rank opens its shards with, beside their files: its peers and, for a GPU target, its GPU and NCCL."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from tensorsmith.artifact.manifest import TargetRecord
from tensorsmith.decoder import PoolRecord
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.runtime.adapters.slots import Slots
from tensorsmith.runtime.executors.base import Feed, Pins, StepShape
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.executors.hosted import Hosted
from tensorsmith.runtime.executors.peers import Peers
from tensorsmith.runtime.executors.segments.host import HostSegments
from tensorsmith.runtime.gpu.nccl import Communicator, load_nccl
from tensorsmith.runtime.ranks.gpus import require_gpus
from tensorsmith.signature import Batch


class LegSteps(Protocol):
    def run_leg(self, shape: StepShape, feed: Feed, given: Batch) -> Batch: ...


class LegExecutor(Protocol):
    def run(self, batch: Batch) -> Batch: ...

    def share(self, slots: Slots) -> None: ...

    def open_steps(self, pool: PoolRecord, vocabulary: int, slots: Slots | None) -> LegSteps: ...

    def stats(self) -> dict[str, Any]: ...


class Seat:
    def __init__(self, target: str, peers: Peers, gpu: int, sharers: int) -> None:
        """`sharers` counts the ranks that see the same GPUs, and `gpu` is this one's number among them."""
        self._target, self._peers, self._gpu = target, peers, gpu
        self._link = None
        if target in GPU_TARGETS:
            require_gpus(target, sharers)
            self._link = Communicator(load_nccl(), peers) if peers.size > 1 else None

    def open(
        self, folder: Path, shard: TargetRecord, gives: Sequence[str], threads: int, pins: Pins
    ) -> tuple[LegExecutor, list[str]]:
        """The executor, and the names of its inputs."""
        executor, inputs = self._open_device(folder, shard, gives, threads, pins)
        if shard.host is None:
            return executor, inputs
        hosted = Hosted(executor, folder, shard.host, threads, pins)
        return hosted, hosted.inputs(inputs)

    def _open_device(
        self, folder: Path, shard: TargetRecord, gives: Sequence[str], threads: int, pins: Pins
    ) -> tuple[LegExecutor, list[str]]:
        """A new kind of shard has its line here."""
        if self._target == "tensorrt":
            from tensorsmith.runtime.executors.tensorrt import TensorRtExecutor

            planned = TensorRtExecutor(folder, shard, self._gpu, self._link)
            return planned, planned.inputs
        if self._target == "cuda":
            from tensorsmith.runtime.executors.cuda import open_device
            from tensorsmith.runtime.executors.segments.device import DeviceSegments

            on_device = DeviceSegments(folder, shard, gives, open_device(self._gpu), self._link)
            return on_device, on_device.inputs
        if shard.segments:
            on_host = HostSegments(folder, shard, gives, self._peers, threads, pins)
            return on_host, on_host.inputs
        whole = CpuExecutor(folder, shard, threads, pins)
        return whole, [each.name for each in whole.session.get_inputs()]

    def close(self) -> None:
        if self._link:
            self._link.close()
