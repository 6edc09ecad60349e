"""Packed encoders equal PyTorch for every kind of mask, and whatever reads padding is left as it is."""

import re

import numpy as np
import pytest

from tensorsmith.adapters import BASE, SLOTS
from tensorsmith.passes.adapt import Adapt
from tensorsmith.passes.less_work import PADDING, UNREAD, SkipTokens
from tests.adapter_stores import Store
from tests.graphs import op_types, run_standard
from tests.narrowing import narrow
from tests.passes.less_work.trials import Exported, on_kernels, rows_through
from tests.sources import ids

pytestmark = pytest.mark.filterwarnings("ignore")

INIT = """
self.words = nn.Embedding(23, 15)
self.norm = nn.LayerNorm(15)
nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)
for name in "q k v out late_q late_k late_v late_out".split():
    setattr(self, name, nn.Linear(15, 15))
self.turned, self.gated = nn.Linear(15, 24), nn.Linear(12, 14)
self.conv = nn.Conv1d(15, 15, 3, padding=1)
self.stock = nn.MultiheadAttention(15, 3)
"""
FORWARD = """
b, s = tokens.shape
x, real, places = self.words(tokens), mask > 0, torch.arange(s)
heads = lambda x, count=3: x.view(b, s, count, -1).transpose(1, 2)
joined = lambda x: x.transpose(1, 2).flatten(2)

seen = F.scaled_dot_product_attention(*(heads(f(x)) for f in (self.q, self.k, self.v)), real[:, None, None])
early = self.norm(x + self.out(joined(seen)))
# Written out, with a finite mask and a bias for each head and distance.
bias = (1.0 - mask[:, None, None].float()) * -1e4 - (places - places[:, None]).abs() * torch.arange(3.0)[:, None, None]
scores = heads(self.late_q(early)) @ heads(self.late_k(early)).transpose(2, 3) * 0.4 + bias
h = early + F.gelu(self.late_out(joined(scores.softmax(-1) @ heads(self.late_v(early)))))

q, k, v = self.turned(x).split([12, 6, 6], -1)
angles = (places[:, None] * torch.arange(1.0, 7.0)).cos()
q, k = (each * angles + torch.cat([-each[..., 3:], each[..., :3]], -1) for each in (heads(q, 2), heads(k, 1)))
window = real[:, None, None] & ((places - places[:, None]).abs() < 3)
up, gate = self.gated(joined(F.scaled_dot_product_attention(q, k, heads(v, 1), window, enable_gqa=True))).chunk(2, -1)

t = x.transpose(0, 1)
stock = self.stock(t, t, t, key_padding_mask=~real & (places > 0), need_weights=False)[0]
unmasked = self.out(joined(F.scaled_dot_product_attention(*[heads(x)] * 3)))
causal = self.out(joined(F.scaled_dot_product_attention(*[heads(self.q(x))] * 3, is_causal=True)))
rows, weights = torch.arange(b), mask[..., None].float()
return {
    "first": h[:, 0],
    "last_real": h[rows, mask.sum(1) - 1],
    "last_two": h[:, -2:],
    "mean": (h * weights.expand(h.shape)).sum(1) / weights.sum(1).clamp(min=1),
    "largest": h.masked_fill(~real[..., None], -9.0).amax(1),
    "weighed": weights.transpose(1, 2) @ h,
    "zeroed": torch.where(real[..., None], h, 0.0),
    "rotary": (up * gate.tanh())[:, 0],
    "time_first": stock[0],
    "unmasked": unmasked[:, -1],
    "hidden": h,
    "plain_mean": h.mean(1),
    "convolved": self.conv(h.transpose(1, 2)).transpose(1, 2)[:, 0],
    "across": h.softmax(1)[:, 0],
    "added_mask": (h + weights).sum(1),
    "by_content": h[rows, h[..., 0].argmax(1)],
    "causal": causal[:, -1],
}
"""
INPUTS = {"tokens": ("int64", "batch", "seq"), "mask": ("int64", "batch", "seq")}
MASK = np.array(
    [
        [1, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 1, 1],
        [1, 0, 1, 0, 0, 1, 0],
        [0, 0, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 1, 1],
    ]
)
RAGGED = np.arange(37) < np.array([[37], [18], [1]])


def fed(mask):
    return {"tokens": ids(23, *mask.shape), "mask": mask.astype(np.int64)}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("encoder"), INPUTS, INIT, FORWARD)


