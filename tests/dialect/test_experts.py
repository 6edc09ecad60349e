"""The standard definition of Experts equals NumPy, and computes only the chosen experts."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tensorsmith.dialect.standard import lower
from tests.graphs import run_standard
from tests.mixtures import GATINGS, KINDS, Mixture


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scaled", [False, True])
def test_every_format_at_any_number_of_tokens(kind, scaled):
    mixture = Mixture(kind, scaled=scaled)
    for tokens, k in [(0, 2), (1, 1), (19, 3)]:
        mixture.check(partial(run_standard, mixture.model), mixture.feeds(tokens, k))


@pytest.mark.parametrize("activation", GATINGS)
def test_every_gating_with_stacks_that_differ(activation):
    mixture = Mixture(("int4", "float"), ("fp16", "float"), activation=activation)
    mixture.check(partial(run_standard, mixture.model), mixture.feeds(7))


def test_an_expert_touches_only_the_tokens_that_chose_it():
    mixture = Mixture()
    mixture.down.stack.weight.const_value.numpy()[: mixture.features] = np.nan
    feeds = mixture.feeds(3) | {"chosen": np.array([[2, 3], [4, 0], [4, 4]])}
    y = run_standard(mixture.model, feeds)["y"]
    assert np.isnan(y).any(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("expert", [-1, 5])
def test_an_expert_that_does_not_exist_is_an_error(expert):
    mixture = Mixture()
    with pytest.raises((Fail, InvalidArgument), match="out of"):
        run_standard(mixture.model, mixture.feeds(1) | {"chosen": np.array([[0, expert]])})


def test_layers_make_a_valid_graph_whose_size_does_not_grow_with_the_experts():
    few, many = (lower(Mixture(KINDS[-1], count=count, layers=3).model) for count in (3, 32))
    onnx.checker.check_model(ir.to_proto(many), full_check=True)
    assert len(list(few.graph.all_nodes())) == len(list(many.graph.all_nodes()))
