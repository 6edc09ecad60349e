"""A mixed batch gives what PyTorch gives for each row alone, with that row's adapter on the layers."""

import contextlib
import runpy

import numpy as np
import pytest
import torch

from tensorsmith.adapters import BASE, SLOTS, Site
from tensorsmith.dialect import grouped_lora, linear
from tensorsmith.errors import RecipeError
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.fuse import Fuse
from tensorsmith.passes.quantize import Quantize
from tensorsmith.passes.quantize.plan import WeightPlan
from tensorsmith.passes.recognise import Recognise
from tests.adapter_stores import Store
from tests.decoders import open_decoder, save_decoder, source_logits
from tests.graphs import Sketch, run_standard
from tests.sources import floats, ids, open_folder, write_model

pytestmark = pytest.mark.filterwarnings("ignore")

INIT = """
self.words = nn.Embedding(23, 6)
self.places = nn.Parameter(torch.randn(1, 40, 6))
self.query = nn.Parameter(torch.randn(1, 2, 6))
self.block = nn.Sequential(nn.Linear(6, 6))
self.same_block = self.block
self.up_gate = nn.Linear(6, 14)
self.down = nn.Linear(7, 6)
self.gru = nn.GRU(6, 6, batch_first=True)
self.conv = nn.Conv1d(6, 6, 3, padding=1)
self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
for name in '''q k time_first flat flat_time_first split_rows twice last tower spread recurrent after_attention
               shared reversed by_data viewed pooled once_shared scattered'''.split():
    setattr(self, name, nn.Linear(6, 6))
"""
FORWARD = """
b, s = tokens.shape
x = self.words(tokens) + dense[:, None] + self.shared(self.places[:, :s])
x = x + self.q(x).chunk(2, -1)[1].repeat(1, 1, 2) * self.k(x).tanh()
x = x + self.twice(self.twice(x).tanh()) + F.linear(x.sin(), self.twice.weight)
up, gate = self.up_gate(x).split([7, 7], -1)
x = self.block(x + self.down(F.silu(gate) * up)).tanh()
x = self.time_first(x.transpose(0, 1)).tanh().transpose(0, 1)
x = self.flat(x.reshape(-1, 6)).tanh().view(b, s, 6)
x = self.flat_time_first(x.transpose(0, 1).reshape(-1, 6)).tanh().view(s, b, 6).transpose(0, 1)
x = self.split_rows(torch.stack([x.mean(1), dense], 1).view(-1, 6)).view(b, 2, 6).sum(1, keepdim=True) + x
x = self.recurrent(self.gru(self.conv(x.transpose(1, 2)).transpose(1, 2))[0])
spread = self.spread(self.query.expand(b, -1, -1))
seen = self.after_attention(self.attention(spread, x, x)[0]).sum(1)
last = self.last(x[torch.arange(b), tokens.argmax(1)])
both = self.tower(torch.cat([last, dense])).view(2, b, 6)
y = both[0] * both[1] + seen + self.once_shared(dense) + self.once_shared(self.query[:, 0])
order = dense[:, 0].argsort()
y = y + self.reversed(dense.flip(0)).flip(0) + self.by_data(dense[order])[order.argsort()]
y = y + self.scattered(torch.zeros_like(dense).index_put((order,), dense))[order]
y = y + self.viewed(x.reshape(s, b, 6)).reshape(b, s, 6).sum(1)
return y, self.pooled(dense.mean(0, keepdim=True)), F.linear(y, self.words.weight)
"""
SITES = """q k twice up_gate down block.0 time_first flat flat_time_first split_rows recurrent spread
    after_attention last tower"""
CLOSED = {
    "words": "embedding table",
    "conv": "convolution",
    "attention": "MultiheadAttention",
    "attention.base_layer.out_proj": "MultiheadAttention",
    "attention.out_proj": "never calls it",
    "shared": "shared by all rows",
    "once_shared": "shared by all rows",
    "reversed": "beyond a Slice",
    "by_data": "beyond a TopK",
    "scattered": "beyond a TopK",
    "viewed": "beyond a Reshape",
    "pooled": "beyond a ReduceMean",
}


