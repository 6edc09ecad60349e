"""Stands in for TensorRT's runtime and a GPU: it runs the kept graph on the CPU, from the addresses that were bound.

It holds the executor to TensorRT's documented rules. Enumerations and base classes are the real ones.
"""

import ctypes
import math
import weakref
from dataclasses import replace

import numpy as np

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.artifact.writing import seal
from tensorsmith.errors import RunError
from tensorsmith.gpu import RTX, PlanRecord
from tensorsmith.runtime.executors import tensorrt as executor
from tensorsmith.runtime.executors.emulated import open_emulated
from tensorsmith.runtime.executors.tensorrt import fitness
from tensorsmith.runtime.gpu.device import Allocation
from tensorsmith.runtime.gpu.finding import Gpu
from tests.host_device import HostDevice

RTX_ONLY = ("CudaGraphStrategy", "EngineValidity", "EngineInvalidityDiagnostics")
TYPES = {"float": "FLOAT", "float16": "HALF", "int64": "INT64", "int32": "INT32", "bool": "BOOL"}


def gpu(sm=80, driver=(13, 1)):
    return Gpu(0, "Stand-in", sm, driver, "0000:00:00.0", 1 << 34)


class Device(HostDevice):
    """A captured graph keeps the shapes and addresses of its capture, as a real one does."""

    stream = 7

    def __init__(self):
        super().__init__()
        self.live, self.capturing, self.capturable = weakref.WeakSet(), None, True
        self.uploaded = self.allocations = 0

    def allocate(self, size):
        memory = np.zeros(size + 256, np.uint8)
        self.live.add(allocation := Allocation(memory.ctypes.data + -memory.ctypes.data % 256, size, memory))
        self.allocations += 1
        return allocation

    def view(self, address, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        assert any(0 <= address - each.address <= each.size - size for each in self.live), (
            "outside its memory"
        )
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)

    def upload(self, address, source):
        self.view(address, source.shape, source.dtype)[...] = source
        self.uploaded += source.nbytes

    def capture(self, enqueue):
        if not self.capturable:
            raise RunError("operation not permitted when stream is capturing")
        self.capturing = recorded = []
        enqueue()
        self.capturing = None
        return lambda: [each() for each in recorded]


class Library:
    """The module. `launches` has the profile and the inputs' shapes of each run."""

    def __init__(self, folder, *, full=False, unknown=()):
        import tensorrt_rtx

        self.real, self.full, self.unknown = tensorrt_rtx, full, unknown
        self.target = read_manifest(folder).targets["tensorrt"]
        self.session = open_emulated(folder, replace(self.target, host=None), 1).session
        self.device, self.launches, self.contexts = Device(), [], []
        self.Runtime = lambda logger: Runtime(self)

    def __getattr__(self, name):
        if self.full and name in RTX_ONLY:
            raise AttributeError(name)
        return getattr(self.real, name)


class Runtime:
    def __init__(self, library):
        self._library = library

    def get_engine_validity(self, buffer):
        return self._library.EngineValidity.VALID, 0

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(self._library)


