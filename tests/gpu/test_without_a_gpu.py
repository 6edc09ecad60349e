"""The `cuda` target as far as it goes without a GPU.

Its numbers come from the executor on the host's memory. Its placement comes from ONNX Runtime's real CUDA provider
and NVIDIA's real bindings, on stand-in libraries that run no kernel. One file, so that each model compiles once.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorsmith
from tensorsmith.adapters import BASE
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.dialect.placement import Placement
from tensorsmith.errors import InputError
from tensorsmith.runtime.adapters.slots import Slots, Traffic
from tensorsmith.runtime.executors.base import StepShape
from tensorsmith.runtime.executors.cuda.executor import CudaExecutor
from tensorsmith.targets.cuda import kernels
from tests.decoders import source_logits
from tests.gpu import kinds
from tests.gpu.stand_in import libraries
from tests.host_device import HostDevice
from tests.onnx_files import normal, parse
from tests.towers import python, read_json, tower_batch, tower_logits, write_recipe

REGISTRY = """
import json
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
found = [each for each in get_all_opkernel_def() if each.provider == "CUDAExecutionProvider"]
print(json.dumps([[each.domain, each.op_name, each.version_range, each.type_constraints] for each in found]))
"""
DEVICE = """
import ctypes, gc, os, sys
from pathlib import Path
import numpy as np
from tensorsmith import TensorsmithError
from tensorsmith.dialect.placement import Placement
from tensorsmith.runtime.executors.cuda.requirements import check_machine
from tensorsmith.runtime.executors.cuda.session import open_session
from tensorsmith.runtime.gpu.buffers import Staged
from tensorsmith.runtime.gpu.cuda import CudaDevice
from tensorsmith.runtime.gpu.finding import find_gpu

def refusal(work, **settings):
    os.environ.update(settings)
    try:
        work()
    except TensorsmithError as error:
        print(error)
    for name in settings:
        del os.environ[name]

def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}").value

device = CudaDevice(find_gpu(1))
print(device.gpu, device.gpu.bus_id)
with device.working("test"):
    staged = Staged(device)
    for size in (0, 5, 999):
        staged.put(np.arange(2 * size)[::2])
        staged.host[:] = -1
        staged.download()
        device.synchronize()
    replay = device.capture(staged.upload)
    replay(), replay()
    print(staged.host.sum(), counter("replays"))
    refusal(lambda: device.allocate(9 << 30))
    refusal(lambda: open_session(Path(sys.argv[1]), Placement(["other"], None), device, graphs=False))
del device, staged, replay
gc.collect()
print(counter("live"))
refusal(lambda: find_gpu(2))
refusal(find_gpu, CUDA_VISIBLE_DEVICES="")
refusal(lambda: check_machine(find_gpu()), STAND_IN_SM="70")
refusal(lambda: check_machine(find_gpu()), STAND_IN_DRIVER="12080")
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, private_cache):
    """Gives a kind's case and its artifact. Tests leave both as they are."""

    @cache
    def build(kind, compute):
        case = kind(tmp_path_factory.mktemp(kind.__name__))
        return case, case.compile({"cuda": {"compute": compute}})

    return build


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if reason := libraries.missing():
        pytest.skip(reason)
    return libraries.build(tmp_path_factory.mktemp("libraries"))


