"""A model's `config.pbtxt`: its tensors as clients see them, who joins requests, and where it runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tensorsmith.artifact.manifest import Manifest
from tensorsmith.errors import ArtifactError, InputError
from tensorsmith.gpu import GPU_TARGETS, GpuRecord
from tensorsmith.serving.shipping import WRAPPED, text_tensors
from tensorsmith.serving.shipping.backends import ONNX_RUNTIME, PYTHON, TENSORRT
from tensorsmith.serving.shipping.pbtxt import Message, Symbol, render
from tensorsmith.serving.shipping.rows import rows_come_first
from tensorsmith.signature import Signature, TensorSpec

Batching = Literal["triton", "tensorsmith", "none"]

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {
    **{name: f"TYPE_{name.upper()}" for name in ("bool", *INTEGERS)},
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    "object": "TYPE_STRING",
}
MOST_WRAPPED = 256
"""Requests in one call."""
PLATFORMS = {ONNX_RUNTIME: "onnxruntime_onnx", TENSORRT: "tensorrt_plan"}
AS_VALIDATED_ON_CUDA: Message = {
    # In this backend, level 2 turns ONNX Runtime's rewrites off.
    "graph": {"level": 2},
    "execution_accelerators": {
        "gpu_execution_accelerator": {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
    },
}


@dataclass(frozen=True)
class Config:
    text: str
    batching: Batching
    """Who joins concurrent requests."""
    notes: list[str]


def make_config(name: str, manifest: Manifest, target: str, backend: str, *, wrap: bool = False) -> Config:
    """It names no version and no artifact, so that it serves every artifact with the same interface."""
    signature, gpu = manifest.signature, manifest.targets[target].gpu
    message: dict[str, object] = {"name": name, "backend": backend}
    if backend in PLATFORMS:
        message["platform"] = PLATFORMS[backend]
    if wrap and (manifest.decoder or backend != PYTHON):
        raise InputError(f"--wrap is for the {PYTHON} backend, and for no decoder. Leave it out")
    if manifest.decoder:
        batching: Batching = "tensorsmith"
        notes = ["It streams, so clients use /generate, /generate_stream or a gRPC stream, and not /infer"]
        message |= _text_interface()
    elif wrap:
        batching, notes = "triton", ["Each tensor has a first axis of size 1 before its own"]
        message |= _tensor_interface(_wrapped(signature), MOST_WRAPPED, ragged=True)
        message |= {"dynamic_batching": {}, "parameters": {"key": WRAPPED, "value": {"string_value": "true"}}}
    else:
        most = _most_rows(signature, backend, gpu)
        batching, notes = _batching(signature, backend, most)
        message |= _tensor_interface(signature, most, ragged=backend == PYTHON)
        if batching == "triton":
            message["dynamic_batching"] = {}
    # The runtime picks its GPU itself. With KIND_GPU, Triton would start an instance for each.
    kind = "CPU" if target not in GPU_TARGETS else "MODEL" if backend == PYTHON else "GPU"
    message["instance_group"] = {"count": 1, "kind": Symbol(f"KIND_{kind}")}
    if backend == ONNX_RUNTIME:
        sets = ", ".join(f"{domain} {version}" for domain, version in manifest.targets[target].needs.items())
        notes.append(f"Triton's ONNX Runtime must have these operator sets: {sets}")
        if gpu:
            message["optimization"] = AS_VALIDATED_ON_CUDA
    if backend == TENSORRT and gpu:
        notes.append(f"Triton's TensorRT must be version {gpu.plans[0].version}, which built the plan")
        if len(gpu.plans) > 1:
            message["cc_model_filenames"] = [
                {"key": f"{plan.gpu[2:-1]}.{plan.gpu[-1]}", "value": f"{plan.gpu}.plan"} for plan in gpu.plans
            ]
    if backend == PYTHON:
        notes.append("Triton's Python must have tensorsmith installed")
    return Config(render(message), batching, notes)


def _most_rows(signature: Signature, backend: str, gpu: GpuRecord | None) -> int:
    """Triton's `max_batch_size`. With 0, it passes each tensor on in the shape that the client gave."""
    if not rows_come_first(signature) or (backend == PYTHON and _flat(signature)):
        return 0
    name = str(signature.batch_name())
    if gpu and gpu.profiles and name in gpu.profiles[0].axes:
        return gpu.profiles[0].axes[name][-1]
    return signature.axes[name].max


def _batching(signature: Signature, backend: str, most: int) -> tuple[Batching, list[str]]:
    notes = []
    if most and (flat := _flat(signature)):
        notes.append(
            f"Triton has no tensor of rows alone, so these have the shape [rows, 1]: {', '.join(flat)}"
        )
    if scalars := [spec.name for spec in (*signature.inputs, *signature.outputs) if not spec.shape]:
        notes.append(f"Triton has no scalars, so these have the shape [1]: {', '.join(scalars)}")
    if not signature.independent_rows or signature.batch_name() is None:
        why = "the model has no rows that are independent of each other"
    elif backend == PYTHON:
        return "triton" if most else "tensorsmith", notes
    elif not most:
        why = "not every tensor has its rows first"
    elif any(spec.smallest_table is not None for spec in signature.inputs):
        why = "one request's bad id would fail or go unnoticed among the others. --backend python joins them"
    else:
        return "triton", notes
    return "none", [*notes, f"Requests are not joined, since {why}"]


def _wrapped(signature: Signature) -> Signature:
    """Triton then counts each request as one row, whatever it holds."""
    inputs, outputs = (
        tuple(replace(spec, shape=(1, *(spec.shape or (1,)))) for spec in specs)
        for specs in (signature.inputs, signature.outputs)
    )
    return Signature(inputs, outputs)


def _flat(signature: Signature) -> list[str]:
    return [spec.name for spec in (*signature.inputs, *signature.outputs) if len(spec.shape) == 1]


def _tensor_interface(signature: Signature, most: int, *, ragged: bool) -> Message:
    """With `ragged`, requests of different lengths share a call, and the backend groups them."""
    inputs = [_tensor(spec, batched=bool(most)) for spec in signature.inputs]
    for entry, spec in zip(inputs, signature.inputs, strict=True):
        if most and ragged and any(isinstance(axis, str) for axis in spec.shape[1:]):
            entry["allow_ragged_batch"] = True
    outputs = [_tensor(spec, batched=bool(most)) for spec in signature.outputs]
    return {"max_batch_size": most, "input": inputs, "output": outputs}


def _text_interface() -> Message:
    return {
        "max_batch_size": 0,
        "input": [_tensor(spec, batched=False) | {"optional": True} for spec in text_tensors.INPUTS],
        "output": [_tensor(spec, batched=False) for spec in text_tensors.OUTPUTS],
        "model_transaction_policy": {"decoupled": True},
    }


def _tensor(spec: TensorSpec, *, batched: bool) -> dict[str, object]:
    if spec.dtype not in TYPES:
        raise ArtifactError(
            f"{spec.name!r} is {spec.dtype}, which cannot be shipped. Give the model another type"
        )
    dims = [axis if isinstance(axis, int) and axis > 0 else -1 for axis in spec.shape[batched:]]
    entry = {"name": spec.name, "data_type": Symbol(TYPES[spec.dtype]), "dims": dims or [1]}
    return entry | ({"reshape": {}} if batched and not dims else {})
