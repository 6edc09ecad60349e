"""The standard definition of Route, against PyTorch."""

import numpy as np
import pytest

from tensorsmith.adapters import BASE, ROUTED
from tensorsmith.dialect.route import Policy
from tests.graphs import run_standard
from tests.routing import POLICIES, hard_feeds, head_shares, route_graph


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("rows", [0, 1, 211])
def test_each_slot_gets_its_share(policy, rows):
    feeds = hard_feeds(policy, rows)
    found = run_standard(route_graph(policy), feeds)
    assert found["slots"].shape == found["shares"].shape == (rows, policy.top_k)
    heads = feeds["heads"].tolist()
    shares, best = head_shares(feeds["logits"], policy)
    for row, asked in enumerate(feeds["asked"]):
        # The last column is the base's.
        given, expected = np.zeros((2, policy.heads + 4))
        np.add.at(given, found["slots"][row], found["shares"][row])
        if asked == ROUTED:
            expected[heads], expected[BASE], chosen = shares[row], best[row] == BASE, best[row]
        else:
            expected[asked], chosen = 1, heads.index(asked) if asked in heads else BASE
        np.testing.assert_allclose(given, expected, atol=1e-6)
        assert found["chosen"][row] == chosen
    if policy.top_k == 1:
        assert (found["shares"] == 1).all()


def test_ties_go_to_the_lower_index_and_the_base_is_no_head():
    feeds = {
        "logits": np.array([[1, 2, 2, 2], [-0.0, 0, -1, 0], [0, 0, 0, 9]], np.float32),
        "asked": np.array([ROUTED, ROUTED, BASE]),
        "heads": np.array([7, 5, 3, BASE]),
    }
    found = run_standard(route_graph(Policy(4, top_k=2)), feeds)
    assert found["slots"].tolist() == [[5, 3], [7, 5], [BASE, BASE]]
    assert found["shares"].tolist() == [[0.5, 0.5], [0.5, 0.5], [1, 0]]
    assert found["chosen"].tolist() == [1, 0, BASE]
