"""Works out a model's signature: axes from the recipe, id ranges from the graph, rows from the source's answers."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tensorsmith.compiler.export.source import Source
from tensorsmith.compiler.id_inputs import mark_lookups
from tensorsmith.compiler.recipe import AxisSection
from tensorsmith.compiler.validation.reference import synthetic_case
from tensorsmith.decoder import INPUT_IDS, LOGITS, DecoderRecord
from tensorsmith.errors import ModelError, RecipeError
from tensorsmith.signature import Array, Axis, Signature, TensorSpec

DEFAULT_BATCH = Axis(1, 16, 256)
DEFAULT_AXIS = Axis(1, 32, 128)
DECODER_AXES = {"batch": Axis(1, 1, 8), "sequence": Axis(1, 64, 512)}
IDS_A_BAG = 8
TRIAL_ROWS = 7
TRIAL_PARTS = ([4], [6, 0, 3], [5, 1, 2, 2, 5])


def describe(model: ir.Model, source: Source, limits: Mapping[str, AxisSection]) -> Signature:
    inputs = mark_lookups(model, {value: _spec(value) for value in model.graph.inputs})
    batch = _batch_name(inputs)
    offsets = {spec.offsets for spec in inputs}
    inputs = tuple(
        replace(spec, batch_axis=0 if spec.name in offsets else _position(batch, spec)) for spec in inputs
    )
    axes = _axes(inputs, batch, limits, source)
    outputs = tuple(_spec(value, known_axes=axes) for value in model.graph.outputs)
    outputs = tuple(replace(spec, batch_axis=_position(batch, spec)) for spec in outputs)
    return _try_rows(_fit_defaults(Signature(inputs, outputs, axes), source, limits), source)


def describe_decoder(record: DecoderRecord, source: Source, limits: Mapping[str, AxisSection]) -> Signature:
    """What `run` takes and gives. The pool caps the sizes at which a decoder is validated and timed."""
    written = {source.axis_names.get(name, name): name for name in limits}
    if unknown := next((written[name] for name in written if name not in DECODER_AXES), None):
        raise RecipeError(
            f"a decoder has no axis {unknown!r}. Its axes are batch and sequence", key=("axes", unknown)
        )
    limits = {name: limits[own] for name, own in written.items()}
    for field, size in limits.get("sequence", AxisSection()).model_dump(exclude_none=True).items():
        if size > record.context:
            why = f", since {record.context_reason}" if record.context_reason else ""
            raise RecipeError(
                f"the model's context is {record.context} tokens, not {size}{why}. Use {record.context} or fewer",
                key=("axes", written["sequence"], field),
            )
    batch, sequence = (
        _fill(limits.get(name, AxisSection()), source.default_axes.get(name, default))
        for name, default in DECODER_AXES.items()
    )
    lengths = (max(1, min(size, record.longest)) for size in (sequence.min, sequence.opt, sequence.max))
    rows = ("batch", "sequence")
    return Signature(
        (
            TensorSpec(
                INPUT_IDS, "int64", rows, 0, (0, record.vocabulary - 1), smallest_table=record.vocabulary
            ),
        ),
        (TensorSpec(LOGITS, "float32", (*rows, record.vocabulary), 0),),
        {"batch": batch, "sequence": Axis(*lengths)},
        independent_rows=True,
    )


def _spec(value: ir.Value, known_axes: Mapping[str, Axis] | None = None) -> TensorSpec:
    if value.dtype is None or value.shape is None:
        raise ModelError(f"the type or rank of {value.name!r} is unknown. Declare it in the model")
    shape: list[int | str] = []
    for index, size in enumerate(value.shape):
        named = not isinstance(size, int) and size.value and (known_axes is None or size.value in known_axes)
        shape.append(size if isinstance(size, int) else str(size) if named else f"{value.name}_{index}")
    return TensorSpec(str(value.name), value.dtype.numpy().name, tuple(shape))


def _batch_name(inputs: tuple[TensorSpec, ...]) -> str | None:
    """`batch` if there is such an axis, and otherwise the first input's first."""
    offsets = {spec.offsets for spec in inputs}
    shapes = [spec.shape for spec in sorted(inputs, key=lambda s: s.name in offsets) if spec.offsets is None]
    named = [axis for shape in shapes for axis in shape if str(axis).lower() in ("batch", "batch_size")]
    leading = [shape[0] for shape in shapes if shape]
    return next((axis for axis in named + leading[:1] if isinstance(axis, str)), None)


