"""Each estimate against a simulation of what it estimates."""

import numpy as np
import pytest

from tensorsmith.compiler.auto.gauges import margins
from tensorsmith.compiler.calibration.holding import hold_out
from tensorsmith.compiler.validation.measures import OutputPair


def logs(scores):
    return -np.logaddexp(0, np.stack([scores, -scores], 1))


@pytest.mark.parametrize("spread", [0.01, 5])
def test_flips_too_rare_to_count_are_estimated_at_any_scale(spread):
    random = np.random.default_rng(0)
    scores = spread * random.standard_normal(400_000)
    moved = scores + 0.003 * spread * random.standard_normal(len(scores))
    truth = np.mean(np.sign(scores) != np.sign(moved))
    assert truth * 400 < 1
    assert margins.flip_rate(logs(scores[:400]), logs(moved[:400])) == pytest.approx(truth, rel=0.4)


@pytest.mark.parametrize(("limit", "judged"), [(0.005, 872), (0, 50), (0.02, 500)])
def test_a_rate_at_its_margin_passes_nine_times_in_ten(limit, judged):
    rate = 1e-3 / np.sqrt(margins.of_rate(1e-3, limit, judged))
    counts = np.random.default_rng(0).binomial(judged, rate, 20_000)
    assert np.mean(counts / judged <= limit) == pytest.approx(0.9, abs=0.02)


def test_little_data_asks_for_no_less_than_half_the_limit():
    assert margins.of_rate(0.0025, 0.005, 110) == pytest.approx(1)


def test_the_drop_in_auc_is_estimated_without_labels():
    random, drops = np.random.default_rng(0), []
    for _ in range(40):
        scores = 1.5 * random.standard_normal(4000)
        moved = scores + 0.15 * random.standard_normal(4000)
        labels = random.random(4000) < 1 / (1 + np.exp(-scores))
        source, engine = OutputPair([scores], [moved], 0).auc([labels])
        drops.append(source.value - engine.value)
    mean, deviation = margins.auc_drop(logs(scores[:500]), logs(moved[:500]), 4000)
    assert mean == pytest.approx(np.mean(drops), rel=0.35)
    assert deviation == pytest.approx(np.std(drops), rel=0.35)


@pytest.mark.parametrize(
    ("count", "share", "held"), [(8, 0.25, 2), (7, 0.5, 4), (2, 0.9, 1), (3, 0.01, 1), (1, 0.5, 0)]
)
def test_what_is_held_out_is_not_learnt_from(count, share, held):
    learnt, aside = hold_out(list(range(count)), share, None)
    assert len(aside) == held
    assert sorted(learnt + aside) == list(range(count))
