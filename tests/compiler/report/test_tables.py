import pytest

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler.report import tables
from tests.towers import read_json


@pytest.mark.parametrize(("p99", "warned"), [(3, False), (50, True)])
def test_timings_from_a_busy_machine_are_flagged(artifact, p99, warned):
    validation = read_json(artifact / "validation.json")
    for record in validation["targets"].values():
        record["latency"] |= {"p50_ms": 1, "p99_ms": p99}
    assert (
        any("busy machine" in line for line in tables.remarks(read_manifest(artifact), validation)) == warned
    )


def test_a_cosine_that_just_misses_its_limit_reads_differently_from_it(artifact):
    validation = read_json(artifact / "validation.json")
    validation["targets"]["cpu"]["gates"][0] |= {"limit": 0.9999999, "value": 0.9999997}
    assert tables.gates(validation)[0].rows[0][3:5] == ["0.9999999", "0.9999997"]
