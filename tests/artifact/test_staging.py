import signal

import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact import staging
from tests.towers import contents, python, read_json, tower_batch, tower_logits, tower_weights, write_tower

DIE_AT = """
import os, signal, sys, tensorsmith
from tensorsmith.artifact import staging
from tensorsmith.compiler import pipeline
die = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
{patch}
tensorsmith.compile(sys.argv[1], sys.argv[2])
"""


def names_beside(artifact):
    return sorted(path.name for path in artifact.parent.iterdir())


@pytest.mark.parametrize(
    "patch", ["pipeline.seal = die", "pipeline.publish = die", "staging._exchange = die"]
)
def test_a_killed_compile_leaves_the_earlier_artifact_and_is_cleaned_up(artifact, patch):
    before, names = contents(artifact), names_beside(artifact)
    recipe = write_tower(artifact.parent, tower_weights(seed=5))
    assert python(DIE_AT.format(patch=patch), recipe, artifact).returncode == -signal.SIGKILL
    assert contents(artifact) == before
    assert names_beside(artifact) != names

    tensorsmith.compile(recipe, artifact)
    assert names_beside(artifact) == names
    assert not (artifact / "onnx").exists()


def test_a_disk_that_fills_leaves_the_earlier_artifact(artifact):
    before, names = contents(artifact), names_beside(artifact)
    # The limit would also cut short Python's own bytecode files, which later processes read.
    code = (
        "import resource, sys; sys.dont_write_bytecode = True; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); import tensorsmith.__main__"
    )
    done = python(code, "compile", artifact.parent / "recipe.yaml", "--out", artifact)
    assert done.returncode == 1
    assert "Free some disk space" in done.stderr
    assert "Traceback" not in done.stderr
    assert (contents(artifact), names_beside(artifact)) == (before, names)


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_engine_goes_on_while_its_artifact_is_replaced(artifact, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    batch, weights = tower_batch(5), tower_weights(seed=5)
    with tensorsmith.load(artifact) as old:
        tensorsmith.compile(write_tower(artifact.parent, weights), artifact)
        np.testing.assert_allclose(old.run(batch)["logits"], tower_logits(batch), atol=1e-5)
    np.testing.assert_allclose(
        tensorsmith.load(artifact).run(batch)["logits"], tower_logits(batch, weights), atol=1e-5
    )


@pytest.mark.parametrize("stray", ["notes.txt", "cpu/notes.txt", "more/notes.txt"])
def test_an_artifact_with_a_users_file_in_it_is_not_replaced(artifact, stray):
    (artifact / stray).parent.mkdir(exist_ok=True)
    (artifact / stray).write_text("mine")
    before = contents(artifact)
    with pytest.raises(tensorsmith.ArtifactError, match="not part of an artifact"):
        tensorsmith.compile(artifact.parent / "recipe.yaml", artifact)
    assert contents(artifact) == before


def test_another_tools_manifest_is_not_taken_for_ours(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"format_version": 1, "files": {}}')
    with pytest.raises(tensorsmith.ArtifactError, match=r"holds manifest\.json"):
        tensorsmith.compile(write_tower(tmp_path), tmp_path / "site")


def test_a_link_to_the_folder_stays_a_link(artifact, tmp_path):
    (tmp_path / "current").symlink_to(artifact)
    tensorsmith.compile(write_tower(artifact.parent), tmp_path / "current")
    assert (tmp_path / "current").is_symlink()
    assert not (artifact / "onnx").exists()


def test_an_artifact_with_a_damaged_manifest_is_compiled_over(artifact):
    (artifact / "manifest.json").write_text('{"format_ver')
    (artifact / "cpu/notes.txt").write_text("mine")
    with pytest.raises(tensorsmith.ArtifactError, match=r"holds cpu/notes\.txt"):
        tensorsmith.compile(artifact.parent / "recipe.yaml", artifact)
    (artifact / "cpu/notes.txt").unlink()
    assert tensorsmith.load(tensorsmith.compile(write_tower(artifact.parent), artifact)).target == "cpu"


@pytest.mark.parametrize("out", ["loop", "model.onnx/inside", "x" * 300, "caf\udce9"], ids=range(4))
def test_an_impossible_destination_is_refused(tmp_path, out):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tensorsmith.ArtifactError, match="another"):
        tensorsmith.compile(write_tower(tmp_path), tmp_path / out)


def test_the_order_of_globs_is_part_of_the_id(tmp_path):
    def identify(tables):
        recipe = write_tower(tmp_path, passes={"quantize_tables": {"tables": dict(tables)}})
        return read_json(tensorsmith.compile(recipe, tmp_path / "out") / "manifest.json")["id"]

    tables = [("*", "fp16"), ("f*", "int8")]
    assert identify(tables) != identify(reversed(tables))
