"""Where each operator puts the rows of the batch. One that has no rule here loses them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorsmith.decoder import LOGIT_ROWS
from tensorsmith.dialect import DOMAIN, causal_attention, embedding_bag, experts, linear, swiglu, weight_rows
from tensorsmith.graph.builder import operand, producer, required
from tensorsmith.passes.fuse.matching import permutation
from tensorsmith.passes.fuse.shape_rules import BROADCASTING
from tensorsmith.passes.fuse.sizes import Sizes
from tensorsmith.passes.fuse.symbols import Dims, Size
from tensorsmith.passes.fuse.views import RESHAPES

ALIGNED = BROADCASTING.union(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh CumSum DequantizeLinear Dropout DynamicQuantizeLinear Elu Erf Exp Expand Floor Gelu Hardmax
    HardSigmoid HardSwish Identity IsInf IsNaN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization
    MeanVarianceNormalization Mish Neg Not PRelu QuantizeLinear Reciprocal Relu RMSNormalization Round Selu Shrink
    Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Trilu""".split()  # noqa: SIM905
)
"""Each place of the result is the same place of the operands, which are lined up by their last axes."""
BATCH_FIRST = frozenset(
    """Attention AveragePool BatchNormalization Col2Im Conv ConvInteger ConvTranspose DepthToSpace
    GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization InstanceNormalization LpPool LRN
    MaxPool QLinearConv RotaryEmbedding SpaceToDepth STFT""".split()  # noqa: SIM905
)
IN_PLACE = frozenset({"CastLike", "Pad", "Resize", "Tile"})
"""An axis of the first operand that keeps its size keeps its order."""


@dataclass(frozen=True)
class Rows:
    """Place `p` along `axis` belongs to row `p // stride % count`, or to that entry of `picks`."""

    axis: int
    stride: Size
    count: Size
    picks: ir.Value | None = None


def follow(sizes: Sizes, known: Mapping[ir.Value, Rows], node: ir.Node, index: int) -> Rows | None:
    """The rows of output `index`, whose rank is known. Where operands disagree, places pair rows: none owns them."""
    found = [rows for rows in _Step(sizes, known, node, index).candidates() if rows is not None]
    if len({(rows.axis, rows.stride, rows.picks) for rows in found}) != 1:
        return None
    size = (sizes.of(node.outputs[index]) or ())[found[0].axis]
    return next((rows for rows in found if rows.count == size), found[0])


