import math

import numpy as np
import pytest
import torch

from tensorsmith.compiler.validation.measures import OutputPair
from tensorsmith.errors import DataError
from tests.onnx_files import normal


def pair(expected, actual):
    """In two batches of different sizes."""
    expected, actual = (np.asarray(each, np.float32) for each in (expected, actual))
    return OutputPair([expected[:1], expected[1:]], [actual[:1], actual[1:]], 0)


def test_measures_equal_pytorchs():
    a = normal(40, 3, 6)
    b = a + 0.5 * normal(40, 3, 6, 1)[..., 0]
    x, y = torch.from_numpy(a).double(), torch.from_numpy(b).double()
    kl = (
        torch.nn.functional.kl_div(y.log_softmax(-1), x.log_softmax(-1), reduction="sum", log_target=True)
        / 120
    )
    both = pair(a, b)
    for measure, expected in (
        (both.max_abs_error(), (x - y).abs().max()),
        (both.cosine(), torch.cosine_similarity(x.flatten(), y.flatten(), 0)),
        (both.relative_error(), ((x - y).square().mean() / x.var(correction=0)).sqrt()),
        (both.kl(), kl),
        (both.top1_agreement(), (x.argmax(-1) == y.argmax(-1)).double().mean()),
    ):
        assert measure.value == pytest.approx(float(expected))
        assert measure.interval[0] < measure.value <= measure.interval[1]


def test_one_score_is_a_yes_or_no_as_a_logit_or_as_a_probability():
    logits, others = np.array([2.0, -1.0, 0.1]), np.array([1.0, -1.5, -0.1])
    p, q = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(-others))
    kl = np.mean(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q)))
    for both in (pair(logits, others), pair(p[:, None], q[:, None]), pair(np.c_[1 - p, p], np.c_[1 - q, q])):
        assert both.kl().value == pytest.approx(kl, rel=1e-5)
        assert both.top1_agreement().value == pytest.approx(2 / 3)


def test_auc_counts_pairs_and_halves_ties():
    scores, labels = np.round(normal(60), 1), np.arange(60) % 3 == 0
    gaps = scores[labels][:, None] - scores[~labels]
    source, engine = pair(scores, -scores).auc([labels[:1], labels[1:]])
    assert source.value == pytest.approx((gaps > 0).mean() + (gaps == 0).mean() / 2)
    assert engine.value == pytest.approx(1 - source.value)


def test_full_agreement_on_few_rows_is_not_called_certain():
    assert pair(normal(10, 3), normal(10, 3)).top1_agreement().interval == pytest.approx(
        (0.7225, 1), abs=1e-3
    )


def test_one_nan_makes_every_measure_nan():
    b = normal(8, 2)
    b[5, 1] = np.nan
    both, labels = pair(normal(8, 2), b), [np.ones(1), np.zeros(7)]
    measures = [both.max_abs_error(), both.cosine(), both.relative_error(), both.kl(), both.top1_agreement()]
    assert all(math.isnan(each.value) for each in (*measures, both.auc(labels)[1], both.accuracy(labels)[1]))


def test_the_same_infinity_is_agreement():
    both = pair([[1, -np.inf], [2, 0]], [[1, -np.inf], [2, 0]])
    assert (both.max_abs_error().value, both.kl().value, both.cosine().value) == (0, 0, pytest.approx(1))


@pytest.mark.parametrize(("labels", "message"), [([1, 1, 1], "both 0 and 1"), ([0, 4.5, 1], "holds 4.5")])
def test_labels_that_the_metric_cannot_use_are_refused(labels, message):
    with pytest.raises(DataError, match=message):
        pair([1, 2, 3], [1, 2, 3]).auc([np.array(labels[:1]), np.array(labels[1:])])
