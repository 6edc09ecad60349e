"""Builds graphs for the fuse tests, and checks what must hold for every graph that is fused."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.passes.base import PassLog
from tensorsmith.passes.fuse import Fuse
from tests.graphs import Sketch, op_types, run_standard

SIZES = {"batch": 3, "seq": 5, "keys": 4}
ROWS = 11


class Net(Sketch):
    """A sketch that draws its own weights, and a batch for each input that it is given."""

    def __init__(self, seed=0, sizes=SIZES, **options):
        super().__init__(**options)
        self.random = np.random.default_rng(seed)
        self.sizes = sizes
        self.feeds = {}

    def fed(self, name, shape, array=None, dtype=np.float32):
        if array is None:
            sizes = [self.sizes.get(size, size) for size in shape]
            whole = np.issubdtype(dtype, np.integer)
            array = (
                self.random.integers(0, ROWS, sizes) if whole else self.random.normal(size=sizes)
            ).astype(dtype)
        self.feeds[name] = array
        return self.input(name, shape, array.dtype)

    def drawn(self, *shape):
        return self.constant(self.random.normal(size=shape) * 0.5, np.float32)

    def number(self, value):
        return self.constant(value, np.float32)

    def layer(self, x, features, columns, name="layer", bias=False, weight=None):
        weight = weight or self.drawn(columns, features)
        parts = (linear.Part(name, columns),)
        return linear.write(
            self, linear.Linear(x, weight, parts, features, self.drawn(columns) if bias else None)
        )

    def lookup(self, ids, dim=6, name="table", **fields):
        return embedding_bag.write(
            self, [embedding_bag.Lookup(name, self.drawn(ROWS, dim), ids, dim, **fields)]
        )[0]

    def branch(self, value):
        """An `If` that reads `value` from inside its branches."""

        def body():
            result = ir.val(self.fresh("inner"), value.dtype or ir.DataType.FLOAT)
            node = ir.node("Neg", [value], outputs=[result], name=self.fresh("Neg"))
            return ir.Graph([], [result], nodes=[node], name=self.fresh("body"))

        condition = self.fed(self.fresh("condition"), [], np.array(True))
        return self.If(condition, then_branch=body(), else_branch=body())

    def also(self, use, value):
        """A further output that needs `value` in one of the ways of `USES`."""
        return {"output": lambda each: each, "reader": self.Neg, "subgraph": self.branch}[use](value)


USES = {"output": "also an output", "reader": "second reader", "subgraph": "inside a subgraph"}


@dataclass
class Fused:
    model: ir.Model
    log: PassLog

    @property
    def ops(self):
        return op_types(self.model)

    @property
    def counts(self):
        return Counter(self.ops)

    @property
    def layers(self):
        return [linear.read(node) for node in self.model.graph if linear.matches(node)]

    @property
    def bags(self):
        return [embedding_bag.read(node) for node in self.model.graph if embedding_bag.matches(node)]

    def node(self, op_type):
        (found,) = [node for node in self.model.graph if node.op_type == op_type]
        return found

    def reasons(self, action):
        return " | ".join(each.reason for each in self.log.declined if each.action == action)


def fused(net, *, options=None, **outputs):
    model = net.finish(**outputs)
    # An exported graph declares every output's rank, which inference cannot always find through the dialect.
    if undeclared := [value for value in model.graph.outputs if value.shape is None]:
        for value in undeclared:
            value.dtype = value.dtype or ir.DataType.FLOAT
        arrays = run_standard(model, net.feeds)
        for value in undeclared:
            value.shape = ir.Shape([None] * arrays[value.name].ndim)
    return fused_model(model, net.feeds, **(options or {}))


def fused_model(model, feeds, from_onnx=False, tolerance=2e-5, **options):
    """Fuses, and checks that the names and the numbers are kept and that a second run has nothing to do."""
    fuse = Fuse(from_onnx=from_onnx, **options)
    result = Fused(fuse(model).model, fuse.log)
    for side in ("inputs", "outputs"):
        before, after = (
            [(each.name, each.type) for each in getattr(m.graph, side)] for m in (model, result.model)
        )
        assert after == before
    found = run_standard(result.model, feeds)
    for name, expected in run_standard(model, feeds).items():
        assert np.isfinite(expected).all()
        peak = max(1, np.abs(expected.astype(np.float64)).max(initial=0))
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance * peak, strict=True)
    assert not fuse(result.model).modified, fuse.log.applied
    return result
