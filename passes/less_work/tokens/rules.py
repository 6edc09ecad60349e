"""The operators that treat each token by itself: what each needs of its operands, and its form on packed tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorsmith.dialect import grouped_lora, linear, swiglu
from tensorsmith.graph.builder import Builder, Operand, operand, required
from tensorsmith.passes.fuse.matching import constant, permutation, reduced_axes
from tensorsmith.passes.fuse.shape_rules import BROADCASTING, slice_bounds
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Dims
from tensorsmith.passes.fuse.views import RESHAPES
from tensorsmith.passes.less_work.tokens import layouts
from tensorsmith.passes.less_work.tokens.layouts import Layout, packed_axis, packed_dims, tokens_in, vanishes
from tensorsmith.passes.less_work.tokens.places import Places, reshaped

ELEMENTWISE = BROADCASTING.union(
    """Abs Cast Celu Clip Cos Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg PRelu Reciprocal
    Relu Selu Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tanh""".split()  # noqa: SIM905
)
NORMS = ("LayerNormalization", "RMSNormalization")
ALONG_ONE_AXIS = ("Softmax", "LogSoftmax", "LpNormalization", "Concat", "Split")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "ReduceMax")
MOVING = (*RESHAPES, "Transpose", "Slice", "Gather", "Expand")


@dataclass(frozen=True)
class Rule:
    operands: Mapping[int, Layout]
    """The inputs that are packed, by their place. The others are given as they are."""
    write: Callable[[Builder, Places, list[Operand]], Sequence[ir.Value]]


def is_known(node: ir.Node) -> bool:
    """Whether there is a rule for its kind, which may still refuse it."""
    if node.domain != "":
        return linear.matches(node) or grouped_lora.matches(node) or swiglu.matches(node)
    return node.op_type in ELEMENTWISE or node.op_type in (*NORMS, *ALONG_ONE_AXIS, *REDUCTIONS, *MOVING)


def rule_for(sizes: Sizes, node: ir.Node, result: ir.Value, layout: Layout) -> Rule | None:
    """`layout` is that of `result`, one of the node's outputs."""
    if not is_known(node) or (len(node.outputs) > 1 and node.op_type != "Split"):
        return None
    if any(sizes.of(value) is None for value in (result, *filter(None, node.inputs))):
        return None
    return _Rules(sizes, node, result, layout).choose()


