"""Random graphs of patterns and near misses keep their outputs, whatever else reads their intermediates."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.fuse import formulas
from tests.passes.fuse.fusing import Net, fused

WIDTH = 6


def steps(g, pick, earlier):
    """Each takes `[batch, seq, WIDTH]` to the same shape. `pick` chooses one of its arguments."""

    def layer(x, columns=WIDTH):
        tied = [n.inputs[1] for n in g.graph if n.op_type == "Linear" and n.inputs[1].shape[0] == columns]
        return g.layer(
            x, WIDTH, columns, g.fresh("layer"), pick(False, True), pick(None, None, None, *tied[:1])
        )

    def operand():
        return pick(
            earlier,
            earlier,
            lambda: g.drawn(*pick((), (WIDTH,), (1, 1, WIDTH))),
            lambda: g.ReduceMax(earlier(), g.ints(pick(0, 1, 2))),
        )()

    def halves(x):
        both = g.node("Split", [layer(x, 2 * WIDTH)], {"axis": -1, "num_outputs": 2}, outputs=2).outputs
        return both[:: pick(1, -1)]

    def attention(x):
        rank = pick(3, 4)
        parts = [pick(layer, layer, g.Identity)(each) for each in (x, pick(x, earlier()), x)]
        shape = ["batch", *[1] * (rank - 3), pick(1, "seq"), "seq"]
        hide = g.Greater(g.fed(g.fresh("mask"), shape[pick(0, -2, -1) :]), g.number(0))
        low = g.number(pick(-np.inf, np.finfo("f").min, -1e30, -2.0))
        masked = pick(
            lambda scores: scores,
            lambda scores: g.Where(hide, low, scores),
            lambda scores: g.Add(scores, g.Where(hide, low, g.number(0))),
        )
        parts = parts if rank == 3 else [formulas.split_heads(g, each, 2, 3) for each in parts]
        y, _ = formulas.attend(
            g, *parts, rank, pick("q", "k", "both", "scores"), masked, True, pick(-1, -1, -2)
        )
        return y if rank == 3 else formulas.join_heads(g, y)

    def bag(x):
        rows = g.lookup(pick(g.ArgMax(g.graph.inputs[0], axis=2, keepdims=0), g.graph.inputs[1]), WIDTH)
        rows = pick(rows, g.Mul(rows, g.ReduceMax(x, g.ints(pick(2, 1)))))
        return g.Add(x, pick(g.ReduceSum, g.ReduceMean, g.ReduceMax)(rows, g.ints(pick(1, 1, 0, 2))))

    def norm(x):
        y, _ = formulas.norm(g, x, pick(True, False), pick(0, 1, 2, 3), pick(-1, 2, 1), epsilon=0.1)
        return pick(y, g.Add(g.Mul(y, g.drawn(WIDTH)), operand()))

    return [
        layer,
        lambda x: g.Add(operand(), layer(x)),
        lambda x: pick(g.Add, g.Mul)(x, operand()),
        lambda x: pick(g.Relu, g.Tanh, g.Sigmoid, g.Gelu, g.LeakyRelu)(pick(x, layer(x))),
        lambda x: formulas.gelu(g, x, pick("erf", "tanh", "factored"), pick(0, 1, 2, 3), pick(1, 1, 1.1))[0],
        lambda x: formulas.gated(g, layer(x), pick(layer(x), operand(), x), pick(0, 1, 2)),
        lambda x: formulas.gated(g, *halves(x)),
        lambda x: g.Reshape(
            g.Neg(g.Reshape(x, g.ints(*pick((-1, WIDTH), (0, -1), (0, 0, 2, 3))))), g.Shape(earlier())
        ),
        lambda x: g.Transpose(g.Transpose(x, perm=[1, 2, 0]), perm=[2, 0, 1]),
        lambda x: g.Expand(pick(g.Identity(x), operand()), g.Shape(x)),
        lambda x: g.Add(x, g.branch(earlier())),
        attention,
        bag,
        norm,
    ]


@settings(max_examples=200)
@given(st.randoms(use_true_random=False))
def test_random_graphs_keep_their_outputs(random):
    def pick(*options):
        return random.choice(options)

    g = Net(random.randrange(100), {"batch": pick(3, 1, WIDTH), "seq": pick(4, 1, WIDTH)})
    lead = [pick("batch", "batch", g.sizes["batch"], None), pick("seq", "seq", g.sizes["seq"], None)]
    sizes = (g.sizes["batch"], g.sizes["seq"])
    values = [g.fed("x", [*lead, WIDTH], g.random.normal(size=(*sizes, WIDTH)).astype(np.float32))]
    g.fed("ids", lead, g.random.integers(0, 9, sizes))
    choices = steps(g, pick, lambda: pick(*values))
    for _ in range(random.randint(1, 6)):
        values.append(pick(*choices)(pick(values[-1], values[-1], *values)))
    # Scores that are masked with minus infinity, and their softmax, are not finite.
    finite = (
        "Linear",
        "Split",
        "EmbeddingBag",
        "Sigmoid",
        "Erf",
        "Mul",
        "ReduceMean",
        "Sub",
        "Transpose",
        "MatMul",
    )
    inner = [node.outputs[0] for node in g.graph if node.op_type in finite]
    extra = [pick(*values[1:], *inner) for _ in range(pick(0, 0, 1, 3))]
    outputs = {f"y{index}": value for index, value in enumerate(dict.fromkeys([values[-1], *extra]))}
    fused(g, **outputs, options={"from_onnx": pick(False, True), "tolerance": 2e-4})
