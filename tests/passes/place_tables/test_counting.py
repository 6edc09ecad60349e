"""A log's counts, bags and gaps are what a plain loop finds, and its estimated hit rates what a real LRU gives."""

from collections import Counter, OrderedDict

import numpy as np
import onnx_ir as ir
import pytest

from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.place_tables import tally
from tensorsmith.passes.place_tables.counting import BatchError, UseCounter, count_use
from tensorsmith.passes.place_tables.hits import HitModel
from tensorsmith.passes.place_tables.use import NEVER, Bags
from tests.graphs import Sketch

HUGE = 5 * 10**9


def unreadable(g, rows):
    return g.weight("table", RowTensor(None, ir.DataType.FLOAT, (rows, 3)))


def listed(bags):
    return [each.tolist() for each in np.split(bags.ids, bags.bounds[1:-1])]


def tallied(ids, most_bag_ids=1 << 20):
    counter = tally.Tally(most_bag_ids)
    for number, part in enumerate(np.split(ids, 10)):
        counter.count(part, held_out=number >= 8)
        counter.collect(Bags.of(part, np.arange(len(part)) // 4))
    return counter.finish()


def test_a_shared_table_is_counted_once_by_sample_whatever_its_length():
    g = Sketch()
    table, item = unreadable(g, HUGE), g.input("item", ["batch"], np.int64)
    flat, offsets = g.input("flat", ["ids"], np.int64), g.input("offsets", ["bounds"], np.int32)
    bag = Lookup("past", table, flat, 3, pooling="mean", offsets=offsets, last_offset=True, padding=7)
    model = g.finish(y=g.Add(*embedding_bag.write(g, [Lookup("item", table, item, 3), bag])))
    last = HUGE - 1
    batch = {"item": [7, 1, last, 2], "flat": [last, 7, 4, 5, 7], "offsets": [0, 0, 3, 4, 5]}
    use = count_use(model, [{name: np.array(ids) for name, ids in batch.items()}])
    assert use["item"] is use["past"]
    assert (use["item"].rows.tolist(), use["item"].counts.tolist()) == ([1, 2, 4, 5, 7, last], [1] * 5 + [2])
    assert listed(use["item"].bags) == [[1, last, 4], [last, 5]]
    part = use["item"].within(5, HUGE - 5)
    assert (part.rows.tolist(), listed(part.bags)) == ([0, 2, last - 5], [[last - 5, 0]])


def test_samples_lie_along_the_batch_axis_and_a_bad_id_names_its_own():
    g = Sketch()
    ids = g.input("ids", ["time", "batch"], np.int64)
    model = g.finish(y=embedding_bag.write(g, [Lookup("words", unreadable(g, 900), ids, 3)])[0])
    counter = UseCounter(model, "batch")
    counter.add({"ids": np.arange(6).reshape(2, 3)})
    assert listed(counter.finish()["words"].bags) == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(BatchError, match=r"'words'.* from ids: 900\. Valid ids are 0 to 899") as raised:
        counter.add({"ids": np.array([[0, 0, 900], [0, 0, 0]])})
    assert raised.value.row == 2


def test_merges_lose_nothing_and_only_bags_are_sampled(monkeypatch):
    monkeypatch.setattr(tally, "LEAST_WAITING", 300)
    ids = np.random.default_rng(0).zipf(1.3, 4000) % 997
    use = tallied(ids, most_bag_ids=1000)
    assert dict(zip(use.rows.tolist(), use.counts.tolist(), strict=True)) == Counter(ids.tolist())
    assert use.held_out.earlier.tolist() == np.bincount(ids[:3200], minlength=997)[use.rows].tolist()
    last, gaps = {}, []
    for time, row in enumerate(ids.tolist()):
        gaps.append((row, time - last[row] if row in last else NEVER))
        last[row] = time
    assert sorted(zip(use.held_out.ids.tolist(), use.held_out.gaps.tolist(), strict=True)) == sorted(
        gaps[3200:]
    )
    assert 600 < len(use.bags.ids) <= 1000
    assert len(use.bags.ids) == pytest.approx(4000 * use.bag_share, rel=0.2)
    assert set(map(tuple, listed(use.bags))) <= set(map(tuple, ids.reshape(-1, 4).tolist()))


@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize(("pinned", "cached"), [(0, 50), (100, 7), (300, 300), (50, 3000)])
def test_the_estimate_is_what_an_lru_cache_gets_on_the_later_part(monkeypatch, drifts, pinned, cached):
    monkeypatch.setattr(tally, "MOST_GAPS", 6000)
    ids = np.random.default_rng(1).zipf(1.2, 40_000) % 20_011
    ids[32_000:] += 5000 * drifts
    held = {row for row, _ in Counter(ids[:32_000].tolist()).most_common(pinned)}
    cache, hits = OrderedDict(), []
    for row in ids.tolist():
        hits.append(row in held or row in cache)
        if row not in held:
            cache[row] = cache.pop(row, None)
            if len(cache) > cached:
                cache.popitem(last=False)
    assert sum(HitModel(tallied(ids)).hits(pinned, cached)) == pytest.approx(
        np.mean(hits[32_000:]), abs=0.025
    )
