"""Our own calls to the driver, NVML and NCCL on a real card, without the CUDA provider or TensorRT."""

import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tensorsmith.errors import RunError
from tensorsmith.runtime.gpu.buffers import Staged
from tensorsmith.runtime.gpu.cuda import CudaDevice
from tensorsmith.runtime.gpu.driver import DeviceError, bindings, call
from tensorsmith.runtime.gpu.finding import count_gpus, find_gpu, why_no_gpu
from tensorsmith.runtime.gpu.nccl import Communicator, load_nccl

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(reason := why_no_gpu()), reason=reason or "")]
ALONE = SimpleNamespace(place=0, size=1, together=nullcontext, tell=lambda own: [own])


@pytest.fixture
def device():
    opened = CudaDevice(find_gpu())
    with opened.working("test"):
        yield opened


def fetch(device, address, like):
    found = np.empty_like(like, order="C")
    device.download(found, address)
    device.synchronize()
    return found


def test_the_card_is_described_as_nvidia_smi_does(device):
    query = ["nvidia-smi", "-i", device.gpu.bus_id, "--format=csv,noheader"]
    shown = subprocess.check_output([*query, "--query-gpu=name,compute_cap,driver_version"], text=True)
    name, capability, driver = shown.strip().split(", ")
    stats = device.stats()
    assert (stats["gpu"], stats["gpu_driver"]) == (name, driver)
    assert stats["gpu_architecture"] == "sm" + capability.replace(".", "")
    assert 0 < stats["gpu_memory_used_bytes"] < stats["gpu_memory_bytes"]
    with pytest.raises(DeviceError, match="there is no GPU"):
        find_gpu(count_gpus())


def test_tensors_arrive_whole_as_their_buffers_grow(device):
    staged, rng = Staged(device), np.random.default_rng(0)
    for shape in ((0, 3), (5, 7), (1001, 333), (2, 3)):
        array = rng.normal(size=shape).astype(np.float16).T
        staged.put(array)
        np.testing.assert_array_equal(fetch(device, staged.address, array), array)


def test_memory_starts_as_zeros_and_comes_back_on_any_thread(device):
    size, dirt = 1 << 28, np.ones(1 << 20, np.uint8)
    free = call(bindings().cuMemGetInfo)
    for _ in range(3):
        held = [device.allocate(size)]
        assert not fetch(device, held[0].address, dirt).any()
        device.upload(held[0].address, dirt)
        device.synchronize()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(held.clear).result()
    assert call(bindings().cuMemGetInfo) > free - size
    with pytest.raises(RunError, match="has no room for"):
        device.allocate(2 * device.gpu.memory)
    assert device.allocate(0).address


def test_a_captured_step_reads_new_inputs_and_survives_a_free(device):
    source, target = Staged(device, 64), Staged(device, 64)
    source.shape([16], np.int32)[:] = 1
    target.shape([16], np.int32)[:] = 0
    others = [Staged(device, 1 << 20)]

    def enqueue():
        source.upload()
        others.clear()
        gc.collect()
        device.download(target.host, source.address)

    replay = device.capture(enqueue)
    device.synchronize()
    assert not target.host.any()
    for value in (2, 3):
        source.host[:] = value
        replay()
        device.synchronize()
        assert (target.host == value).all()


def test_a_failed_capture_leaves_the_stream_usable(device):
    with pytest.raises(RunError, match="CAPTURE"):
        device.capture(device.synchronize)
    staged = Staged(device)
    staged.put(values := np.arange(9))
    np.testing.assert_array_equal(fetch(device, staged.address, values), values)


@pytest.mark.parametrize("kind", ["sum", "max", "gather"])
def test_a_collective_of_one_rank_gives_its_input(device, kind):
    try:
        link = Communicator(load_nccl(), ALONE)
    except DeviceError as error:
        pytest.skip(str(error))
    link.connect()
    source, target = Staged(device), device.allocate(4 * 1002)
    source.put(values := np.arange(1, 1003, dtype=np.float32))
    link.enqueue(kind, source.address, target.address, 1001, device.stream)
    np.testing.assert_array_equal(fetch(device, target.address, values), [*values[:-1], 0])
    link.close()