class IRuntimeConfig:
    cuda_graph_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class ICudaEngine:
    def __init__(self, library):
        self._library, session = library, library.session
        self._inputs = {
            each.name: each for each in session.get_inputs() if each.name not in library.target.gpu.unread
        }
        self._tensors = self._inputs | {each.name: each for each in session.get_outputs()}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        modes = self._library.TensorIOMode
        return modes.INPUT if name in self._inputs else modes.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(self._library.DataType, TYPES[self._tensors[name].type[len("tensor(") : -1]])

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        managed = self._library.ExecutionContextAllocationStrategy.USER_MANAGED
        assert getattr(strategy, "_strategy", strategy) == managed
        self._library.contexts.append(strategy)
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._library, self._record = engine, engine._library, engine._library.target.gpu
        self._profile, self._shapes, self._addresses, self._allocators = 0, {}, {}, {}
        self._scratch, self._warm = (0, 0), None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = profile_index, {}
        return profile_index < len(self._record.profiles)

    def set_input_shape(self, name, shape):
        axes = self._record.profiles[self._profile].axes
        limits = [[size] * 3 if isinstance(size, int) else axes[size] for size in self._record.inputs[name]]
        self._shapes[name] = shape
        return all(least <= size <= most for size, (least, _, most) in zip(shape, limits, strict=True))

    def infer_shapes(self):
        return [name for name in self._engine._inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        if name in self._library.unknown:
            return self._library.Dims([-1])
        if name.startswith("updated_pool."):
            return self._library.Dims(self._shapes[name.removeprefix("updated_")])
        if "logit_rows" in self._shapes:
            return self._library.Dims([*self._shapes["logit_rows"], self._engine._tensors[name].shape[1]])
        zeros = {name: np.zeros(shape, self._dtype(name)) for name, shape in self._shapes.items()}
        return self._library.Dims(self._answer(zeros)[name].shape)

    def update_device_memory_size_for_shapes(self):
        return 8 * sum(map(math.prod, self._shapes.values()))

    def set_device_memory(self, memory, size):
        self._scratch = memory, size

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine._tensors and memory > 0 and memory % 256 == 0

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def execute_async_v3(self, stream_handle):
        device, shapes, addresses = self._library.device, dict(self._shapes), dict(self._addresses)
        scratch, profile = self._scratch, self._record.profiles[self._profile].name
        assert stream_handle == device.stream and scratch[1] >= self.update_device_memory_size_for_shapes()

        def run():
            assert (shapes, addresses) == (self._shapes, self._addresses), (
                "a graph outlived its context's state"
            )
            device.view(scratch[0], [scratch[1]], np.uint8)
            feed = {
                name: device.view(addresses[name], shape, self._dtype(name)) for name, shape in shapes.items()
            }
            for name, array in self._answer(feed).items():
                if name.startswith("updated_pool."):
                    assert addresses[name] == addresses[name.removeprefix("updated_")]
                address = addresses.get(name)
                if allocator := self._allocators.get(name):
                    address = allocator.reallocate_output_async(name, 0, array.nbytes + 5, 256, stream_handle)
                    allocator.notify_shape(name, self._library.Dims(array.shape))
                device.view(address, array.shape, array.dtype)[...] = array
            self._library.launches.append((profile, shapes))

        if device.capturing is None:
            self._warm = shapes
            run()
        else:
            assert self._warm == shapes, "a capture must follow a plain launch at its shapes"
            device.capturing.append(run)
        return True

    def _dtype(self, name):
        return self._library.nptype(self._engine.get_tensor_dtype(name))

    def _answer(self, feed):
        session = self._library.session
        for each in session.get_inputs():
            if each.name not in feed:
                shape = [size if isinstance(size, int) else 1 for size in each.shape]
                feed[each.name] = np.zeros(shape, each.type[len("tensor(") : -1].replace("float", "float32"))
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def compile_unbuilt(recipe):
    """For a recipe with `gpus: []`. The stand-in reads no plan, so its sm80 plan is a few bytes."""
    import tensorrt_rtx

    folder = tensorsmith.compile(recipe, recipe.parent / "artifact")
    manifest = read_manifest(folder)
    target, plan = (
        manifest.targets["tensorrt"],
        PlanRecord("tensorrt/sm80.plan", "sm80", RTX, tensorrt_rtx.__version__),
    )
    (folder / plan.file).write_bytes(b"for the stand-in")
    target = replace(target, gpu=replace(target.gpu, plans=[plan]))
    seal(folder, replace(manifest, targets=manifest.targets | {"tensorrt": target}))
    return folder


def install(monkeypatch, folder, sm=80, **options):
    library = Library(folder, **options)
    monkeypatch.setattr(fitness, "find_gpu", lambda index: gpu(sm))
    monkeypatch.setattr(
        fitness, "find_library", lambda name: fitness.Library(library, library.__version__, 13)
    )
    monkeypatch.setattr(executor, "CudaDevice", lambda gpu: library.device)
    return library


def load(monkeypatch, folder, sm=80, **options):
    """The engine, and the stand-in that it runs on."""
    library = install(monkeypatch, folder, sm, **options)
    return tensorsmith.load(folder, "tensorrt"), library
