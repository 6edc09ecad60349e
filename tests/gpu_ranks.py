"""Runs a split GPU target's executors without a GPU: a thread for each place, and stand-ins for NCCL and TensorRT."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tensorsmith.artifact.manifest import TargetRecord, read_manifest
from tensorsmith.gpu import RTX, PlanRecord
from tensorsmith.graph import files
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executors import cuda, tensorrt
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.executors.segments.agenda import Agenda
from tensorsmith.runtime.executors.tensorrt import fitness
from tensorsmith.runtime.ranks import gpus
from tensorsmith.runtime.ranks.inside import seat
from tensorsmith.runtime.ranks.inside.shard import Shard
from tensorsmith.targets.segments import cut
from tests import tensorrt_stand_in as stand_in
from tests.host_device import HostDevice

HANDLE = 0xC0DE


class Peers:
    def __init__(self, place, barrier, board):
        self.place, self.size, self._barrier, self._board = place, barrier.parties, barrier, board
        self.inside = False

    @contextmanager
    def together(self, name=None):
        self._barrier.wait()
        self.inside = True
        yield
        self.inside = False

    def tell(self, own):
        self._board[self.place] = own
        self._barrier.wait()
        told = [self._board[place] for place in range(self.size)]
        self._barrier.wait()
        return told

    def exchange(self, kind, x):
        parts = self.tell(x.copy())
        return np.concatenate(parts) if kind == "gather" else {"sum": np.sum, "max": np.max}[kind](parts, 0)


class Nccl:
    """One rank's library, with the numbers of `nccl.h`."""

    def __init__(self, peers):
        self._peers = peers

    def ncclGetUniqueId(self, unique):
        unique.contents.internal[:] = range(self._peers.place, self._peers.place + 128)

    def ncclCommInitRank(self, comm, ranks, unique, rank):
        assert (ranks, bytes(unique), rank) == (self._peers.size, bytes(range(128)), self._peers.place)
        comm.contents.value = HANDLE

    def ncclAllReduce(self, send, receive, count, dtype, op, comm, stream):
        self._transfer({0: "sum", 2: "max"}[op], send, receive, count, dtype, comm)

    def ncclAllGather(self, send, receive, count, dtype, comm, stream):
        self._transfer("gather", send, receive, count, dtype, comm)

    def _transfer(self, kind, send, receive, count, dtype, comm):
        assert (dtype, comm.value, self._peers.inside) == (7, HANDLE, True)
        whole = self._peers.exchange(kind, np.frombuffer(ctypes.string_at(send, 4 * count), np.float32))
        ctypes.memmove(receive, whole.tobytes(), whole.nbytes)


class Session:
    """A shard's TensorRT graph on the CPU, which meets the other threads at its `DistCollective` nodes."""

    def __init__(self, path, peers):
        model, self._peers, self._parts = files.load(path), peers, []
        graphs, meetings = cut(model)
        for number, graph in enumerate(graphs):
            files.save(graph, path.with_name(f"{number}.onnx"))
            self._parts.append(CpuExecutor(path.parent, TargetRecord(f"{number}.onnx", {}), 1))
        self.get_inputs, self.get_outputs = (
            lambda values=values: [
                SimpleNamespace(name=v.name, type=f"tensor({v.dtype.name.lower()})", shape=list(v.shape))
                for v in values
            ]
            for values in (model.graph.inputs, model.graph.outputs)
        )
        gives = [value.name for value in model.graph.outputs]
        self._agenda = Agenda([each.session for each in self._parts], meetings, gives)

    def run(self, names, feed):
        return self._agenda.follow(
            feed, lambda number, own: self._parts[number].run(own), lambda _, *x: self._peers.exchange(*x)
        ).values()


