import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler.report.charts.frame import MOST_TICKS, fitting_scale
from tensorsmith.compiler.report.charts.latency import latency_plot
from tensorsmith.compiler.report.charts.plans import plan_plots
from tensorsmith.compiler.report.charts.ranks import rank_map
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.report.weights import Weight, summarise, weights_of
from tensorsmith.split import Leg, RankRecord, SplitRecord
from tests.towers import read_json, tower_weights

ODD = '<script>"x" & y'


def plan(error, latency, **flags):
    return {
        "label": ODD,
        "bytes": 5000,
        "latency_ms": latency,
        "error": error,
        "measured": True,
        "meets": False,
        "chosen": False,
    } | flags


SEARCH = {
    "name": "auto",
    "applied": {},
    "declined": [],
    "notes": [],
    "stored": [],
    "measure": ODD,
    "limit": 0.02,
    "plans": [
        plan(0.0, 9.0, meets=True),
        plan(0.01, 4.0, meets=True, chosen=True),
        plan(0.3, 2.0),
        plan(None, None),
    ],
    "sensitivity": [
        {"name": ODD, "kind": "layer", "chosen": "int8", "errors": {"int8": 0.001, "int4": None}}
    ],
}


@given(st.lists(st.floats(1e-9, 1e12), min_size=1, max_size=5))
def test_a_scale_holds_its_values_in_few_ticks(values):
    ticks = fitting_scale(values).ticks
    assert 2 <= len(ticks) <= MOST_TICKS + 1
    assert ticks[0] <= min(values) * (1 + 1e-6) and max(values) <= ticks[-1] * (1 + 1e-6)


def test_a_lossless_model_has_every_layer_and_table(compiled_tower):
    sizes = {each.name: each.bytes_after for each in weights_of(read_manifest(compiled_tower / "artifact"))}
    assert sizes == {name: array.nbytes for name, array in tower_weights().items() if name != "bias"}


def test_repeated_layers_are_one_entry_with_their_worst_error():
    weights = [Weight(f"h.{n}.fc1", "int4" if n else "int8", 80, 10, n / 100) for n in range(20)]
    assert summarise([Weight("head", "fp32", 7, 7), *weights]) == [
        Weight("h.*.fc1", "19 in int4, 1 in int8", 1600, 200, 0.19),
        Weight("head", "fp32", 7, 7),
    ]


def test_plans_lie_in_the_order_of_their_figures():
    figure = ElementTree.fromstring(plan_plots(SEARCH)[0])
    dots = {dot.get("class"): (float(dot.get("cx")), float(dot.get("cy"))) for dot in figure.iter("circle")}
    limit = float(figure.find(".//line[@class='budget']").get("y1"))
    assert dots["misses"][0] < dots["chosen"][0] < dots["meets"][0]
    assert dots["misses"][1] < limit < dots["chosen"][1] <= dots["meets"][1]


@pytest.mark.parametrize(
    ("more", "points"), [({}, 3), ({"percentiles_ms": {"0": 1, "50": 2, "99": 4, "100": 90}}, 4)]
)
def test_latency_is_drawn_from_what_was_recorded(more, points):
    figure = latency_plot("t", {"cpu": {"p50_ms": 2, "p95_ms": 3, "p99_ms": 4} | more}, has_source=False)
    assert len(ElementTree.fromstring(figure).find(".//polyline").get("points").split()) == points


def test_a_split_shows_where_each_rank_ran():
    split = SplitRecord(1, [], [Leg(0, [], []), Leg(1, [], [])], [RankRecord(300), RankRecord(100)])
    seats = [{"host": n, "nodes": [n], "cpus": "4-7"} for n in range(2)]
    assert "Rank 1</b><br>100 B<br>host 1, node 1, CPUs 4-7" in rank_map("cpu", split, seats)
    assert "host" not in rank_map("cuda", split, ())


def test_the_page_keeps_text_as_text_and_needs_no_other_file(compiled_tower):
    folder = compiled_tower / "artifact"
    manifest = read_manifest(folder)
    manifest = replace(manifest, name=ODD, passes=[SEARCH], source=manifest.source | {"weights": {ODD: 4}})
    page = render_report(manifest, read_json(folder / "validation.json")).decode()
    assert "Error against latency" in page and "cpu: passed" in page
    assert not re.search(r"<script|<link|src=|url\(|@import|http", page)