def adapt(model, batch_axis="batch", layers=(), from_onnx=False, exported=None):
    step = Adapt(
        layers=layers,
        max_rank=4,
        format="fp32",
        batch_axis=batch_axis,
        from_onnx=from_onnx,
        exported=exported,
    )
    return step, step(model).model


def prepared(exported, fuse, from_onnx=False):
    model = Recognise(from_onnx=from_onnx)(exported).model
    return Fuse(from_onnx=from_onnx)(model).model if fuse else model


def filled(sites):
    ranks = np.random.default_rng(0).integers(1, 5, (3, len(sites)))
    return Store(sites, ranks, max_rank=4)


@contextlib.contextmanager
def hooked(net, sites, store, slot):
    with contextlib.ExitStack() as stack, torch.no_grad():
        for site in sites if slot != BASE else ():
            update = torch.from_numpy(store.update(slot, site.module)).float()
            hook = lambda module, args, y, update=update: y + args[0] @ update  # noqa: E731
            stack.enter_context(net.get_submodule(site.module).register_forward_hook(hook))
        yield


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    inputs = {"tokens": ("int64", "batch", "sequence"), "dense": ("float32", "batch", 6)}
    folder = write_model(tmp_path_factory.mktemp("layouts"), inputs, INIT, FORWARD, weights="weights.pt")
    torch.manual_seed(0)
    net = runpy.run_path(folder / "model.py")["build"]().eval()
    torch.save(net.state_dict(), folder / "weights.pt")
    return net, open_folder(folder).export()


