"""`make bench` covers the docs, refuses early what it cannot run, and keeps only real results."""

import re
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import choose, command_of, run
from benchmarks.suite import STEPS

ROOT = Path(__file__).parent.parent
BY_NAME = {step.name: step for step in STEPS}


def test_the_docs_quote_every_step_and_no_other():
    pages = [ROOT / "docs/benchmarks.md", ROOT / "docs/planning.md", *ROOT.glob("docs/benchmarks/*.md")]
    quoted = re.findall(r"`make bench ONLY=\"?([a-z0-9 -]+)", "".join(page.read_text() for page in pages))
    assert set(" ".join(quoted).split()) == set(BY_NAME)


def test_each_step_is_a_module_and_follows_what_it_needs():
    for place, step in enumerate(STEPS):
        assert (ROOT / "benchmarks" / (step.command.split()[0].replace(".", "/") + ".py")).is_file()
        assert set(step.after) <= {each.name for each in STEPS[:place]}


def test_a_step_brings_those_that_have_no_result_yet(tmp_path):
    (tmp_path / "compiling.md").touch()
    assert [step.name for step in choose(["speed"], tmp_path)] == ["auto-smollm2", "truest-smollm2", "speed"]
    assert choose([], tmp_path) == list(STEPS)
    with pytest.raises(SystemExit, match=r"no benchmark named 'sped'.*speed"):
        choose(["sped"], tmp_path)


def test_a_data_file_must_exist_and_may_have_any_name(tmp_path):
    file = tmp_path / "my {sentences}.tsv"
    for missing in (None, file):
        with pytest.raises(SystemExit, match="make bench SST2=FILE"):
            command_of(BY_NAME["less-work"], {"sst2": missing})
    file.touch()
    assert command_of(BY_NAME["less-work"], {"sst2": file})[2:] == ["benchmarks.less_work", str(file)]


def test_a_failure_removes_the_earlier_result(tmp_path):
    result = tmp_path / "one.md"
    assert run([sys.executable, "-c", "print(42)"], result)
    assert result.read_text() == "42\n"
    assert not run([sys.executable, "-c", "print(43); exit(1)"], result)
    assert not result.exists()
