"""The sizes of what the host's lookups feed to a plan, at the least, usual and largest sizes of a profile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tensorsmith.dialect import embedding_bag
from tensorsmith.errors import RecipeError
from tensorsmith.gpu import Profile, Shapes
from tensorsmith.graph.checking import infer_shapes
from tensorsmith.targets.gpu.hosting import KEY


def fed_shapes(host: ir.Model, inputs: Shapes, profile: Profile) -> Shapes:
    """`inputs` are the host's. A size that is none of their axes becomes an axis of `profile`."""
    axes = {
        size.value: axis
        for value in host.graph.inputs
        for size, axis in zip(value.shape or (), inputs[str(value.name)], strict=False)
        if isinstance(size, ir.SymbolicDim) and size.value and isinstance(axis, str)
    }
    points = [{axis: sizes[point] for axis, sizes in profile.axes.items()} for point in range(3)]
    inferred = [_output_shapes(host, inputs, point) for point in points]
    shapes: Shapes = {}
    for value, *found in zip(host.graph.outputs, *inferred, strict=True):
        name = str(value.name)
        if value.shape is None:
            raise _unbounded(name)
        shape = shapes[name] = []
        for number, size in enumerate(value.shape):
            if isinstance(size, int) or size.value in axes:
                shape.append(size if isinstance(size, int) else axes[str(size.value)])
                continue
            sizes = [None if each is None else each[number] for each in found]
            if not (numbers := _if_all_known(sizes) or _evaluate(size, axes, points)):
                raise _unbounded(name)
            shape.append(axis := f"axis {number} of {name}")
            profile.axes[axis] = numbers
    return shapes


def _evaluate(size: ir.SymbolicDim, axes: Mapping[str, str], points: list[dict[str, int]]) -> list[int]:
    """Empty unless the export wrote the size as an expression in the axes."""
    try:
        sizes = [size.evaluate({own: point[axis] for own, axis in axes.items()}) for point in points]
    except ValueError:
        return []
    return _if_all_known(sizes)


def _if_all_known(sizes: Sequence[object]) -> list[int]:
    numbers = [each for each in sizes if isinstance(each, int)]
    return numbers if len(numbers) == len(sizes) else []


def _output_shapes(host: ir.Model, inputs: Shapes, sizes: Mapping[str, int]) -> list[ir.Shape | None]:
    graph = (model := host.clone()).graph
    for value in graph.inputs:
        value.shape = ir.Shape(
            [sizes[each] if isinstance(each, str) else each for each in inputs[str(value.name)]]
        )
    for node in filter(embedding_bag.matches, graph):
        # Inference stops at a lookup, whose result the next one may depend on.
        infer_shapes(model)
        for value, group in zip(node.outputs, embedding_bag.by_output(embedding_bag.read(node)), strict=True):
            first, width = group[0], sum(lookup.dim for lookup in group)
            value.shape = embedding_bag.output_shape(first, width)
            if first.offsets and first.offsets.shape and isinstance(count := first.offsets.shape[0], int):
                value.shape = ir.Shape([count - first.last_offset, width])
    return [value.shape for value in graph.outputs]


def _unbounded(name: str) -> RecipeError:
    return RecipeError(
        f"the host feeds {name!r} to the GPU, and its size does not follow from the inputs' axes, so no TensorRT "
        "profile bounds it. Use the cuda target, or remove `memory`",
        key=KEY,
    )
