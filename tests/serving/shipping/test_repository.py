import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.artifact.writing import update
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.errors import ArtifactError, InputError, RunError
from tensorsmith.progress import Progress
from tensorsmith.serving.shipping.shipment import ship
from tests.serving.shipping import models
from tests.serving.shipping.configs import client_shapes, read_config
from tests.towers import contents, python, read_json

PLAIN_INSTALL = """
import sys
sys.modules.update(dict.fromkeys("torch starlette uvicorn uvloop orjson prometheus_client tritonclient grpc".split()))
import tensorsmith.serving.shipping.python_backend
from tensorsmith.cli import main
main()
"""
EDIT = 'parameters { key: "threads" value { string_value: "3" } }\n'


@pytest.fixture(scope="module")
def built(tmp_path_factory, private_cache):
    """Two artifacts with one interface, and a third with another."""
    folder = tmp_path_factory.mktemp("versions")
    return [
        models.compile_graph(folder / "first", models.DENSE),
        models.compile_graph(folder / "second", models.DENSE, {"w": 2 * models.WEIGHT}),
        models.compile_graph(folder / "other", models.SCORE),
    ]


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "deep" / "my models é"


def everything(repository):
    return contents(repository.parent), sorted(repository.parent.rglob("*"))


def test_the_command_on_a_plain_install(artifact, repository):
    done = python(PLAIN_INSTALL, "ship", artifact, "--triton", repository, "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["path"], found["backend"], found["added"]) == (str(repository / "tower/1"), "python", True)
    assert any("without spaces" in note for note in found["notes"])
    assert "import TritonPythonModel" in (repository / "tower/1/model.py").read_text()


def test_the_shipped_copy_is_a_whole_artifact(artifact, repository):
    copy = Path(ship(artifact, repository, target="onnx", backend="python").path, "artifact")
    validate_again(copy, None, None, None, Progress())
    assert list(read_json(copy / "validation.json")["targets"]) == ["onnx"]
    validate_again(artifact, None, None, None, Progress())
    assert not ship(artifact, repository, target="onnx", backend="python").added


@pytest.mark.parametrize("backend", [None, "python"])
def test_versions_count_up_and_the_newest_is_recognised(built, repository, backend):
    ship(built[0], repository, name="neighbour")
    ship(built[0], repository, backend=backend)
    before = contents(repository)
    done = [ship(built[number], repository, backend=backend) for number in (0, 1, 1, 0)]
    assert [(each.version, each.added) for each in done] == [(1, False), (2, True), (2, False), (3, True)]
    assert before.items() <= contents(repository).items()
    assert read_json(repository / "tower/2/tensorsmith.json")["id"] == read_manifest(built[1]).id
    assert [path.name for path in repository.parent.iterdir()] == [repository.name]


def test_a_damaged_version_is_not_taken_for_the_same(built, repository):
    ship(built[0], repository)
    (repository / "tower/1/model.onnx").write_bytes(b"cut")
    (repository / "tower/10").mkdir()
    assert ship(built[0], repository).version == 11
    (repository / "tower/11/model.onnx").write_bytes(b"cut")
    assert ship(built[0], repository).version == 12


def test_edits_are_kept_until_the_config_is_replaced(built, repository):
    ship(built[0], repository)
    path = repository / "tower/config.pbtxt"
    path.write_text(edited := path.read_text() + EDIT)
    assert ship(built[1], repository).config == "kept with its edits"
    before = everything(repository)
    with pytest.raises(ArtifactError, match=r'(?s)- output \{ name: "y".*\+ output.*--replace-config'):
        ship(built[2], repository)
    assert everything(repository) == before and path.read_text() == edited
    assert ship(built[2], repository, replace_config=True).config == "replaced"
    assert client_shapes(read_config(path.parent))["y"] == [-1, 1]
    assert (path.parent / "config.pbtxt.before-3").read_text() == edited
    path.unlink()
    assert ship(built[2], repository).config == "written" and path.exists()


def test_another_model_of_that_name_is_left_alone(built, repository):
    (repository / "tower/1").mkdir(parents=True)
    (repository / "tower/1/model.onnx").write_text("theirs")
    before = everything(repository)
    with pytest.raises(ArtifactError, match="did not write"):
        ship(built[0], repository, replace_config=True)
    assert everything(repository) == before


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", ".hidden", "a\nb", "a b", "é", 'a"b', "x" * 300])
def test_names_that_are_no_folder_or_no_url(built, repository, name):
    with pytest.raises(InputError, match="--name"):
        ship(built[0], repository, name=name)
    assert not repository.exists()


def test_places_that_are_no_repository(artifact, tmp_path):
    (tmp_path / "file").touch()
    for place, words in (
        (tmp_path / "file", "not a folder"),
        (tmp_path / "file/below", "cannot add a version"),
        (artifact / "models", "within the artifact"),
    ):
        with pytest.raises(ArtifactError, match=words):
            ship(artifact, place)


@pytest.mark.parametrize("file", ["cpu/model.onnx.data", "onnx/model.onnx", "validation.json"])
def test_an_altered_artifact_is_refused(artifact, repository, file):
    (artifact / file).write_bytes((artifact / file).read_bytes() + b" ")
    with pytest.raises(ArtifactError, match="was altered"):
        ship(artifact, repository, allow_unvalidated=True)
    assert not repository.exists()


def test_an_unvalidated_target_needs_the_flag(artifact, repository):
    validation = read_json(artifact / "validation.json")
    validation["targets"]["onnx"]["status"] = "not executed"
    update(artifact, read_manifest(artifact), {"validation.json": json.dumps(validation).encode()})
    with pytest.raises(ArtifactError, match="--allow-unvalidated"):
        ship(artifact, repository, target="onnx")
    assert "has not passed" in ship(artifact, repository, target="onnx", allow_unvalidated=True).notes[0]
    assert ship(artifact, repository, name="other").added


@pytest.mark.parametrize("one_mount", [True, False])
def test_a_failure_changes_nothing(built, repository, monkeypatch, one_mount):
    rename, fails = Path.rename, []

    def limited_rename(self, target):
        if not one_mount and not self.is_relative_to(repository):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        if fails and self.name != "probe":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", limited_rename)
    assert ship(built[0], repository).version == 1
    assert sorted(path.name for path in (repository / "tower").iterdir()) == ["1", "config.pbtxt"]
    before = everything(repository)
    fails.append(True)
    for options in ({"replace_config": True}, {"name": "new"}):
        with pytest.raises(RunError, match="No space left"):
            ship(built[2], repository, **options)
        assert everything(repository) == before


def test_an_artifact_replaced_meanwhile_is_not_shipped(built, repository, monkeypatch):
    copy = shutil.copyfile
    monkeypatch.setattr(
        shutil, "copyfile", lambda source, to: copy(built[2] / source.relative_to(built[0]), to)
    )
    with pytest.raises(RunError, match="changed while"):
        ship(built[0], repository)
    assert not list(repository.iterdir())


def test_what_a_killed_run_left_is_removed(built, repository):
    (left := repository.with_name(f".{repository.name}.shipping-abc") / "model").mkdir(parents=True)
    ship(built[0], repository)
    assert not left.parent.exists()


def test_runs_at_once_take_turns(built, repository):
    with ThreadPoolExecutor() as threads:
        done = list(threads.map(lambda each: ship(each, repository), built[:2]))
    assert {each.version for each in done} == {1, 2}
    assert all(read_json(Path(each.path, "tensorsmith.json"))["id"] == each.id for each in done)
