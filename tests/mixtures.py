"""Small graphs of one `Experts` node, and what they compute, in NumPy's float64."""

import math
from dataclasses import dataclass

import numpy as np

from tensorsmith.dialect import experts
from tensorsmith.dialect.packing import pack
from tensorsmith.dialect.weight_formats import HEADROOM, HEADROOM_RUN, INT4_OFFSET
from tests.graphs import Sketch

KINDS = [
    ("fp32", "float"),
    ("fp16", "float"),
    ("int8", "float"),
    ("int4", "float"),
    ("int8", "int8"),
    ("int4", "int8"),
]
GATINGS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clip(0),
}


@dataclass
class Matrices:
    stack: experts.Stack
    values: np.ndarray
    input_scale: np.ndarray

    def apply(self, expert, x):
        x = x * self.input_scale[expert]
        if self.stack.input_precision == "int8":
            blocks = np.split(x, range(self.stack.block_size, len(x), self.stack.block_size))
            steps = [max(abs(block).max(), 1e-30) / 127 for block in blocks]
            x = np.concatenate([np.round(b / step) * step for b, step in zip(blocks, steps, strict=True)])
        return self.values[expert] @ x


def random_matrices(g, name, kind, shape, block, scaled):
    (format, precision), (count, outputs, inputs) = kind, shape
    rng, fields = np.random.default_rng(shape), {}
    size = (count * outputs, inputs)
    if format in ("fp32", "fp16"):
        weight = values = (rng.normal(size=size) / math.sqrt(inputs)).astype(format.replace("fp", "float"))
    else:
        top = 8 if format == "int4" else 127 if precision == "float" else HEADROOM // HEADROOM_RUN
        codes = rng.integers(-top, top, size, dtype=np.int8)
        scales = rng.uniform(1, 3, (size[0], -(-inputs // block))) / top / math.sqrt(inputs)
        scales = scales.astype(np.float16 if format == "int4" else np.float32)
        weight = pack((codes + INT4_OFFSET).astype(np.uint8), 4) if format == "int4" else codes
        values = codes * scales.astype(np.float64).repeat(block, 1)[:, :inputs]
        fields.update(scales=g.named(f"{name}.scales", scales), block_size=block)
    input_scale = np.ones((count, inputs), np.float32)
    if scaled:
        input_scale = rng.uniform(0.5, 2, (count, inputs)).astype(np.float32)
        fields.update(input_scale=g.named(f"{name}.input_scale", input_scale))
    stack = experts.Stack(g.named(name, weight), format, input_precision=precision, **fields)
    return Matrices(stack, values.astype(np.float64).reshape(shape), input_scale)


class Mixture:
    """Each kind is a weight format and an input precision. `layers` of the same experts follow one another."""

    def __init__(
        self,
        gate_up=KINDS[0],
        down=None,
        *,
        count=5,
        features=43,
        hidden=21,
        activation="silu",
        block=16,
        scaled=False,
        layers=1,
    ):
        g = Sketch()
        self.count, self.features, self.activation = count, features, activation
        self.gate_up = random_matrices(g, "gate_up", gate_up, (count, 2 * hidden, features), block, scaled)
        self.down = random_matrices(g, "down", down or gate_up, (count, features, hidden), block, scaled)
        x = g.input("x", ["tokens", "features"])
        routing = g.input("chosen", ["rows", "k"], np.int64), g.input("shares", ["share_rows", "shares"])
        stacks = self.gate_up.stack, self.down.stack
        for _ in range(layers):
            x = experts.write(
                g, experts.Experts(x, *routing, *stacks, count, features, hidden, activation, "moe")
            )
        self.model = g.finish(y=x)

    def feeds(self, tokens, k=2):
        """Some tokens choose an expert twice, and none chooses the second expert."""
        rng = np.random.default_rng([tokens, k])
        return {
            "x": rng.normal(size=(tokens, self.features)).astype(np.float32),
            "chosen": rng.choice([0, *range(2, self.count)], (tokens, k)),
            "shares": rng.uniform(0.1, 1, (tokens, k)).astype(np.float32),
        }

    def expected(self, feeds):
        y = np.zeros(feeds["x"].shape)
        for (token, place), expert in np.ndenumerate(feeds["chosen"]):
            gate, up = np.split(self.gate_up.apply(expert, feeds["x"][token].astype(np.float64)), 2)
            y[token] += feeds["shares"][token, place] * self.down.apply(
                expert, GATINGS[self.activation](gate) * up
            )
        return y

    def check(self, run, feeds):
        y, expected = run(feeds)["y"], self.expected(feeds)
        assert y.shape == expected.shape
        close = np.isclose(y, expected, rtol=1e-4, atol=1e-4).all(axis=1)
        if "int8" in (self.gate_up.stack.input_precision, self.down.stack.input_precision):
            # A value at the edge between two of the 255 levels may fall on either side, which moves its row.
            assert (~close).sum() <= len(y) // 16
            np.testing.assert_allclose(y, expected, atol=0.05)
        else:
            assert close.all()
