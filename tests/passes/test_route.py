"""The route pass, on graphs written by hand."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from tensorsmith.adapters import BASE, CHOSEN, HEADS, ROUTED, SLOTS
from tensorsmith.compiler.trial import trial_engine
from tensorsmith.dialect import embedding_bag, grouped_lora, linear
from tensorsmith.dialect.route import Policy
from tensorsmith.errors import RecipeError
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.recognise import Recognise
from tensorsmith.passes.route import Route
from tests.adapter_stores import Store
from tests.graphs import Sketch, run_standard
from tests.onnx_files import normal, parse
from tests.routing import head_shares

SLOT_OF = np.array([2, 0, 3])
FIRST, SECOND, GATE = normal(11, 37), normal(2, 11), normal(3, 37)


def adapted(output="y"):
    """Its inner names are those that a router's graph, or routing itself, also wants."""
    text = f"""net (float[batch, 37] x) => (float[batch, 2] {output}) {{
        {HEADS} = Gemm<transB = 1>(x, weight)
        hidden = Tanh({HEADS})
        {output} = Gemm<transB = 1>(hidden, second)
    }}"""
    model = ir.from_proto(parse(text, weight=FIRST, second=SECOND))
    model.graph.node(1).outputs[0].name = "hidden" if output == CHOSEN else CHOSEN
    adapt = Adapt(layers=[], max_rank=3, format="fp32", batch_axis="batch", from_onnx=True)
    return adapt(Recognise(from_onnx=True)(model).model).model, Store(
        adapt.sites, [[1, 2], [3, 3], [2, 0], [3, 1]]
    )


def router_of(layer=lambda g, x: x):
    g = Sketch()
    return g.finish(y=g.Gemm(layer(g, g.input("x", ["batch", 37])), g.named("weight", GATE), transB=1))


def routed(model, router, policy):
    options = {"temperature": policy.temperature, "top_k": policy.top_k, "fallback": policy.fallback}
    return Route(router, policy.heads, **options)(model).model


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize("policy", [Policy(3), Policy(3, 4.0, 2, 1)], ids=str)
def test_each_layer_mixes_the_chosen_updates(tmp_path, policy, target):
    (model, store), x = adapted(), normal(29, 37) / 3
    asked = np.full(len(x), ROUTED)
    asked[:3] = BASE, 1, 3
    with trial_engine(routed(model, router_of(), policy), tmp_path, target) as engine:
        found = engine.run({"x": x, SLOTS: asked, HEADS: SLOT_OF, **store.feeds})

    by_head, best = head_shares(x @ GATE.T, policy)
    shares = by_head @ np.eye(4)[SLOT_OF]
    shares[:3], best[:3] = asked[:3, None] == np.arange(4), [BASE, BASE, 2]

    def layer(x, weight, name):
        return x @ weight.T + sum(shares[:, [slot]] * (x @ store.update(slot, name)) for slot in range(4))

    expected = layer(np.tanh(layer(x, FIRST, "weight")), SECOND, "second")
    np.testing.assert_allclose(found["y"], expected, atol=2e-5)
    assert found[CHOSEN].tolist() == best.tolist()
    assert set(best[3:]) == {0, 1, 2}


def test_the_routers_layers_take_no_adapter_and_the_pass_can_run_again():
    route, (model, _) = Route(router_of(), 3, temperature=1, top_k=1, fallback=BASE), adapted()
    for graph in (route(model).model.graph, route(model).model.graph):
        layers = [linear.read(node) for node in graph if linear.matches(node)]
        assert [layer.addend is not None for layer in layers] == [False, True, True]
        assert all(grouped_lora.read(node).shares is None for node in graph if grouped_lora.matches(node))


def test_the_routers_tables_have_names_of_their_own():
    def looked_up(g, x):
        ids = g.ArgMax(x, axis=1, keepdims=0)
        return embedding_bag.write(g, [embedding_bag.Lookup("user", g.named("t", normal(37, 37)), ids, 37)])[
            0
        ]

    graph = routed(adapted()[0], router_of(looked_up), Policy(3)).graph
    names = [each.name for node in graph if embedding_bag.matches(node) for each in embedding_bag.read(node)]
    assert names == ["router.user"]


