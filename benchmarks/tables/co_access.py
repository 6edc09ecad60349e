"""Pages read and latency for three orders of the MovieLens history table: by id, by frequency and by co-access.

Orders are learned on earlier histories and measured on later ones. A request reads the distinct pages of its history,
but for those that an LRU page cache still holds. Page counts do not depend on the machine.
"""

from __future__ import annotations

import argparse
import runpy
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.harness import THREADS, print_table, race
from tensorsmith.artifact.table_file import rows_in_page
from tensorsmith.dialect import DOMAIN, OPSET, VERSION, embedding_bag
from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.dialect.table_layout import Layout, layout_of
from tensorsmith.graph.builder import Builder
from tensorsmith.passes.place_tables import Ask, place_tables
from tensorsmith.passes.place_tables.counting import count_use, readers
from tensorsmith.passes.place_tables.use import Bags, Use
from tensorsmith.passes.quantize_tables import QuantizeTables, TablePlan
from tensorsmith.progress import ignore
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.signature import Array
from tensorsmith.targets import BUILDERS

RECIPE = Path(__file__).parents[2] / "recipes" / "ranker"
FORMATS: tuple[TableFormat, ...] = ("fp32", "int4")
CACHES = {"none": 0, "an eighth": 1 / 8, "a quarter": 1 / 4, "half": 1 / 2}
ORDERS = ("id", "frequency", "co-access")
BATCH = 256


def history_table(rows: int, width: int, format: TableFormat) -> ir.Model:
    """The ranker's bag, whose last row is padding. No figure depends on the weights."""
    ids = ir.val("history", ir.DataType.INT64, ["batch", "items"])
    build = Builder(ir.Graph([ids], [], nodes=[], opset_imports={"": OPSET, DOMAIN: VERSION}, name="history"))
    table = build.weight(
        "films", ir.Tensor(np.random.default_rng(0).standard_normal((rows, width), np.float32))
    )
    lookup = embedding_bag.Lookup("history", table, ids, width, pooling="mean", padding=rows - 1)
    build.graph.outputs.extend(embedding_bag.write(build, [lookup]))
    return QuantizeTables(TablePlan(format, {}))(ir.Model(build.graph, ir_version=11)).model


def ordered(model: ir.Model, earlier: Array) -> dict[str, ir.Model]:
    """The same pass makes all three, knowing nothing, the counts, and the bags too."""
    use = count_use(model, [{"history": earlier}])["history"]
    known: list[dict[str, Use]] = [{}, {"history": replace(use, bags=Bags())}, {"history": use}]
    models = {name: model.clone() for name in ORDERS}
    for each, uses in zip(models.values(), known, strict=True):
        place_tables([[each]], Ask(use=uses))
    return models


def in_hindsight(model: ir.Model, later: Array) -> ir.Model:
    """Ordered by the very histories that are then read, which no real log can match."""
    place_tables([[own := model.clone()]], Ask(use=count_use(model, [{"history": later}])))
    return own


def pages_read(model: ir.Model, histories: Array, cache_share: float) -> float:
    """For each history, on average. The cache starts empty, and holds that share of the table's pages."""
    ((lookup,),) = readers(model.graph).values()
    order = (layout_of(lookup.table) or Layout(np.empty(0, np.int64))).order
    positions = np.argsort(np.concatenate([order, np.setdiff1d(np.arange(lookup.rows), order)]))
    pages = positions // rows_in_page(lookup.format, lookup.dim)
    room, reads = round(cache_share * (pages.max() + 1)), 0
    cache: OrderedDict[int, None] = OrderedDict()
    for history in np.where(histories == lookup.padding, -1, pages[histories]).tolist():
        for page in dict.fromkeys(page for page in history if page >= 0):
            reads += page not in cache
            cache[page] = cache.pop(page, None)
        while len(cache) > room:
            cache.popitem(last=False)
    return reads / len(histories)


def page_rows(models: dict[str, ir.Model], later: Array) -> Iterator[list[str]]:
    """Real requests come in bursts from one user. Shuffled ones stand for many users at once."""
    for arrival, histories in (
        ("as logged", later),
        ("shuffled", np.random.default_rng(0).permutation(later)),
    ):
        for cache, share in CACHES.items():
            if share or arrival == "as logged":
                by_id, by_heat, paged, best = (pages_read(each, histories, share) for each in models.values())
                figures = (by_id, by_heat, paged, paged / by_id, paged / by_heat, best / by_id)
                yield [arrival if share else "any", cache, *(f"{each:.3g}" for each in figures)]


def latencies(models: dict[str, ir.Model], later: Array, rounds: int) -> dict[str, float]:
    chosen = np.resize(np.random.default_rng(0).permutation(len(later)), (400, BATCH))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runs = {}
        for name, model in models.items():
            record = BUILDERS["cpu"](model, Path(folder, name), ignore)
            runs[name] = stack.enter_context(closing(CpuExecutor(Path(folder), record, THREADS))).run
        return race(runs, [{"history": later[rows]} for rows in chosen], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="of timing; 0 counts pages only")
    rounds = parser.parse_args().rounds
    sys.path.insert(0, str(RECIPE))
    recipe = runpy.run_path(str(RECIPE / "train.py"))
    columns, held_out = recipe["load_ratings"]()
    histories, table = columns["history"], recipe["Ranker"]().history
    # The ratings are sorted by time.
    splits = {"all ratings": np.arange(len(histories)) >= 0.8 * len(histories), "each user": held_out}

    pages, times = [], []
    for format in FORMATS:
        plain = history_table(table.num_embeddings, table.embedding_dim, format)
        for split, is_later in splits.items():
            models, later = ordered(plain, histories[~is_later]), histories[is_later]
            counted = page_rows(models | {"hindsight": in_hindsight(plain, later)}, later)
            pages += [[format, split, *row] for row in counted]
            if rounds and split == "all ratings":
                taken = latencies({"not placed": plain} | models, later, rounds)
                change = f"{taken['co-access'] / taken['id'] - 1:+.1%}"
                times.append([format, *(f"{each * 1000:.1f} µs" for each in taken.values()), change])
    orders = [f"By {name}" for name in ORDERS]
    print("Pages read for each later history\n")
    shares = ["Of id's", "Of frequency's", "In hindsight, of id's"]
    print_table(["Rows", "Last fifth of", "Arrival", "Page cache", *orders, *shares], pages)
    if times:
        print(f"\nA batch of {BATCH} histories, all rows in memory\n")
        print_table(["Rows", "Not placed", *orders, "Against id order"], times)


if __name__ == "__main__":
    main()
