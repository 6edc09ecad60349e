import itertools

import numpy as np
import pytest

from tensorsmith.compiler.auto.solver import Problem, knapsack, least, total


def columns(seed, units=5):
    """Bytes, time and error, for options from the widest. A narrower option is not always a faster one."""
    random = np.random.default_rng(seed)
    sizes = [random.integers(100, 900) * np.array([4, 2, 1.03, 0.56]) for _ in range(units)]
    times = [each * random.uniform(0.5, 1.5, 4) for each in sizes]
    errors = [random.lognormal() * np.array([0, 1e-4, 0.01, 1]) for _ in range(units)]
    return sizes, times, errors


def every_plan(column):
    return itertools.product(*(range(len(each)) for each in column))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [1e-3, 0.04, 1.5])
def test_the_knapsack_finds_what_trying_every_plan_does(seed, budget):
    _, times, errors = columns(seed)
    plan = knapsack(times, errors, budget)
    assert total(errors, plan) <= budget
    best = min(total(times, each) for each in every_plan(times) if total(errors, each) <= 0.999 * budget)
    assert total(times, plan) <= best


def test_a_limit_below_the_least_need_has_no_plan():
    sizes, _, errors = columns(0)
    smallest = total(sizes, least(sizes))
    assert knapsack(errors, sizes, smallest) == least(sizes)
    assert knapsack(errors, sizes, smallest - 1) is None


def test_each_goal_prefers_its_own_quantity():
    sizes, errors = [np.array([400, 100, 60.0])], [np.array([0, 0.01, 1])]
    times = [np.array([5, 1, 2.0])]
    assert Problem("fastest", sizes, times, errors, True).solve(2) == (1,)
    assert Problem("smallest", sizes, times, errors, True).solve(2) == (2,)
    assert Problem("smallest", sizes, times, errors, True).solve(0.5) == (1,)
    assert Problem("truest", sizes, times, errors, True, most_bytes=99).solve(0) == (2,)


def test_a_table_is_kept_small_unless_a_larger_one_is_much_faster():
    sizes, errors = [np.array([400, 100, 50.0])], [np.zeros(3)]
    for slowness, plan in ((1.3, (2,)), (2, (1,))):
        assert (
            Problem("fastest", sizes, [np.array([3, 1, slowness])], errors, True, tables={0}).solve(1) == plan
        )


def test_a_second_limit_bends_the_goal():
    sizes, errors = [np.array([400, 100, 60.0])], [np.array([0, 0.01, 1])]
    times = [np.array([5, 1, 2.0])]
    assert Problem("fastest", sizes, times, errors, True, most_bytes=70).solve(2) == (2,)
    assert Problem("smallest", sizes, times, errors, True, most_time=1.5).solve(2) == (1,)


def test_the_nearest_plan_to_no_error_narrows_the_least_harmful_unit():
    sizes, times, errors = columns(1)
    plan = Problem("fastest", sizes, times, errors, must_narrow=True).solve(0)
    assert sum(plan) == 1
    assert total(errors, plan) == min(each[1] for each in errors)
    assert not any(Problem("fastest", sizes, times, errors, must_narrow=False).solve(0))
