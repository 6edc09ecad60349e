import random
from collections import Counter

import pytest

from tensorsmith.serving.traffic import bandit
from tensorsmith.serving.traffic.bandit import Segment

FLOOR = 0.02


def simulate(segment, rates, count, rng):
    served = []
    for _ in range(count):
        served.append(head := segment.choose(list(rates), "a", FLOOR, rng))
        segment.served(head)
        if rng.random() < rates[head]:
            segment.rewarded(head, 1)
    return served


@pytest.mark.parametrize("seed", range(3))
def test_a_new_and_better_head_takes_over_and_none_falls_below_its_floor(seed):
    segment, rng, rates = Segment(), random.Random(seed), {"a": 0.10, "b": 0.06, "c": 0.02}
    assert Counter(simulate(segment, rates, 3000, rng))["a"] > 2400
    served = simulate(segment, rates | {"new": 0.18}, 9000, rng)
    assert Counter(served[-3000:])["new"] > 0.8 * 3000
    for start in range(0, 9000, 1000):
        counts = Counter(served[start : start + 1000])
        assert all(counts[head] >= FLOOR * 1000 - 2 for head in (*rates, "new"))
    assert min(Counter(served).values()) >= FLOOR * 9000 - 1


def test_without_feedback_the_incumbent_keeps_all_but_the_floors():
    served = Counter(simulate(Segment(), dict.fromkeys("abc", 0), 1000, random.Random(0)))
    assert served["a"] >= 958 and min(served.values()) >= 20


def test_it_follows_a_change_of_taste(monkeypatch):
    monkeypatch.setattr(bandit, "MEMORY", 1000)
    segment, rng = Segment(), random.Random(0)
    assert Counter(simulate(segment, {"a": 0.1, "b": 0.5}, 4000, rng)[-500:])["b"] > 400
    assert Counter(simulate(segment, {"a": 0.5, "b": 0.1}, 4000, rng)[-500:])["a"] > 400