def skipped(model, **options):
    skipping = SkipTokens(**options)
    return skipping(model).model, skipping.logs


@pytest.mark.parametrize(
    "outputs", ["first", "last_real last_two", "mean", "largest weighed zeroed first", "rotary", "time_first"]
)
def test_every_mask_gives_pytorchs_answer(net, outputs):
    model, logs = skipped(net.giving(*outputs.split()))
    assert logs[PADDING].applied and not logs[PADDING].declined and "Attention" not in op_types(model)
    # The finite mask rounds the scores of a row that it hides whole, so that row is compared more loosely below.
    masks = [np.delete(MASK, 3, 0), RAGGED, np.ones((1, 1))]
    net.assert_equal_to_pytorch(model, *map(fed, masks))
    run = on_kernels(model)
    for batch in (fed(MASK), fed(np.zeros((2, 3)))):
        for name, found in run(batch).items():
            np.testing.assert_allclose(found, net.source.run(batch)[name], atol=2e-3)


@pytest.mark.parametrize(
    ("padding", "unread", "kept", "picked"),
    [(True, True, 56, 3), (True, False, 56, 56), (False, True, 111, 3)],
)
def test_each_pass_leaves_its_own_rows_out(net, padding, unread, kept, picked):
    model, logs = skipped(net.giving("first"), padding=padding, unread=unread)
    rows = rows_through(model, fed(RAGGED))
    assert (rows["k"], rows["out"], rows["late_out"]) == (kept, kept, picked)
    # Queries are parted from their joined layer only where that is packed.
    assert rows["late_q"] == (picked if padding else kept)
    assert [name for name, log in logs.items() if log.applied] == [PADDING] * padding + [UNREAD] * unread
    net.assert_equal_to_pytorch(model, fed(RAGGED))


@pytest.mark.parametrize("output", ["unmasked", "causal"])
def test_without_a_mask_only_the_last_layers_shrink(net, output):
    model, logs = skipped(net.giving(output))
    assert not logs[PADDING].applied and rows_through(model, fed(MASK))["out"] == len(MASK)
    assert ("Attention" in op_types(model)) == (output == "causal")
    net.assert_equal_to_pytorch(model, fed(MASK))


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [
        ("hidden first", "the output 'hidden' shows every position"),
        ("plain_mean mean", "ReduceMean .* reads every position"),
        ("convolved", "Conv in conv reads every position"),
        ("across", "Softmax .* is not known to treat each position by itself"),
        ("added_mask", "ReduceSum"),
        ("by_content", "ArgMax"),
    ],
)
def test_what_reads_padding_is_left_alone(net, outputs, reason):
    skipping = SkipTokens()
    assert not skipping(net.giving(*outputs.split())).modified
    assert re.search(reason, skipping.logs[PADDING].declined[0].reason)


def test_a_small_model_is_declined_with_the_way_to_ask(net):
    skipping = SkipTokens(fewest_weights=10_000)
    assert not skipping(net.giving("first")).modified
    assert all("Name the pass" in log.declined[0].reason for log in skipping.logs.values())


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_quantized_row_has_the_same_bits_under_any_padding(net, weights):
    model, _ = skipped(narrow(net.giving("first"), weights)[0])
    batch = fed(RAGGED)
    run = on_kernels(model)
    together = run(batch)["first"]
    alone = run({name: array[1:2, :18].copy() for name, array in batch.items()})["first"]
    np.testing.assert_array_equal(together[1:2], alone)
    np.testing.assert_allclose(
        together, net.source.run(batch)["first"], atol=0.1 if weights == "int8" else 0.9
    )


def test_each_token_keeps_its_rows_adapter(net):
    adapt = Adapt(layers=[], max_rank=3, format="fp32", batch_axis="batch", from_onnx=False)
    adapted = adapt(net.giving("first", "mean", "rotary")).model
    store = Store(adapt.sites, [[2] * len(adapt.sites), [3] * len(adapt.sites)])
    batch = fed(np.delete(MASK, 3, 0)) | store.feeds | {SLOTS: np.array([1, BASE, 0, 1])}
    model, logs = skipped(adapted)
    assert logs[PADDING].applied and not logs[PADDING].declined
    expected = run_standard(adapted, batch)
    run = on_kernels(model)
    for found in (run(batch), run_standard(model, batch)):
        for name, array in found.items():
            np.testing.assert_allclose(array, expected[name], 1e-4, 1e-4)
