"""Rows that are read together come to share a page, and noise does not undo the order of frequency."""

import numpy as np
import pytest

from tensorsmith.passes.place_tables import order
from tensorsmith.passes.place_tables.order import in_pages
from tensorsmith.passes.place_tables.use import Bags, Use

SIZE = 13


def use_of(bags):
    rows, counts = np.unique(bags, return_counts=True)
    return Use(rows, counts, Bags.of(bags.ravel(), np.arange(bags.size) // bags.shape[1]))


def pages_read(bags, rows, first=SIZE):
    stored = np.concatenate([rows, np.setdiff1d(bags, rows)])
    page_of = dict(zip(stored.tolist(), (np.arange(len(stored)) + SIZE - first) // SIZE, strict=True))
    return np.mean([len({page_of[row] for row in bag}) for bag in bags.tolist()])


def clustered(clusters, count):
    random = np.random.default_rng(0)
    members = random.choice(10**10, (clusters, SIZE), replace=False)
    return members[random.integers(0, clusters, (count, 1)), random.integers(0, SIZE, (count, 6))]


@pytest.mark.parametrize(("first", "most"), [(SIZE, 1.25), (5, 1.9)])
def test_clusters_are_found_and_hold_for_later_bags(first, most):
    bags = clustered(37, 2000)
    use = use_of(bags[:1500])
    rows = in_pages(use.hottest(), use, first, SIZE, 16)
    assert sorted(rows) == use.rows.tolist()
    assert pages_read(bags[1500:], rows, first) < most < 3 < pages_read(bags[1500:], use.hottest(), first)
    np.testing.assert_array_equal(rows, in_pages(use.hottest(), use, first, SIZE, 16))
    heat = use.counts[np.searchsorted(use.rows, rows)][first:][: 35 * SIZE].reshape(-1, SIZE).sum(1)
    assert (np.diff(heat) <= 0).all()


def test_independent_traffic_reads_no_more_than_by_frequency():
    bags = np.random.default_rng(0).zipf(1.2, (3000, 8)) * 7919 % 1009
    use = use_of(bags[:2000])
    rows = in_pages(use.hottest(), use, SIZE, SIZE, 16)
    assert pages_read(bags[2000:], rows) < 1.02 * pages_read(bags[2000:], use.hottest())


def test_rows_beyond_the_partitioned_keep_the_company_that_they_came_in(monkeypatch):
    monkeypatch.setattr(order, "MOST_ROWS", 64)
    bags = np.random.default_rng(0).permutation(SIZE * 40).reshape(40, SIZE)
    use = use_of(bags)
    rows = in_pages(use.hottest(), use, SIZE, SIZE, 16)
    assert sorted(rows) == use.rows.tolist()
    assert pages_read(bags[4:], rows) == 1


def test_nothing_is_paged_where_it_cannot_help():
    use = use_of(np.repeat(np.arange(50), 2).reshape(50, 2))
    assert in_pages(use.hottest(), use, SIZE, SIZE, 4) is None
    use = use_of(clustered(3, 50))
    assert in_pages(use.hottest(), use, 1, 1, 4) is None
    assert in_pages(use.hottest()[:SIZE], use, SIZE, SIZE, 4) is None