def _position(batch: str | None, spec: TensorSpec) -> int | None:
    return spec.shape.index(batch) if batch in spec.shape and spec.offsets is None else None


def _axes(
    inputs: tuple[TensorSpec, ...],
    batch: str | None,
    limits: Mapping[str, AxisSection],
    source: Source,
) -> dict[str, Axis]:
    names = list(dict.fromkeys(axis for spec in inputs for axis in spec.shape if isinstance(axis, str)))
    for name, given in limits.items():
        # Export may make an axis with one size a fixed one.
        if name not in names and (given.min or 1) != given.max:
            nearest = difflib.get_close_matches(name, names, 1, cutoff=0)
            fix = f"Did you mean {nearest[0]!r}? Its axes are {', '.join(names)}" if names else "It has none"
            raise RecipeError(f"the model has no dynamic axis {name!r}. {fix}", key=("axes", name))

    def fill(name: str, default: Axis) -> Axis:
        default = source.default_axes.get(name, default)
        low, high = source.bounds.get(name, (0, None))
        sizes = (max(low, min(size, high or size)) for size in (default.min, default.opt, default.max))
        return replace(_fill(limits.get(name, AxisSection()), Axis(*sizes)), lowest=low, highest=high)

    rows = fill(batch or "", DEFAULT_BATCH)
    flat = {
        spec.shape[0]: Axis(1, IDS_A_BAG * rows.opt, IDS_A_BAG * rows.max) for spec in inputs if spec.offsets
    }
    return {name: rows if name == batch else fill(name, flat.get(name, DEFAULT_AXIS)) for name in names}


def _fill(given: AxisSection, default: Axis) -> Axis:
    opt = given.opt or min(max(default.opt, given.min or 0), given.max or max(default.opt, given.min or 0))
    return Axis(
        min(default.min, opt) if given.min is None else given.min, opt, given.max or max(default.max, opt)
    )


def _fit_defaults(signature: Signature, source: Source, limits: Mapping[str, AxisSection]) -> Signature:
    """Where the source refuses a default `opt`, as a short position table does, takes a size that it runs at."""
    known = {
        name: Axis(min(axis.min, size), size, max(axis.max, size), axis.lowest, axis.highest)
        for name, axis in signature.axes.items()
        if (size := source.working_sizes.get(name)) and limits.get(name, AxisSection()).opt is None
    }
    for changes in ({}, *({name: axis} for name, axis in known.items()), known) if known else ():
        fitted = replace(signature, axes=signature.axes | changes)
        with suppress(ModelError):
            synthetic_case(source, fitted, {})
            return fitted
    return signature


def _try_rows(signature: Signature, source: Source) -> Signature:
    """Runs the source on a batch and on parts of it. Rows are independent if every part gets the same answers."""
    name = signature.batch_name()
    if name is None:
        return signature
    extra = any(spec.last_offset and spec.shape == (name,) for spec in signature.inputs)
    try:
        whole = synthetic_case(source, signature, {name: TRIAL_ROWS + extra})
        parts = [source.run(signature.take_rows(whole.inputs, rows)) for rows in TRIAL_PARTS]
    except ModelError:
        return signature
    outputs, independent = [], True
    for spec in signature.outputs:
        answers = [whole.expected[spec.name], *(part[spec.name] for part in parts)]
        counts = [TRIAL_ROWS, *map(len, TRIAL_PARTS)]
        rank = min(answer.ndim for answer in answers)
        axis = next((i for i in range(rank) if [answer.shape[i] for answer in answers] == counts), None)
        if axis is not None and axis < len(spec.shape) and not extra:
            spec = replace(spec, shape=(*spec.shape[:axis], name, *spec.shape[axis + 1 :]))
        outputs.append(replace(spec, batch_axis=axis))
        independent &= axis is not None and all(
            _same(np.take(answers[0], rows, axis), answer)
            for rows, answer in zip(TRIAL_PARTS, answers[1:], strict=True)
        )
    return replace(signature, outputs=tuple(outputs), independent_rows=independent)


def _same(first: Array, second: Array) -> bool:
    first, second = first.astype(np.float64), second.astype(np.float64)
    tolerance = 1e-4 * np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