def test_an_output_of_the_same_name_is_refused():
    with pytest.raises(RecipeError, match="output named 'adapter'") as caught:
        routed(adapted(CHOSEN)[0], router_of(), Policy(3))
    assert caught.value.key == ("adapters", "router")


def test_a_branch_in_the_router_keeps_its_names_apart():
    text = """router (float[batch, 37] x) => (float[batch, 3] y) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value = float {0}>()
        positive = Greater(total, zero)
        hidden = If(positive) <
            then_branch = up () => (float[batch, 37] second) { second = Abs(x) },
            else_branch = down () => (float[batch, 37] second) { second = Neg(x) }
        >
        y = Gemm<transB = 1>(hidden, weight)
    }"""
    model, store = adapted()
    model = routed(model, ir.from_proto(parse(text, weight=GATE)), Policy(3))
    for x, seen in ((normal(9, 37) + 0.5, np.abs), (normal(9, 37) - 0.5, np.negative)):
        found = run_standard(model, {"x": x, SLOTS: np.full(9, ROUTED), HEADS: SLOT_OF, **store.feeds})
        assert found[CHOSEN].tolist() == (seen(x) @ GATE.T).argmax(1).tolist()


def after_linear(op_type, *constants):
    def layer(g, x):
        mixed = g.Gemm(x, g.named("mix", np.eye(37, dtype=np.float32)), transB=1)
        return g.node(op_type, [mixed, *(g.constant(each, np.float32) for each in constants)]).outputs[0]

    return layer


def pooled(pool):
    """Nothing but the pooling reads the input."""
    return lambda g, x: g.Mul(g.Flatten(pool(g, g.Unsqueeze(x, g.ints(1)))), g.named("scale", FIRST[0]))


SCALE = torch.from_numpy(FIRST[0])
LAYERS = {
    "relu": (after_linear("Relu"), F.relu),
    "leaky_relu": (after_linear("LeakyRelu"), F.leaky_relu),
    "sigmoid": (after_linear("Sigmoid"), F.sigmoid),
    "tanh": (after_linear("Tanh"), F.tanh),
    "gelu": (after_linear("Gelu"), F.gelu),
    "hardsigmoid": (after_linear("HardSigmoid"), lambda x: (x / 5 + 0.5).clamp(0, 1)),
    "clip": (after_linear("Clip", -0.5, 1), lambda x: x.clamp(-0.5, 1)),
    "max": (after_linear("Max", 0.25), lambda x: x.clamp(min=0.25)),
    "min": (after_linear("Min", 0.25), lambda x: x.clamp(max=0.25)),
    "amax": (pooled(lambda g, x: g.ReduceMax(x, g.ints(2))), lambda x: x.amax(1, True) * SCALE),
    "amin": (pooled(lambda g, x: g.ReduceMin(x, g.ints(2), keepdims=0)), lambda x: x.amin(1, True) * SCALE),
    "max_pool": (pooled(lambda g, x: g.MaxPool(x, kernel_shape=[37])), lambda x: F.max_pool1d(x, 37) * SCALE),
    "global_max_pool": (pooled(lambda g, x: g.GlobalMaxPool(x)), lambda x: x.amax(1, True) * SCALE),
}


@pytest.mark.parametrize("name", LAYERS)
def test_nan_reaches_the_logits_as_in_pytorch(tmp_path, name):
    (layer, in_torch), (model, store), policy = LAYERS[name], adapted(), Policy(3, fallback=BASE)
    x = normal(50, 37)
    x[np.arange(37), np.arange(37)] = np.nan
    with trial_engine(routed(model, router_of(layer), policy), tmp_path) as engine:
        found = engine.run({"x": x, SLOTS: np.full(50, ROUTED), HEADS: SLOT_OF, **store.feeds})
    _, expected = head_shares(in_torch(torch.from_numpy(x)).numpy() @ GATE.T, policy)
    assert (expected == BASE).sum() == 37
    assert found[CHOSEN].tolist() == expected.tolist()
