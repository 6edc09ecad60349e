"""The Route kernel, against the operator's standard definition."""

import numpy as np
import pytest

from tensorsmith.adapters import BASE
from tensorsmith.dialect.route import Policy
from tensorsmith.runtime.kernels import INPUT_ERROR_PREFIX
from tests.graphs import run_standard
from tests.routing import POLICIES, hard_feeds, route_graph
from tests.runtime.kernels.native import open_native


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_equals_the_definition(policy):
    model = route_graph(policy)
    run = open_native(model)
    for rows in (0, 1, 210, 211):
        feeds = hard_feeds(policy, rows)
        if rows == 210:
            feeds["heads"][[0, -1]] = BASE if policy.heads < 10 else 2
        found, expected = run(feeds), run_standard(model, feeds)
        np.testing.assert_array_equal(found["slots"], expected["slots"], strict=True)
        np.testing.assert_array_equal(found["chosen"], expected["chosen"], strict=True)
        np.testing.assert_allclose(found["shares"], expected["shares"], atol=2e-7 * (policy.top_k > 1))


def test_refuses_slots_for_other_rows():
    feeds = hard_feeds(Policy(5), 6)
    with pytest.raises(Exception, match=rf"{INPUT_ERROR_PREFIX}.*\[6, 5\], \[4\] and \[5\]"):
        open_native(route_graph(Policy(5)))(feeds | {"asked": feeds["asked"][:4]})


@pytest.mark.parametrize("policy", [Policy(3, top_k=4), Policy(3, top_k=0), Policy(3, fallback=3)], ids=str)
def test_refuses_a_policy_beyond_its_heads(policy):
    with pytest.raises(Exception, match="within its heads"):
        open_native(route_graph(policy))
