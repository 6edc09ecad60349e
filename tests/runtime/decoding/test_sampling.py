import numpy as np
import pytest
import torch
import transformers

from tensorsmith.runtime.decoding.sampling import Sampling, candidates, log_probabilities, sample

LOGITS = (2 * np.random.default_rng(0).normal(size=701)).astype(np.float32)


def chances(logits, sampling):
    ids, weights = candidates(logits, float(logits.max()), sampling)
    spread = np.zeros(len(logits))
    spread[slice(None) if ids is None else ids] = weights / weights.sum()
    return spread


def source_chances(logits, sampling):
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(None, torch.tensor(logits[None]))
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize("temperature", [0.3, 1.7])
@pytest.mark.parametrize("top_k", [0, 1, 40, 5000])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.93, 1.0])
def test_the_distribution_is_transformers(temperature, top_k, top_p):
    sampling = Sampling(temperature, top_k, top_p)
    np.testing.assert_allclose(
        chances(LOGITS, sampling), source_chances(LOGITS, sampling), rtol=1e-4, atol=1e-30
    )


@pytest.mark.parametrize("sampling", [Sampling(1.0, 3), Sampling(1.0, 0, 0.41), Sampling(1.0, 0, 1e-30)])
@pytest.mark.parametrize("logits", [np.round(LOGITS / 3), np.zeros(701, np.float32)])
def test_ties_are_cut_as_transformers_cuts_them(sampling, logits):
    ours, theirs = chances(logits, sampling), source_chances(logits, sampling)
    np.testing.assert_allclose(np.sort(ours), np.sort(theirs), rtol=1e-4)


@pytest.mark.parametrize("sampling", [Sampling(0.8), Sampling(1.3, 300, 0.8)])
def test_draws_follow_the_distribution_over_seeds_and_places(sampling):
    draws = [
        sample(LOGITS, float(LOGITS.max()), sampling, seed, place)
        for seed in range(-30, 30)
        for place in range(80)
    ]
    counts, expected = np.bincount(draws, minlength=701), source_chances(LOGITS, sampling) * len(draws)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


@pytest.mark.filterwarnings("error")
def test_extreme_temperatures_and_masked_tokens():
    logits = np.array([-np.inf, 1, 3, -3e38, -np.inf], np.float32)
    assert {sample(logits, 3.0, Sampling(5e-324), seed, 0) for seed in range(50)} == {2}
    assert {sample(logits[:3], 3.0, Sampling(1e300), seed, 0) for seed in range(50)} == {1, 2}


def test_log_probabilities():
    expected = torch.tensor(LOGITS + 500).log_softmax(0)
    own, top = log_probabilities(LOGITS + 500, float((LOGITS + 500).max()), 17, 3)
    assert list(top) == expected.topk(3).indices.tolist()
    np.testing.assert_allclose([own, *top.values()], expected[[17, *top]], atol=1e-5)