def dry_run(environment, artifacts):
    script = Path(libraries.__file__).with_name("dry_run.py")
    done = subprocess.run(
        [sys.executable, script, *artifacts], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    assert [each.get("error") for each in found] == [None] * len(artifacts)
    for artifact, each in zip(artifacts, found, strict=True):
        assert each["gpu"] == "Stand-in 0"
        assert not {"MemcpyFromHost", "MemcpyToHost"} & set(each["operators"])
        assert each["unsafe"] == 0
        assert each["captures"] == each["cuda_graphs"]
        assert each["replays"] == each["cuda_graph_steps"]
        if pool := (read_json(artifact / "manifest.json")["decoder"] or {}).get("pool"):
            # Experts copy their widened weights, which hides whether the pool is copied.
            if "DequantizeLinear" not in each["operators"]:
                assert each["largest_copy"] < pool["block_bytes"] * pool["blocks"] / 20
            assert (each["replays"] > 20) == (
                Placement.read(artifact / "cuda/model.onnx").unreplayable is None
            )
    return found


def test_the_provider_takes_every_node_and_replays_decode_steps(environment, built):
    found = dry_run(environment, [built(*each)[1] for each in kinds.QUICK])
    by_kind = dict(zip((kind for kind, _ in kinds.QUICK), found, strict=True))
    assert by_kind[kinds.tower]["shapes"] == {"logits": [16, 3]}
    assert by_kind[kinds.tiered_tower]["tables"]["films"]["misses"] > 0
    assert {"Attention", "MatMulNBits", "BiasGelu"} <= set(by_kind[kinds.int8_encoder]["operators"])
    assert {"MaxPool", "Elu"} <= set(by_kind[kinds.pictures]["operators"])
    assert by_kind[kinds.adapted_decoder]["replays"] > 20


@pytest.mark.slow
@pytest.mark.heavy
def test_the_provider_takes_every_kind(environment, built):
    dry_run(environment, [built(*each)[1] for each in kinds.REST])


def test_each_listed_operator_and_type_has_a_kernel(environment):
    registry = json.loads(python(REGISTRY, env=environment).stdout)

    def registered(domain, name, opset):
        """A kernel with no last version matches only its first."""
        since = 1 if domain else onnx.defs.get_schema(name, opset).since_version
        return [
            constraints
            for owner, operator, (first, last), constraints in registry
            if (owner, operator) == (domain, name) and (first == since or first < since <= last < 1000)
        ]

    for (domain, name), types in kernels.TYPES.items():
        for opset in (kernels.OLD_OPSET, 23, kernels.NEWEST_OPSET):
            if not domain and not onnx.defs.has(name, opset):
                continue
            found = registered(domain, name, opset)
            assert bool(found) == (name not in kernels.OLD_ONLY or opset == kernels.OLD_OPSET), (name, opset)
            formal = (
                "T"
                if domain
                else onnx.defs.get_schema(name, opset).inputs[kernels.DATA_INPUT.get(name, 0)].type_str
            )
            offered = {kind for each in found for kind in each.get(formal) or each.get("T") or each["T1"]}
            assert not found or {f"tensor({each.name.lower()})" for each in types} <= offered, (name, opset)


def test_the_device_and_what_it_refuses(environment, built):
    done = python(DEVICE, built(kinds.int8_encoder, "fp16")[1] / "cuda/model.onnx", env=environment)
    expected = [
        "Stand-in 1 (sm80, with a driver for CUDA 13.0) 0000:1b:00.0",
        f"{998 * 999} 2",
        "Stand-in 1 has no room for 9",
        "on the CPU, for want of a CUDA kernel",
        "0",
        "there is no GPU 2: this process sees 2",
        "the driver found none (CUDA_VISIBLE_DEVICES is '')",
        "runs on sm75 and later, and this machine has Stand-in 0 (sm70",
        "was built for CUDA 13, and this machine has Stand-in 0 (sm80, with a driver for CUDA 12.8)",
    ]
    lines = done.stdout.splitlines()
    assert len(lines) == len(expected), done.stdout + done.stderr
    assert lines[4] == "0"
    for line, part in zip(lines, expected, strict=True):
        assert part in line


@pytest.fixture
def load_on_host(monkeypatch):
    """`tensorsmith.load`, but the CUDA executor has the host's memory and the CPU provider."""

    def load(artifact):
        # Only now, or the compile would take the host for a GPU.
        monkeypatch.setattr("tensorsmith.runtime.executors.cuda.open_device", lambda gpu: HostDevice())
        return tensorsmith.load(artifact)

    return load


@pytest.mark.parametrize(
    ("kind", "compute"),
    [
        *kinds.QUICK,
        *(pytest.param(*each, marks=[pytest.mark.slow, pytest.mark.heavy]) for each in kinds.REST),
    ],
)
def test_the_executor_on_the_hosts_memory_equals_the_source(kind, compute, built, load_on_host):
    case, artifact = built(kind, compute)
    assert read_json(artifact / "validation.json")["targets"]["cuda"]["status"] == "not executed"
    with load_on_host(artifact) as engine:
        case.check(engine, compute)


def test_a_step_that_wants_no_logits_still_fills_the_pool(built):
    case, artifact = built(kinds.adapted_decoder, "fp32")
    manifest = read_manifest(artifact)
    executor = CudaExecutor(artifact, manifest.targets["cuda"], HostDevice())
    slots = Slots(manifest.adapters, 1, Traffic())
    steps = executor.open_steps(manifest.decoder.pool, manifest.decoder.vocabulary, slots)
    assert len(steps.run(StepShape(3, 0, 1, 1), [7, 8, 9, 0, 1, 2, 0, 0, 0, 5, BASE, BASE, BASE])) == 0
    found = steps.run(StepShape(1, 1, 1, 1), [4, 3, 0, 0, 5, BASE])
    np.testing.assert_allclose(found, source_logits(case.sources[None], [7, 8, 9, 4])[3:], atol=3e-4)


def test_threads_share_the_buffers_and_keep_their_answers(built, load_on_host):
    batches = [tower_batch(rows, seed=rows) for rows in (9, 0, 200, 1, 33, 2) * 4]
    with load_on_host(built(kinds.tower, "fp16")[1]) as engine, ThreadPoolExecutor(4) as threads:
        for batch, found in zip(batches, list(threads.map(engine.run, batches)), strict=True):
            np.testing.assert_allclose(found["logits"], tower_logits(batch), atol=0.06)
        for wrong in (-1, 50):
            with pytest.raises(InputError, match=r"user.*0 to 49"):
                engine.run(tower_batch(2) | {"user": np.array([0, wrong])})


def test_tiered_tables_stay_on_the_host(built, load_on_host):
    _, artifact = built(kinds.tiered_tower, "fp16")
    sizes = {name: each.bytes for name, each in read_manifest(artifact).files.items()}
    assert sum(size for name, size in sizes.items() if name.startswith("cuda/model")) < 50_000
    with load_on_host(artifact) as engine:
        assert engine.run(tower_batch(0))["logits"].shape == (0, 3)
        engine.run(tower_batch(9, 4))
        films = engine.stats()["tables"]["films"]
    assert films["hits"] + films["misses"] == 36


def test_a_computed_id_is_checked_before_the_device(tmp_path, load_on_host):
    graph = (
        "g (int64[batch] id) => (float[batch, 3] row) { twice = Add(id, id)\n row = Gather(table, twice) }"
    )
    recipe = write_recipe(tmp_path, parse(graph, table=normal(2001, 3)), targets={"cuda": {}})
    engine = load_on_host(tensorsmith.compile(recipe, tmp_path / "artifact"))
    with pytest.raises(InputError, match=r"got the id 2002 at \[1\]"):
        engine.run({"id": np.array([3, 1001])})


def test_without_a_gpu_the_error_names_the_targets_that_run(tmp_path):
    artifact = kinds.tower(tmp_path).compile({"cuda": {}, "cpu": {}})
    code = "import sys, tensorsmith.cli; sys.argv[1:] = ['bench', sys.argv[1]]; tensorsmith.cli.main()"
    done = python(code, artifact, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "999"})
    assert done.returncode == 2
    assert "there is no NVIDIA GPU here" in done.stderr
    assert "can run here: cpu" in done.stderr
