"""Copies the nodes behind a value, so that they read each run of equal rows once."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tensorsmith.dialect import distinct_rows, embedding_bag, linear
from tensorsmith.dialect.distinct_rows import Column, Role
from tensorsmith.graph.builder import Builder
from tensorsmith.graph.extraction import behind
from tensorsmith.passes.fuse.editor import place
from tensorsmith.passes.less_work.sharing.origins import Origins
from tensorsmith.signature import TensorSpec


class Twins:
    def __init__(self, graph: ir.Graph, specs: Sequence[TensorSpec], origins: Origins) -> None:
        self._nodes, self._origins = tuple(graph), origins
        build = Builder(graph, graph[0])
        self._runs = build.fresh("runs")
        given = [next(value for value in graph.inputs if value.name == spec.name) for spec in specs]
        columns = [_column(build, specs, *pair) for pair in zip(specs, given, strict=True)]
        self.owners, *self.distinct = distinct_rows.write(build, columns)
        """Each row's run, and the shared inputs with a row for each run."""
        self.layers: list[str] = []
        """The tables and linear layers among the copies."""
        self._twins: dict[ir.Value, ir.Value] = {}
        for spec, column, old, new in zip(specs, columns, given, self.distinct, strict=True):
            if column.cut_by < 0:
                extra = column.role == Role.OFFSETS_WITH_LAST
                rows = build.Shape(new, end=1)
                self._count = build.Sub(rows, build.ints(1)) if extra else rows
                new.shape = new.shape and ir.Shape([None if extra else self._runs, *new.shape.dims[1:]])
            self._twins[old] = _moved(build, _cast(build, new, old.dtype), 0, spec.batch_axis or 0)

    def of(self, value: ir.Value) -> ir.Value:
        measured = [node.outputs[0] for node in self._origins.measures]
        wanted = behind([value], [*self._twins, *measured]).difference(self._twins)
        for node in (node for node in self._nodes if not wanted.isdisjoint(node.outputs)):
            inputs = [each and self._twins.get(each, each) for each in node.inputs]
            if node in self._origins.measures:
                self._twins[node.outputs[0]] = self._measure(node)
            elif inputs != list(node.inputs):
                self._copy(node, inputs)
        return self._twins[value]

    def _copy(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
        build, origins = Builder.before(node), self._origins
        twin = build.node(
            node.op_type, inputs, dict(node.attributes), domain=node.domain, outputs=len(node.outputs)
        )
        names = {origins.batch: self._runs} | {size: size for size in origins.steady}
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.type, dims = old.type, origins.sizes.of(old)
            if dims is not None:
                new.shape = ir.Shape([size if isinstance(size, int) else names.get(size) for size in dims])
            self._twins[old] = new
        if linear.matches(node) or embedding_bag.matches(node):
            self.layers.append(place(node))

    def _measure(self, node: ir.Node) -> ir.Value:
        build, pieces = Builder.before(node), []
        contents = self._origins.sizes.contents(node.outputs[0])
        for size in () if contents is None else contents:
            if isinstance(size, int):
                pieces.append(build.ints(size))
            elif size == self._origins.batch:
                pieces.append(self._count)
            else:
                source, axis = self._origins.steady[size]
                pieces.append(build.Shape(source, start=axis, end=axis + 1))
        return build.Concat(*pieces, axis=0)


def _column(build: Builder, specs: Sequence[TensorSpec], spec: TensorSpec, value: ir.Value) -> Column:
    if any(each.offsets == spec.name for each in specs):
        role = Role.LENGTHS if spec.lengths else Role.OFFSETS_WITH_LAST if spec.last_offset else Role.OFFSETS
        return Column(value if spec.dtype == "int32" else _cast(build, value, ir.DataType.INT64), role)
    cut_by = next((index for index, each in enumerate(specs) if each.name == spec.offsets), -1)
    return Column(_moved(build, value, spec.batch_axis or 0, 0), cut_by=cut_by)


def _cast(build: Builder, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    if dtype is None or value.dtype == dtype:
        return value
    cast = build.Cast(value, to=dtype)
    cast.dtype, cast.shape = dtype, value.shape
    return cast


def _moved(build: Builder, value: ir.Value, source: int, target: int) -> ir.Value:
    """With the axis `source` moved to `target`."""
    if source == target or value.shape is None:
        return value
    order = [axis for axis in range(len(value.shape)) if axis != source]
    order.insert(target, source)
    moved = build.Transpose(value, perm=order)
    moved.type, moved.shape = value.type, ir.Shape([value.shape[axis] for axis in order])
    return moved