class _Rules:
    def __init__(self, sizes: Sizes, node: ir.Node, result: ir.Value, layout: Layout) -> None:
        self.sizes, self.node, self.layout = sizes, node, layout
        self.result, self.source = sizes.of(result) or (), self.dims(0)

    def dims(self, index: int) -> Dims:
        return self.sizes.of(required(self.node, index)) or ()

    def choose(self) -> Rule | None:
        node, rank = self.node, len(self.source)
        given = [index for index, value in enumerate(node.inputs) if value is not None]
        if linear.matches(node):
            return self.along(-1, [index for index in given if index in (0, 5, 6)])
        if grouped_lora.matches(node):
            return self.adapters([index for index in given if index in (0, 6)])
        if swiglu.matches(node):
            return self.along(-1, given)
        if node.op_type in ELEMENTWISE:
            return self.elementwise(given)
        if rank == 0:
            return None
        axis = node.attributes.get_int("axis", 0 if node.op_type in ("Split", "Gather") else -1) % rank
        match node.op_type:
            case name if name in NORMS and axis == rank - 1:
                vectors = all(len(self.dims(index)) <= 1 for index in given[1:])
                return self.along(axis, [0], axis=-1) if vectors else None
            case name if name in ALONG_ONE_AXIS:
                packed = given if name == "Concat" else [0]
                return self.along(axis, packed, axis=packed_axis(self.layout, axis))
            case name if name in REDUCTIONS and node.attributes.get_int("keepdims", 1) != 0:
                axes = reduced_axes(node, rank) or []
                return self.with_axes(axes[0], 1) if len(axes) == 1 else None
            case "Slice":
                match slice_bounds(self.sizes, node):
                    case [(int(cut), int(), int())]:
                        return self.with_axes(cut % rank, 3)
            case "Gather":
                return self.selected(axis)
            case "Transpose":
                return self.transposed()
            case "Expand":
                return self.expanded()
            case name if name in RESHAPES:
                layout = layouts.regrouped(self.sizes.symbols, self.layout, self.source)
                dims = packed_dims(self.layout)
                if layout is not None:
                    return Rule({0: layout}, lambda build, _, xs: [reshaped(build, _first(xs), dims)])
        return None

    def copy(self, build: Builder, inputs: Sequence[Operand], **changes: int) -> Sequence[ir.Value]:
        node = self.node
        attributes = {**node.attributes, **changes}
        return build.node(
            node.op_type, inputs, attributes, domain=node.domain, outputs=len(node.outputs)
        ).outputs

    def resized(self, axis: int, packed: Sequence[int]) -> dict[int, Layout] | None:
        """For operands that differ from the result along `axis` alone."""
        found = {index: layouts.resized(self.layout, axis, self.dims(index)[axis]) for index in packed}
        return None if None in found.values() else {index: each for index, each in found.items() if each}

    def along(self, where: int, packed: Sequence[int], **changes: int) -> Rule | None:
        operands = self.resized(where, packed)
        return Rule(operands, lambda build, _, xs: self.copy(build, xs, **changes)) if operands else None

    def with_axes(self, axis: int, at: int) -> Rule | None:
        """For an operator on one axis, which its input `at` names."""

        def write(build: Builder, _: Places, xs: list[Operand]) -> Sequence[ir.Value]:
            return self.copy(build, [*xs[:at], build.ints(packed_axis(self.layout, axis))])

        operands = self.resized(axis, [0])
        return Rule(operands, write) if operands else None

    def elementwise(self, given: Sequence[int]) -> Rule | None:
        found = {index: layouts.broadcast_from(self.layout, self.result, self.dims(index)) for index in given}
        own = {index: layout for index, layout in found.items() if layout is not None}
        if len(own) < len(found) or not any(tokens_in(*layout) for layout in own.values()):
            return None

        def write(build: Builder, _: Places, xs: list[Operand]) -> Sequence[ir.Value]:
            for index, layout in own.items():
                x, dims = xs[index], self.lined_up(layout)
                if x is not None and tokens_in(*layout):
                    xs[index] = reshaped(build, x, dims)
                elif any(map(vanishes, self.layout[len(self.layout) - len(layout) :])):
                    xs[index] = build.Reshape(x, build.ints(*dims))
            return self.copy(build, xs)

        return Rule({index: layout for index, layout in own.items() if tokens_in(*layout)}, write)

    def lined_up(self, layout: Layout) -> list[int]:
        """An operand's sizes along the packed result's axes."""
        padded = (*[()] * (len(self.layout) - len(layout)), *layout)
        return [
            layouts.width(own) for own, axis in zip(padded, self.layout, strict=True) if not vanishes(axis)
        ]

    def expanded(self) -> Rule | None:
        layout = layouts.broadcast_from(self.layout, self.result, self.source)
        if layout is None or len(tokens_in(*layout)) < 2:
            return None
        dims = self.lined_up(layout)
        target = (1, *packed_dims(self.layout))
        return Rule(
            {0: layout},
            lambda build, _, xs: [build.Expand(reshaped(build, _first(xs), dims), build.ints(*target))],
        )

    def selected(self, axis: int) -> Rule | None:
        index, size = constant(operand(self.node, 1), 1), self.source[axis]
        if index is None or index.ndim or isinstance(size, str) or size < 1:
            return None
        layout = (*self.layout[:axis], layouts.plain(size), *self.layout[axis:])
        return Rule({0: layout}, lambda build, _, xs: self.copy(build, xs, axis=packed_axis(layout, axis)))

    def transposed(self) -> Rule:
        order = permutation(self.node, len(self.source))
        layout = tuple(self.layout[order.index(axis)] for axis in range(len(order)))
        kept = [axis for axis in order if not vanishes(layout[axis])]
        moved = [axis for axis in kept if layouts.width(layout[axis]) > 1]

        def write(build: Builder, _: Places, xs: list[Operand]) -> Sequence[ir.Value]:
            if moved == sorted(moved):
                return [reshaped(build, _first(xs), packed_dims(self.layout))]
            return [build.Transpose(xs[0], perm=[0, *(packed_axis(layout, axis) for axis in kept)])]

        return Rule({0: layout}, write)

    def adapters(self, packed: Sequence[int]) -> Rule | None:
        """Each token keeps the row of the batch that owns it."""
        lora, operands = grouped_lora.read(self.node), self.resized(-1, packed)
        if not operands or (lora.axis is not None and not vanishes(self.layout[lora.axis])):
            return None

        def write(build: Builder, places: Places, xs: list[Operand]) -> Sequence[ir.Value]:
            moved = replace(lora, x=_first(xs), addend=xs[6] if lora.addend else None)
            if lora.axis is not None:
                owners = places.index(tokens_in(self.layout[lora.axis]))
                owners = owners if lora.owners is None else build.Gather(lora.owners, owners)
                owners.dtype = ir.DataType.INT64
                moved = replace(moved, axis=-1 - len(packed_dims(self.layout)), owners=owners)
            return [grouped_lora.write(build, moved)]

        return Rule(operands, write)


def _first(inputs: Sequence[Operand]) -> ir.Value:
    return next(filter(None, inputs))
