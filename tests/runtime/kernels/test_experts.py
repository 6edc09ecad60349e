"""The native Experts equals NumPy and its standard definition, token by token."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.graphs import run_standard
from tests.mixtures import GATINGS, KINDS, Mixture
from tests.runtime.kernels.native import open_native


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scaled", [False, True])
def test_every_format_from_no_tokens_to_several_tiles_an_expert(kind, scaled):
    mixture = Mixture(kind, scaled=scaled)
    run = open_native(mixture.model, threads=2)
    for tokens, k in [(0, 2), (3, 0), (1, 1), (1, 4), (19, 2), (150, 3)]:
        mixture.check(run, mixture.feeds(tokens, k))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("activation", GATINGS)
@pytest.mark.parametrize("kinds", [(KINDS[0], KINDS[5]), (KINDS[4], KINDS[1])])
def test_every_gating_with_stacks_that_differ(activation, kinds):
    mixture = Mixture(*kinds, activation=activation, scaled=True)
    run, feeds = open_native(mixture.model), mixture.feeds(9)
    mixture.check(run, feeds)
    np.testing.assert_allclose(run(feeds)["y"], run_standard(mixture.model, feeds)["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("kind", [KINDS[0], KINDS[5]])
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads(kind):
    mixture = Mixture(kind, features=301, hidden=139, block=32, scaled=True)
    feeds, alone = mixture.feeds(140, 3), open_native(mixture.model)
    together = open_native(mixture.model, threads=3)(feeds)["y"]
    np.testing.assert_allclose(together, mixture.expected(feeds), atol=1e-4 if kind == KINDS[0] else 0.05)
    for token in (0, 71, 139):
        row = {name: array[token : token + 1] for name, array in feeds.items()}
        np.testing.assert_array_equal(alone(row)["y"][0], together[token])


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[5]])
def test_nan_stays_in_its_token(kind):
    mixture = Mixture(kind)
    feeds = mixture.feeds(8)
    feeds["x"][5, 42] = np.nan
    assert np.isnan(open_native(mixture.model)(feeds)["y"]).any(axis=1).nonzero()[0].tolist() == [5]


@pytest.mark.parametrize("expert", [-1, 5, 2**40])
def test_an_expert_that_does_not_exist_is_named(expert):
    mixture = Mixture()
    run, feeds = open_native(mixture.model), mixture.feeds(4)
    feeds["chosen"][2, 1] = expert
    message = rf"tensorsmith input: experts 'moe' .* \[2, 1\] is {expert}. Valid experts are 0 to 4"
    with pytest.raises(Exception, match=message):
        run(feeds)
    mixture.check(run, mixture.feeds(4))


@pytest.mark.parametrize(("name", "shape"), [("x", (4, 42)), ("x", (3, 43)), ("shares", (4, 1))])
def test_operands_that_do_not_agree_are_refused(name, shape):
    mixture = Mixture()
    with pytest.raises(Exception, match=r"tensorsmith input: .* must be \[tokens, 43\]"):
        open_native(mixture.model)(mixture.feeds(4) | {name: np.zeros(shape, np.float32)})


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("experts", 0), ("experts", 6), ("hidden", 22), ("down_format", "fp32"), ("gate_up_block_size", 32)],
)
def test_attributes_that_belie_the_weights_are_refused_at_load(attribute, value):
    model = Mixture(KINDS[5]).model
    model.graph.node(0).attributes.add(ir.convenience.convert_attribute(attribute, value))
    with pytest.raises(Exception, match=r"tensorsmith kernel: .* need"):
        open_native(model)
