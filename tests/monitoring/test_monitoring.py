import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import serve
from tests.towers import tower_batch
from tests.traffic import ask, without

FOLDER = Path(__file__).parents[2] / "monitoring"
FROM_PROMETHEUS = {"job", "instance"}
FUNCTIONS = {"sum", "min", "max", "topk", "rate", "increase", "histogram_quantile", "label_values", "and"}
SELECTOR = re.compile(r"\b([a-z]+_\w+)\b(?!\s*\()(?:\{([^}]*)\})?")
GROUPING = re.compile(r"\b(?:by|on|group_left) \(([^)]*)\)")
MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')
OPEN_ENDED = {"status"}
"""Labels of which a healthy server has not shown every value."""


def expressions():
    """Each query, with the text that shows its labels."""
    for rule in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]:
        yield rule["expr"], " ".join(rule["annotations"].values())
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    for variable in dashboard["templating"]["list"][1:]:
        yield variable["query"], ""
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], target["legendFormat"]


def unknown_names(expression, text, exported):
    """The metrics, labels and values that a query names and no server exports."""
    grouped = set(re.findall(r"\w+", " ".join(GROUPING.findall(expression))))
    bare = re.sub(r"\[[^]]*\]", "", GROUPING.sub("", expression))
    unknown, labels = set(), set(FROM_PROMETHEUS)
    for metric, matchers in SELECTOR.findall(bare):
        unknown |= {metric} - exported.keys()
        own = exported.get(metric, {})
        labels |= own.keys()
        for label, _, values in MATCHER.findall(matchers):
            if label not in own:
                unknown |= {label} - FROM_PROMETHEUS
            elif label not in OPEN_ENDED:
                unknown |= set(values.split("|")) - own[label]
    unknown |= set(re.findall(r"\b[a-z]\w*", SELECTOR.sub("", bare))) - FUNCTIONS - FROM_PROMETHEUS
    shown = set(re.findall(r"\{\{(?: \$labels\.)?(\w+)", text))
    return unknown | (grouped - labels) | (shown - (grouped or labels))


@pytest.fixture(scope="module")
def exported(routed_tower, compiled_decoder, tmp_path_factory):
    """Each metric of a recommender's server and of a decoder's, with its labels and their values."""
    (cold := tmp_path_factory.mktemp("monitored") / "cold.json").write_text('{"history": [0]}')
    config = {
        "cache": {"features": True, "results": True, "cold_start": cold},
        "circuit_breaker": True,
        "exploration": True,
    }
    with serve(routed_tower[0], config) as client, serve(compiled_decoder[1]) as decoder:
        ask(client, without(tower_batch(2), "history"), user=1)
        client.get("/v2/health/ready"), client.get("/metrics")
        text = [each.get("/metrics").body.decode() for each in (client, decoder)]
    found = defaultdict(lambda: defaultdict(set))
    for family in (family for each in text for family in text_string_to_metric_families(each)):
        for sample in family.samples:
            labels = found[sample.name]
            for label, value in sample.labels.items():
                labels[label].add(value)
    return dict(found)


def test_every_metric_label_and_value_that_they_name_exists(exported):
    found = {expression: unknown_names(expression, text, exported) for expression, text in expressions()}
    assert len(found) > 30 and not {expression: names for expression, names in found.items() if names}


@pytest.mark.parametrize(
    ("expression", "text", "name"),
    [
        ("rate(tensorsmith_shed[5m])", "", "tensorsmith_shed"),
        ("sum(shed)", "", "shed"),
        ('tensorsmith_shed_total{cause="overload"}', "", "cause"),
        ('tensorsmith_shed_total{reason=~"overload|heat"}', "", "heat"),
        ("sum by (job, route) (tensorsmith_shed_total)", "", "route"),
        ("sum by (job) (tensorsmith_shed_total)", "{{ $labels.reason }}", "reason"),
        ("tensorsmith_shed_total", "{{level}}", "level"),
    ],
)
def test_a_wrong_name_is_found(exported, expression, text, name):
    assert unknown_names(expression, text, exported) == {name}


@pytest.mark.skipif(not shutil.which("promtool"), reason="no promtool: it comes with Prometheus")
def test_each_alert_fires_for_its_fault_alone():
    command = ["promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
