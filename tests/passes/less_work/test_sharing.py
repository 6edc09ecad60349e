"""Shared inputs are computed once for each run of equal rows, and any batch equals PyTorch."""

from dataclasses import replace

import numpy as np
import pytest

from tensorsmith.compiler.interface import describe
from tensorsmith.passes.less_work import PADDING, ShareInputs, SkipTokens
from tensorsmith.synthetic import synthetic_batch
from tests.passes.less_work.trials import Exported, rows_through

pytestmark = pytest.mark.filterwarnings("ignore")

INPUTS = {
    "item": ("int64", "batch"),
    "user": ("int32", "batch"),
    "tags": ("int64", "tag_ids"),
    "tag_offsets": ("int64", "batch"),
    "history": ("int64", "items", "batch"),
    "history_mask": ("bool", "batch", "items"),
    "context": ("float32", "batch", 5),
    "boost": ("float32", 6),
}
INIT = """
self.items, self.users, self.seen = nn.Embedding(19, 6), nn.Embedding(13, 6), nn.Embedding(19, 6)
self.tags = nn.EmbeddingBag(11, 6, mode="mean")
self.start = nn.Parameter(torch.randn(1, 6))
self.tower, self.keys, self.after = nn.Linear(11, 6), nn.Linear(6, 6), nn.Linear(6, 6)
self.top, self.stacked, self.cross = nn.Linear(30, 3), nn.Linear(6, 6), nn.Linear(6, 1)
"""
FORWARD = """
u, i = self.users(user), self.items(item)
taste = self.tower(torch.cat([self.start.expand(item.shape[0], 6) * boost, context], 1)).relu()
h = self.keys(self.seen(history.T))[:, None]
h = self.after(F.scaled_dot_product_attention(h, h, h, history_mask[:, None, None])[:, 0])
h = (h * history_mask[..., None]).sum(1)
return {
    "score": self.top(torch.cat([u, i, self.tags(tags, tag_offsets), taste, h], 1)),
    "taste": taste,
    "folded": self.stacked(torch.cat([u, -u])).view(2, -1, 6).prod(0) * i,
    "crossed": self.cross(i * context[:, :1]),
}
"""
USER = ["user", "tags", "tag_offsets", "history", "history_mask", "context"]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    net = Exported(tmp_path_factory.mktemp("ranker"), INPUTS, INIT, FORWARD)
    net.signature = describe(net.whole, net.source, {})
    return net


def marked(net, names):
    return replace(
        net.signature, inputs=tuple(replace(s, shared=s.name in names) for s in net.signature.inputs)
    )


def candidates(net, *users):
    """A row for each of `users`, with an item of its own."""
    pool = synthetic_batch(net.signature, {"batch": 5, "items": 7, "tag_ids": 9}, seed=3)
    return net.signature.take_rows(pool, users) | {"item": np.arange(len(users)) % 19}


def test_one_user_or_many_get_pytorchs_answer(net):
    model = ShareInputs(marked(net, USER))(net.giving("score", "taste", "folded")).model
    batches = [[2] * 9, [0, 0, 0, 3, 3, 1, 0, 0], [0, 1, 2, 3, 4], [4]]
    net.assert_equal_to_pytorch(model, *(candidates(net, *users) for users in batches))
    rows = rows_through(model, candidates(net, 0, 0, 0, 3, 3, 1, 0, 0))
    assert (rows["tower"], rows["keys"], rows["stacked"], rows["top"], rows["items"]) == (
        4,
        4 * 7,
        2 * 4,
        8,
        8,
    )


@pytest.mark.parametrize("name", ["user", "tags", "history", "history_mask", "context"])
def test_a_change_in_any_one_input_starts_a_run(net, name):
    model = ShareInputs(marked(net, USER))(net.giving("score")).model
    batch = candidates(net, *[int(np.argmax(np.diff(candidates(net, 0, 1, 2, 3, 4)["tag_offsets"])))] * 4)
    batch[name].flat[-1] = batch[name].flat[-1] == 0
    net.assert_equal_to_pytorch(model, batch)


def test_only_the_named_inputs_are_shared(net):
    sharing = ShareInputs(marked(net, ["user", "history"]))
    model = sharing(net.giving("score")).model
    batch = candidates(net, 1, 1, 1) | {
        name: candidates(net, 0, 2, 3)[name] for name in ("context", "history_mask")
    }
    rows = rows_through(model, batch)
    assert (rows["keys"], rows["after"], rows["tower"]) == (7, 3 * 7, 3)
    net.assert_equal_to_pytorch(model, batch)


def test_an_input_that_meets_a_candidate_at_once_is_declined(net):
    sharing = ShareInputs(marked(net, ["context"]))
    assert not sharing(net.giving("crossed")).modified
    assert [entry.where for entry in sharing.log.declined] == ["context"]


def test_a_shared_history_also_loses_its_padding(net):
    skipping = SkipTokens()
    model = skipping(ShareInputs(marked(net, USER))(net.giving("score")).model).model
    batch = candidates(net, 1, 1, 1, 2)
    assert skipping.logs[PADDING].applied
    assert rows_through(model, batch)["keys"] == batch["history_mask"][2:].sum()
    net.assert_equal_to_pytorch(model, batch)


def test_synthetic_batches_hold_runs_and_keep_their_sizes(net):
    signature, sizes = marked(net, USER), {"batch": 12, "tag_ids": 36, "items": 3}
    model = ShareInputs(signature)(net.giving("score")).model
    mixed, single = (synthetic_batch(signature, sizes, one_run=one_run) for one_run in (False, True))
    assert len(signature.conform(mixed)["tags"]) == 36
    assert 1 == rows_through(model, single)["tower"] < rows_through(model, mixed)["tower"] < 12