class Context(stand_in.IExecutionContext):
    joined = False

    def set_communicator(self, communicator):
        read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self.joined = read(("PyCapsule_GetPointer", ctypes.pythonapi))(communicator, b"ncclComm_t") == HANDLE
        return self.joined and self._library.peers.inside

    def get_tensor_shape(self, name):
        if len(self._record.profiles) == 1:
            return super().get_tensor_shape(name)
        tensors = self._engine._tensors
        sizes = {
            str(axis): size
            for given, shape in self._shapes.items()
            for axis, size in zip(tensors[given].shape, shape, strict=True)
        }
        return self._library.Dims([n if isinstance(n, int) else sizes[str(n)] for n in tensors[name].shape])

    def execute_async_v3(self, stream_handle):
        peers = self._library.peers
        assert peers.size == 1 or (self.joined and peers.inside)
        return super().execute_async_v3(stream_handle)


class Library(stand_in.Library):
    def __init__(self, folder, shard, peers):
        import tensorrt_rtx

        self.real, self.full, self.target, self.peers = tensorrt_rtx, False, shard, peers
        self.session = Session(folder / shard.model, peers)
        self.unknown = ()
        self.device, self.launches, self.contexts = stand_in.Device(), [], []
        self.Runtime = lambda logger: stand_in.Runtime(self)


class ThreadRanks:
    """An executor, and its own steps."""

    def __init__(self, monkeypatch, folder, manifest, name):
        target, self.gpus = manifest.targets[name], []
        split = self._split = target.split
        self._legs = [[] for _ in split.legs]
        rooms = [(threading.Barrier(split.group, timeout=20), {}) for _ in range(split.stages)]
        monkeypatch.setattr(gpus, "count_gpus", lambda: len(split.ranks))
        monkeypatch.setattr(cuda, "open_device", lambda gpu: self.gpus.append(gpu) or HostDevice())
        monkeypatch.setattr(fitness, "find_gpu", lambda gpu: self.gpus.append(gpu) or stand_in.gpu())
        monkeypatch.setattr(stand_in, "IExecutionContext", Context)
        for rank in range(len(split.ranks)):
            peers = Peers(rank % split.group, *rooms[rank // split.group])
            monkeypatch.setattr(seat, "load_nccl", lambda peers=peers: Nccl(peers))
            own = seat.Seat(name, peers, rank, len(split.ranks))
            for leg, number in split.shards_of(rank).items():
                shard = target.shards[number]
                if name == "tensorrt":
                    shard = _planned(monkeypatch, folder, shard, peers)
                opened = own.open(folder, shard, split.legs[leg].gives, 1, ())
                self._legs[leg].append(Shard(*opened, manifest.decoder))

    def _through(self, work):
        given = {}
        with ThreadPoolExecutor(self._split.group) as pool:
            for shards in self._legs:
                given, *_ = pool.map(work, shards, [given] * len(shards))
        return given

    def share(self, slots):
        self._through(lambda shard, _: shard.share(slots))

    def open_steps(self, pool, vocabulary, slots):
        if slots:
            self.share(slots)
        self._through(lambda shard, _: shard.steps())
        return SimpleNamespace(
            run=lambda *step: self._through(lambda shard, given: shard.steps().run_leg(*step, given))[
                "logits"
            ]
        )

    def run(self, batch):
        return self._through(lambda shard, given: shard.run(batch | given))

    def stats(self):
        return {"vector_path": None, "gpus": sorted(set(self.gpus))}

    def close(self):
        self._legs.clear()


def _planned(monkeypatch, folder, shard, peers):
    library = Library(folder, shard, peers)
    monkeypatch.setattr(fitness, "find_library", lambda _: fitness.Library(library, library.__version__, 13))
    monkeypatch.setattr(tensorrt, "CudaDevice", lambda gpu: library.device)
    plan = PlanRecord(shard.model, "sm80", RTX, library.__version__)
    return replace(shard, gpu=replace(shard.gpu, plans=[plan]))


def load(monkeypatch, folder, target):
    manifest = read_manifest(folder)
    return Engine(folder, manifest, target, 1, executor=ThreadRanks(monkeypatch, folder, manifest, target))
