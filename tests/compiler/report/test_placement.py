import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx_ir as ir
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler.report.charts.frame import BOTTOM, LEFT, RIGHT, TOP
from tensorsmith.compiler.report.charts.hit_rates import hit_rate_plot
from tensorsmith.compiler.report.page import render_report
from tensorsmith.compiler.report.placement import percent, table_storage
from tensorsmith.dialect import DOMAIN
from tensorsmith.errors import GateError, RecipeError
from tests.graphs import Sketch
from tests.onnx_files import normal
from tests.towers import read_json

CURVE = [
    {"memory": 1 << 20, "hit_rate": 0.0},
    {"memory": 1 << 22, "hit_rate": 0.5},
    {"memory": 1 << 24, "hit_rate": 1.0},
]
NAME = "<i>films & co"


def recipe_in(folder, tables, rest=""):
    g = Sketch()
    rows = g.Gather(g.named(NAME, normal(20_000, 37)), g.input("ids", ["batch", 5], np.int64))
    model = g.finish(y=g.ReduceSum(rows, g.ints(1), keepdims=0))
    del model.opset_imports[DOMAIN]
    ir.save(model, folder / "model.onnx")
    rng = np.random.default_rng(0)
    for name, count in (("log", 2000), ("later", 300)):
        np.savez(folder / f"{name}.npz", ids=rng.zipf(1.3, (count, 5)) * 7 % 20_000)
    (folder / "recipe.yaml").write_text(
        "model: {onnx: model.onnx}\ndata: {validation: later.npz}\n"
        f"passes:\n  quantize_tables: {tables}\n  place_tables: {{access_log: log.npz, memory: 128KiB}}\n{rest}"
    )
    return folder / "recipe.yaml"


def test_the_report_shows_the_placement_the_formats_and_the_budget(tmp_path):
    out = tensorsmith.compile(recipe_in(tmp_path, "{default: by_use}"), tmp_path / "out")
    page, manifest = (out / "report.html").read_text(), read_manifest(out)
    assert "<i>" not in page
    assert "&lt;i&gt;films &amp; co" in page
    _, plot = re.findall("<svg.*?</svg>", page)
    assert "Budget: 128" in ElementTree.fromstring(plot).get("aria-label")

    placed, formats = table_storage(manifest)
    assert placed.rows[0][:3] == [NAME, "20,000", "by_use"]
    assert (formats.rows[0][1], formats.rows[-1][1]) == ("fp16", "int2")
    assert "never seen" in formats.rows[-1][2]
    assert float(formats.rows[0][4][:-1]) > 10 * float(formats.rows[0][3][:-1])

    unlogged = [log | {"curve": []} for log in manifest.passes]
    assert b"Hit rate against" not in render_report(
        replace(manifest, passes=unlogged), read_json(out / "validation.json")
    )


def test_a_failed_gate_names_the_table_and_a_ratio_that_helps(tmp_path):
    gate = "validate: {min_cosine: 0.999}\n"
    with pytest.raises(GateError, match=r"table '<i>films & co' \(by_use\).*\{ratio: 4\}"):
        tensorsmith.compile(recipe_in(tmp_path, "{default: by_use}", gate), tmp_path / "out")
    tensorsmith.compile(recipe_in(tmp_path, "{default: by_use, ratio: 4}", gate), tmp_path / "out")


def test_a_ratio_without_by_use_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="ratio sets the size of by_use tables"):
        tensorsmith.compile(recipe_in(tmp_path, "{default: int4, ratio: 4}"), tmp_path / "out")


def test_the_budget_is_marked_on_the_curve():
    figure = ElementTree.fromstring(hit_rate_plot(NAME, CURVE, 1 << 22, 0.5))
    points = [tuple(map(float, each.split(","))) for each in figure.find(".//polyline").get("points").split()]
    middle = (LEFT + RIGHT) / 2, (TOP + BOTTOM) / 2
    assert points == [(LEFT, BOTTOM), middle, (RIGHT, TOP)]
    assert tuple(float(figure.find(".//circle").get(key)) for key in ("cx", "cy")) == middle
    assert figure.find("figcaption").text == NAME


@pytest.mark.parametrize(("curve", "budget"), [(CURVE, None), (CURVE, 1 << 40), (CURVE[:1], 1 << 20)])
def test_the_mark_stays_inside_the_plot(curve, budget):
    mark = ElementTree.fromstring(hit_rate_plot("t", curve, budget, 1.0)).find(".//circle")
    assert LEFT <= float(mark.get("cx")) <= RIGHT


def test_nearly_all_is_not_rounded_to_all():
    assert [percent(each) for each in (0, 1e-5, 0.9999, 1)] == ["0.0%", "<0.1%", ">99.9%", "100.0%"]