def assert_rows_alone(net, step, model):
    store, slots = filled(step.sites), [1, BASE, 0, 2, 1]
    # As many tokens as rows, so that only the graph can tell the two axes apart.
    for length in (5, 3):
        batch = {"tokens": ids(23, 5, length), "dense": floats(5, 6)}
        found = next(iter(run_standard(model, batch | store.feeds | {SLOTS: np.array(slots)}).values()))
        for row, slot in enumerate(slots):
            with hooked(net, step.sites, store, slot):
                expected = net(*(torch.from_numpy(each[[row]]) for each in batch.values()))[0]
            np.testing.assert_allclose(found[row], expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fuse", [True, False])
def test_rows_are_traced_through_every_layout(layouts, fuse):
    net, exported = layouts
    step, model = adapt(prepared(exported, fuse), exported=exported)
    assert [site.module for site in step.sites] == SITES.split()
    assert step.closed.keys() == CLOSED.keys()
    assert all(reason in step.closed[module] for module, reason in CLOSED.items()), step.closed
    assert Site("block.0", 6, 6, ["same_block.0"]) in step.sites
    assert_rows_alone(net, step, model)


@pytest.mark.parametrize("fuse", [True, False])
def test_an_onnx_source(tmp_path, fuse):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.flat, self.head = (
                torch.nn.Embedding(23, 6),
                *(torch.nn.Linear(6, 6) for _ in "ab"),
            )

        def forward(self, tokens, dense):
            x = self.words(tokens).transpose(0, 1)
            x = self.flat(x.reshape(x.shape[0] * x.shape[1], 6)).view(x.shape[0], -1, 6)
            return (self.head(x[:, :, :6].tanh().mean(0) + dense),)

    net, example = Net(), (torch.zeros(2, 3, dtype=torch.int64), torch.zeros(2, 6))
    axes = {"tokens": {0: "batch", 1: "sequence"}, "dense": {0: "batch"}}
    torch.onnx.export(
        net, example, tmp_path / "m.onnx", dynamo=False, input_names=list(axes), dynamic_axes=axes
    )
    (tmp_path / "recipe.yaml").write_text("name: net\nmodel: {onnx: m.onnx}\n")
    model = prepared(open_folder(tmp_path).export(), fuse, from_onnx=True)
    step, model = adapt(model, layers=["flat.weight", "head"], from_onnx=True)
    assert [site.module for site in step.sites] == ["flat", "head"]
    assert_rows_alone(net, step, model)


def test_layers_narrows_the_sites_also_within_a_fused_layer(layouts):
    net, exported = layouts
    step, model = adapt(prepared(exported, True), layers=["k", "flat*", "same_block"], exported=exported)
    assert [site.module for site in step.sites] == ["k", "block.0", "flat", "flat_time_first"]
    assert "adapters.layers" in step.closed["q"]
    assert_rows_alone(net, step, model)


@pytest.mark.parametrize(
    ("pattern", "message"), [("flet", "matches no linear layer.*'flat'"), ("shared", "shared by all.*merge")]
)
def test_a_name_that_gives_no_site_is_refused(layouts, pattern, message):
    with pytest.raises(RecipeError, match=message) as caught:
        adapt(prepared(layouts[1], False), layers=["q", pattern])
    assert tuple(caught.value.key) == ("adapters", "layers", 1)


@pytest.mark.parametrize(("family", "fuse"), [("llama", True), ("gpt2", False)])
def test_a_decoders_tokens_and_the_rows_of_its_head(tmp_path, family, fuse):
    net = save_decoder(
        tmp_path / "model", family, tokenizer=False, num_hidden_layers=1, tie_word_embeddings=True
    )
    exported = open_decoder(tmp_path).export()
    base = prepared(exported, fuse)
    step, model = adapt(base, "tokens", exported=exported)
    layers = [name for name, each in net.named_modules() if type(each).__name__ in ("Linear", "Conv1D")]
    assert [site.module for site in step.sites] == layers
    narrow, _ = adapt(Quantize(WeightPlan("int8"), from_onnx=False)(base).model, "tokens", exported=exported)
    assert (narrow.sites, narrow.closed) == (step.sites, step.closed)

    store, sequences, expected = filled(step.sites), {2: ids(99, 4), BASE: ids(99, 2), 0: ids(99, 3)}, []
    for slot, tokens in sequences.items():
        with hooked(net, step.sites, store, slot):
            expected.extend(source_logits(net, tokens))
    feeds = {
        "input_ids": np.concatenate(list(sequences.values())),
        "position_ids": np.concatenate([np.arange(len(each)) for each in sequences.values()]),
        SLOTS: np.repeat(list(sequences), [4, 2, 3]),
    }
    for rows in ([8, 3, 5], []):
        found = run_standard(model, feeds | store.feeds | {"logit_rows": np.array(rows, np.int64)})["logits"]
        np.testing.assert_allclose(found, np.array(expected)[rows], rtol=1e-3, atol=2e-3)


def one_layer(shape, name="layer"):
    g, weight = Sketch(), floats(3, 6)
    x, addend = g.input("x", [*shape, 6]), g.input("addend", [*shape, 3])
    layer = linear.Linear(x, g.named("w", weight), (linear.Part(name, 3),), 6, addend=addend)
    return g.finish(y=linear.write(g, layer)), weight


def test_without_a_batch_axis_one_slot_serves_the_call():
    model, weight = one_layer([4])
    step, model = adapt(model, None)
    store, x, addend = filled(step.sites), floats(4, 6), floats(4, 3)
    found = run_standard(model, {"x": x, "addend": addend, SLOTS: np.array([2])} | store.feeds)["y"]
    np.testing.assert_allclose(found, x @ (weight.T + store.update(2, "layer")) + addend, atol=1e-5)


def test_choose_gives_every_layer_slots_and_shares():
    model, weight = one_layer(["batch"])
    step, model = adapt(model)
    g = Sketch()
    g.graph = model.graph
    grouped_lora.choose(model.graph, g.input("slots", [1, 2], np.int64), g.input("shares", [1, 2]))
    store, x = filled(step.sites), floats(1, 6)
    feeds = {"x": x, "addend": np.zeros((1, 3), np.float32), SLOTS: np.array([1])} | store.feeds
    found = run_standard(model, feeds | {"slots": np.array([[2, 0]]), "shares": np.float32([[0.75, 0.25]])})
    update = 0.75 * store.update(2, "layer") + 0.25 * store.update(0, "layer")
    np.testing.assert_allclose(found["y"], x @ (weight.T + update), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "name", "reason"), [(4, "layer", "shared by all rows"), ("batch", "layer.3:6", "in slices")]
)
def test_a_model_with_no_site_is_refused(rows, name, reason):
    with pytest.raises(RecipeError, match=f"'layer' cannot, since .*{reason}"):
        adapt(one_layer([rows], name)[0])