class _Step:
    def __init__(self, sizes: Sizes, known: Mapping[ir.Value, Rows], node: ir.Node, index: int) -> None:
        self.sizes, self.known, self.node, self.index = sizes, known, node, index
        self.result = self.dims(node.outputs[index])
        self.rank = len(self.result)

    def dims(self, value: ir.Value) -> Dims:
        return self.sizes.of(value) or ()

    def moved(self, value: ir.Value | None, places: Iterable[int | None]) -> Rows | None:
        """`places` gives the result's axis for each axis of `value`, as far as it goes."""
        rows = None if value is None else self.known.get(value)
        axis = None if rows is None else dict(enumerate(places)).get(rows.axis)
        return None if rows is None or axis is None or not 0 <= axis < self.rank else replace(rows, axis=axis)

    def aligned(self, value: ir.Value | None, without: int | None = None) -> Rows | None:
        """`without` is an axis that does not reach the result."""
        rank = 0 if value is None else len(self.dims(value))
        places = [None if without in (axis, axis - rank) else axis + self.rank - rank for axis in range(rank)]
        return self.moved(value, places)

    def axis(self, default: int) -> int:
        return self.node.attributes.get_int("axis", default) % max(len(self.dims(required(self.node, 0))), 1)

    def candidates(self) -> list[Rows | None]:
        node = self.node
        if node.domain == DOMAIN:
            return self.dialect()
        if node.op_type == "SequenceAt" and (split := producer(node.inputs[0], "SplitToSequence")):
            return [self.chunk(split)]
        if node.domain != "" or (x := operand(node, 0)) is None or self.sizes.of(x) is None:
            return []
        rank, rows = len(self.dims(x)), self.known.get(x)
        match node.op_type:
            case name if name in ALIGNED:
                return [self.aligned(value) for value in node.inputs]
            case name if name in BATCH_FIRST:
                return [self.moved(x, [0])]
            case name if name in IN_PLACE:
                pairs = enumerate(zip(self.dims(x), self.result, strict=False))
                return [self.moved(x, [axis if old == new else None for axis, (old, new) in pairs])]
            case name if name in RESHAPES:
                return [rows and self.reshaped(rows, self.dims(x))]
            case name if name.startswith(("Reduce", "ArgM")):
                return [self.reduced(x)]
            case "Transpose":
                return [self.moved(x, map(permutation(node, rank).index, range(rank)))]
            case "MatMul" | "MatMulInteger" if self.sizes.rank(required(node, 1)) == 1:
                return [self.moved(x, range(rank - 1))]
            case "MatMul" | "MatMulInteger" if rank > 1:
                return [self.aligned(x, without=-1), self.aligned(node.inputs[1], without=-2)]
            case "Gemm":
                a, b = (-1 if node.attributes.get_int(flag, 0) else 1 for flag in ("transA", "transB"))
                return [self.moved(x, [0, None][::a]), self.moved(node.inputs[1], [None, 1][::b])]
            case "Einsum":
                return self.einsum()
            case "LSTM" | "GRU" | "RNN" if not node.attributes.get_int("layout", 0):
                return [self.moved(x, [None, self.rank - 2])]
            case "TopK":
                return [self.aligned(x, without=self.axis(-1))]
            case "OneHot" if node.attributes.get_int("axis", -1) in (-1, rank):
                return [self.moved(x, range(rank))]
            case "Concat":
                return self.joined()
            case "Split" | "Slice":
                return [rows if rows and self.keeps_order(rows, x) else None]
            case "Gather":
                return self.gathered(x, required(node, 1))
            case "GatherElements" if not (rows and rows.axis == self.axis(0)):
                return [rows, self.aligned(node.inputs[1])]
            case "ScatterND" | "ScatterElements":
                return [rows and self.scattered(rows, required(node, 1))]
            case "GatherND":
                return self.indexed(x, required(node, 1))
        return []

    def dialect(self) -> list[Rows | None]:
        node = self.node
        if linear.matches(node):
            layer = linear.read(node)
            return [self.aligned(value, without=-1) for value in (layer.x, layer.addend, layer.residual)]
        if causal_attention.matches(node) or experts.matches(node) or swiglu.matches(node):
            return [self.aligned(node.inputs[0])]
        if embedding_bag.matches(node):
            return list(map(self.looked_up, embedding_bag.by_output(embedding_bag.read(node))[self.index]))
        return [self.looked_up(weight_rows.read(node).lookup)] if node.op_type == weight_rows.OP_TYPE else []

    def looked_up(self, lookup: embedding_bag.Lookup) -> Rows | None:
        if lookup.offsets is None:
            return self.moved(lookup.ids, range(self.rank - 1))
        rows = self.known.get(lookup.offsets)
        one_each = rows and rows.stride == 1 and self.dims(lookup.offsets) == (rows.count,)
        return replace(rows, count=self.result[0]) if rows and one_each else None

    def reshaped(self, rows: Rows, source: Dims) -> Rows | None:
        """Counts elements from the front or from the back, since sizes on the other side may be unknown."""
        product, quotient = self.sizes.symbols.product, self.sizes.symbols.quotient
        repeats = quotient(source[rows.axis], product([rows.stride, rows.count]))
        before, step = product(source[: rows.axis]), product([rows.stride, *source[rows.axis + 1 :]])
        for axis, size in enumerate(self.result):
            outer = product(self.result[:axis])
            runs = None if repeats is None else quotient(product([before, repeats]), outer)
            if runs and (stride := quotient(size, product([runs, rows.count]))):
                return replace(rows, axis=axis, stride=stride)
            stride = quotient(step, product(self.result[axis + 1 :]))
            whole = stride and (outer == 1 or quotient(size, product([stride, rows.count])))
            if stride and whole and (repeats or before == 1):
                return replace(rows, axis=axis, stride=stride)
        return None

    def reduced(self, x: ir.Value) -> Rows | None:
        rank = len(self.dims(x))
        axes = [self.axis(0)] if self.node.op_type.startswith("Arg") else self.axes(1, rank)
        if not axes:
            return None
        kept = [axis for axis in range(rank) if axis not in axes or self.rank == rank]
        return self.moved(x, [None if axis in axes else kept.index(axis) for axis in range(rank)])

    def axes(self, index: int, rank: int) -> list[int] | None:
        given = self.numbers(index)
        if given is None or any(isinstance(axis, str) for axis in given):
            return None
        return [int(axis) % rank for axis in given]

    def numbers(self, index: int) -> list[Size] | None:
        contents = self.sizes.contents(operand(self.node, index))
        return None if contents is None else list(contents.flat)

    def einsum(self) -> list[Rows | None]:
        given, arrow, wanted = self.node.attributes["equation"].as_string().replace(" ", "").partition("->")

        def labels(term: str, rank: int) -> list[str | int]:
            head, _, tail = term.partition("...")
            return [*head, *range(len(head) + len(tail) - rank, 0), *tail]

        places = {label: axis for axis, label in enumerate(labels(wanted, self.rank))} if arrow else {}
        return [
            self.moved(value, map(places.get, labels(term, len(self.dims(value)))))
            for term, value in zip(given.split(","), filter(None, self.node.inputs), strict=True)
        ]

    def whole_runs(self, rows: Rows, size: Size) -> bool:
        symbols = self.sizes.symbols
        return size == 0 or symbols.quotient(size, symbols.product([rows.stride, rows.count])) is not None

    def joined(self) -> list[Rows | None]:
        axis, values = self.axis(0), list(filter(None, self.node.inputs))
        found = [self.known.get(value) for value in values]
        if not any(rows and rows.axis == axis for rows in found):
            return found
        # Batches laid end to end, as when two inputs go through one tower together.
        pairs = zip(found, values, strict=True)
        return found if all(rows and self.whole_runs(rows, self.dims(x)[axis]) for rows, x in pairs) else []

    def keeps_order(self, rows: Rows, x: ir.Value) -> bool:
        """Whether a cut leaves the rows' axis alone, or starts where a run through the rows does."""
        if self.node.op_type == "Split":
            earlier = self.node.outputs[: self.index] if rows.axis == self.axis(0) else ()
            return all(
                self.dims(each) and self.whole_runs(rows, self.dims(each)[rows.axis]) for each in earlier
            )
        starts = self.numbers(1)
        if operand(self.node, 3) is not None:
            axes = self.axes(3, len(self.dims(x)))
        else:
            axes = None if starts is None else list(range(len(starts)))
        if axes is None or rows.axis not in axes:
            return axes is not None
        steps = [1] * len(axes) if operand(self.node, 4) is None else self.numbers(4)
        at = axes.index(rows.axis)
        return bool(starts and steps and steps[at] == 1 and self.whole_runs(rows, starts[at]))

    def gathered(self, x: ir.Value, indices: ir.Value) -> list[Rows | None]:
        axis, rows, rank = self.axis(0), self.known.get(x), len(self.dims(indices))
        if rows is None or rows.axis != axis:
            places = [*range(axis), None, *range(axis + rank, self.rank)]
            return [self.moved(x, places), self.moved(indices, range(axis, axis + rank))]
        plain = rows.stride == 1 and rows.picks is None and self.dims(x)[axis] == rows.count
        while step := producer(indices, "Reshape", "Cast", "Identity"):
            indices = required(step, 0)
        if plain and indices.is_graph_input() and indices.name == LOGIT_ROWS and rank == 1:
            return [Rows(axis, 1, self.result[axis], indices)]
        return []

    def indexed(self, x: ir.Value, indices: ir.Value) -> list[Rows | None]:
        """Rows survive an index on their axis only as `x[arange(batch), ...]`."""
        shape, rows = self.dims(indices), self.known.get(x)
        if not shape or not isinstance(depth := shape[-1], int):
            return []
        shared, outer = self.node.attributes.get_int("batch_dims", 0), len(shape) - 1
        from_indices = self.moved(indices, range(outer))
        if rows is None or not shared <= rows.axis < shared + depth:
            return [self.moved(x, [*range(shared), *[None] * depth, *range(outer, self.rank)]), from_indices]
        return [self.moved(self.counter(rows, indices, rows.axis - shared), range(outer))]

    def counter(self, rows: Rows, indices: ir.Value, position: int) -> ir.Value | None:
        """That coordinate of `indices`, if it is `arange(batch)` and so takes each row to itself."""
        stack = producer(indices, "Concat")
        if stack is None or (len(stack.inputs),) != self.dims(indices)[-1:]:
            return None
        column = source = stack.inputs[position]
        while step := producer(source, *RESHAPES, "Expand", "Cast", "Identity"):
            source = step.inputs[0]
        if rows.stride != 1 or rows.picks is not None or (step := producer(source, "Range")) is None:
            return None
        bounds = [_Step(self.sizes, self.known, step, 0).numbers(index) for index in (0, 2)]
        return column if bounds == [[0], [1]] else None

    def scattered(self, rows: Rows, indices: ir.Value) -> Rows | None:
        """Indices that come from data could move one row into another's place."""
        if self.node.op_type == "ScatterElements":
            return None if rows.axis == self.axis(0) else rows
        depth = (self.dims(indices) or ["unknown"])[-1]
        untouched = isinstance(depth, int) and rows.axis >= depth
        return (
            rows if untouched or self.counter(rows, indices, rows.axis) or not _reads_data(indices) else None
        )

    def chunk(self, split: ir.Node) -> Rows | None:
        whole = required(split, 0)
        rank, rows = len(self.dims(whole)), self.known.get(whole)
        if rows is None:
            return None
        axis = split.attributes.get_int("axis", 0) % rank
        if rows.axis != axis:
            return replace(rows, axis=rows.axis - (rank - self.rank) * (rows.axis > axis))
        sizes = self.sizes.contents(operand(split, 1))
        return rows if sizes is not None and all(self.whole_runs(rows, size) for size in sizes.flat) else None


def _reads_data(value: ir.Value) -> bool:
    """Whether it depends on more of the model's inputs than their shapes."""
    seen, waiting = {value}, [value]
    while waiting:
        if (value := waiting.pop()).is_graph_input():
            return True
        if (node := value.producer()) and node.op_type not in ("Shape", "Size"):
            waiting += set(filter(None, node.inputs)) - seen
            seen.update(filter(None, node.inputs))
    return False
