"""The shapes that a plan is built to take, from the signature's axes and the records of the pool and the adapters."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from tensorsmith import decoder as step
from tensorsmith.adapters import INDEX, SLOTS, STORE
from tensorsmith.decoder import DecoderRecord
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import DECODE, PREFILL, ROWS, SEQUENCES, TOKENS, WIDTH, Profile, Shapes
from tensorsmith.signature import Axis, Signature
from tensorsmith.targets.gpu.order import Order
from tensorsmith.targets.tensorrt.fed import fed_shapes

MOST_TOKENS = 512
"""What the scheduler puts in a step. The executor runs a larger step in parts."""
ADAPTER_ROWS = "rows with an adapter slot"
STEP_SHAPES: Shapes = {
    step.INPUT_IDS: [TOKENS],
    step.POSITIONS: [TOKENS],
    step.SEQUENCES: [TOKENS],
    step.LOGIT_ROWS: [ROWS],
    step.BLOCK_TABLES: [SEQUENCES, WIDTH],
    SLOTS: [TOKENS],
}


def choose_profiles(model: ir.Model, order: Order) -> tuple[Shapes, list[Profile]]:
    """The shape of each input of `model`, and the sizes of their axes."""
    if order.decoder:
        known, profiles = STEP_SHAPES, _for_steps(order.signature, order.decoder)
    else:
        known = {spec.name: list(spec.shape) for spec in order.signature.inputs}
        axes = _for_batches(order.signature)
        if order.adapters:
            known[SLOTS], axes[ADAPTER_ROWS] = [ADAPTER_ROWS], _rows(order.signature)
        profiles = [Profile("default", axes)]
    if host := order.host:
        known = known | fed_shapes(host, _shapes(host, known, order, profiles), profiles[0])
    return _shapes(model, known, order, profiles), profiles


def _shapes(model: ir.Model, known: Shapes, order: Order, profiles: list[Profile]) -> Shapes:
    inputs = {
        str(value.name): list(known.get(str(value.name)) or _fixed(value, order))
        for value in model.graph.inputs
    }
    for name, shape in inputs.items() if order.split_axes is not None else ():
        if name not in known:
            shape[:] = [bound_size(name, size, order.split_axes or {}, profiles) for size in shape]
    return inputs


def name_axes(model: ir.Model, order: Order) -> dict[str, str]:
    """`Order.split_axes`, from the whole model."""
    inputs, _ = choose_profiles(model, order)
    return {
        size.value: axis
        for value in model.graph.inputs
        for size, axis in zip(value.shape or (), inputs[str(value.name)], strict=False)
        if isinstance(size, ir.SymbolicDim) and size.value and isinstance(axis, str)
    }


def bound_size(name: str, size: int | str, axes: Mapping[str, str], profiles: list[Profile]) -> int | str:
    """A size of what a pipeline's leg is given. One that is computed from axes becomes an axis of the profiles."""
    if isinstance(size, int):
        return size
    if size in axes:
        return axes[size]
    for profile in profiles:
        sizes = [
            _evaluate(size, {own: profile.axes[axis][n] for own, axis in axes.items()}) for n in range(3)
        ]
        if len(numbers := [each for each in sizes if isinstance(each, int)]) < len(sizes):
            raise RecipeError(
                f"{name!r} passes from one pipeline stage to the next, and has a size that does not follow from "
                "the inputs' axes, so no TensorRT profile bounds it. Use the cuda target, or another `split`",
                key=("passes", "split", "pipeline"),
            )
        profile.axes[size] = numbers
    return size


def _evaluate(size: str, known: Mapping[str, int]) -> object:
    try:
        return ir.SymbolicDim(size).evaluate(known)
    except ValueError:  # A name that is no expression.
        return None


def _fixed(value: ir.Value, order: Order) -> list[int | str]:
    shape = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
    if (adapters := order.adapters) and value.name in (STORE, INDEX):
        # As the runtime's store counts them: a router's heads have one slot to spare.
        shape[0] = max(adapters.resident, len(adapters.files) + 1 if adapters.routed else 1)
    elif order.decoder and order.decoder.pool and str(value.name).startswith(step.POOL_IN):
        # A decode step is padded to less than twice its sequences, with tokens that write to spare blocks.
        pool, padding = order.decoder.pool, min(order.signature.axes["batch"].max, MOST_TOKENS) // 2
        shape[0] = pool.blocks + -(-padding // pool.block_size)
    return shape


def _sizes(axis: Axis) -> list[int]:
    return [axis.min, axis.opt, axis.max]


def _for_batches(signature: Signature) -> dict[str, list[int]]:
    axes = {name: _sizes(axis) for name, axis in signature.axes.items()}
    for spec in signature.inputs:
        # Every bag of a batch may be empty.
        name = spec.shape[0] if spec.offsets else None
        if isinstance(name, str) and axes[name][0] == 1 and not signature.axes[name].lowest:
            axes[name][0] = 0
    return axes


def _rows(signature: Signature) -> list[int]:
    """The sizes of `Signature.count_rows`."""
    for spec in signature.inputs if signature.batch_name() else ():
        if spec.batch_axis is not None:
            size = spec.shape[spec.batch_axis]
            sizes = _sizes(signature.axes[size]) if isinstance(size, str) else [size] * 3
            return [max(1, each - spec.last_offset) for each in sizes]
    return [1, 1, 1]


def _for_steps(signature: Signature, decoder: DecoderRecord) -> list[Profile]:
    batch, length = signature.axes["batch"], signature.axes["sequence"]
    if (pool := decoder.pool) is None:
        return [Profile("default", {TOKENS: [1, length.opt, length.max], ROWS: [1, 1, length.max]})]
    # A sequence grows as far as it does on any target, so that the profile never ends a generation.
    width = [1, *(-(-tokens // pool.block_size) for tokens in (length.opt, decoder.longest))]
    sequences = [1, min(batch.opt, MOST_TOKENS), min(batch.max, MOST_TOKENS)]
    usual, most = (min(MOST_TOKENS, each) for each in (batch.opt * length.opt, batch.max * decoder.longest))
    prefill = {TOKENS: [1, usual, most], ROWS: [1, sequences[1], most], SEQUENCES: sequences, WIDTH: width}
    decode = {TOKENS: sequences, ROWS: sequences, SEQUENCES: sequences, WIDTH: width}
    return [Profile(PREFILL, prefill), Profile(DECODE, decode)]
