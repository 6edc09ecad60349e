import dataclasses
import io
import zipfile

import numpy as np
import pytest

from tensorsmith.compiler.data import arrays, load_dataset, load_datasets, read_arrays
from tensorsmith.compiler.data.memory import available_memory
from tensorsmith.compiler.export.source import Preprocessing
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.errors import DataError
from tensorsmith.signature import Axis, Signature, TensorSpec

AXES = {"batch": Axis(1, 4, 16), "n": Axis(1, 4, 99)}
BAGS = Signature(
    (
        TensorSpec("x", "float32", ("batch", 1), 0),
        TensorSpec("ids", "int64", ("n",), id_range=(0, 999), offsets="offsets"),
        TensorSpec("offsets", "int64", ("batch",), 0),
    ),
    (),
    AXES,
    independent_rows=True,
)
DEPENDENT = dataclasses.replace(BAGS, independent_rows=False)


def save(path, start, stop, **changes):
    """Row r has x = r, the label r, and a bag that holds the id r, r % 3 times."""
    rows = np.arange(start, stop)
    content = {"x": rows[:, None] * 1.0, "ids": np.repeat(rows, rows % 3), "label": rows}
    content |= {"offsets": np.cumsum(rows % 3) - rows % 3} | changes
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **{name: array for name, array in content.items() if array is not None})
    return path


def rows_of(data):
    return [int(x) for batch in data.batches for x in batch["x"][:, 0]]


def load(path, signature=BAGS, samples=None):
    return load_dataset(path, signature, Preprocessing(), samples)


def load_both(folder, first, second, signature):
    (folder / "m.onnx").touch()
    (folder / "r.yaml").write_text(
        f"model: {{onnx: m.onnx}}\ndata: {{calibration: {first}, validation: {second}}}"
    )
    return load_datasets(load_recipe(folder / "r.yaml"), signature, Preprocessing())


def test_sampled_rows_keep_their_bags_and_labels(tmp_path):
    data = load(save(tmp_path / "a.npz", 0, 101, spare=np.ones(2)), samples=37)
    assert data.description == "37 of 101 rows of a.npz, sampled with seed 0"
    assert "'spare'" in data.notes[0] and list(data.hashes) == ["a.npz"]
    assert [len(label) for label in data.labels] == [16, 16, 5]
    assert rows_of(data) == rows_of(load(tmp_path / "a.npz", samples=37)) != list(range(37))
    for batch, label in zip(data.batches, data.labels, strict=True):
        assert batch["x"].dtype == np.float32 and batch["x"][:, 0].tolist() == label.tolist()
        bags = np.split(batch["ids"], batch["offsets"][1:])
        assert [bag.tolist() for bag in bags] == [[row] * (row % 3) for row in label]


def test_a_folder_is_read_in_natural_order_and_dependent_rows_stay_together(tmp_path):
    for name, start in (("part10", 40), ("part2", 20), ("part1", 0), (".hidden", 60), ("__MACOSX/a", 60)):
        save(tmp_path / f"{name}.npz", start, start + 20)
    assert rows_of(load(tmp_path)) == list(range(60))
    assert [len(batch["x"]) for batch in load(tmp_path, DEPENDENT, 45).batches] == [20, 20]
    save(tmp_path / "part3.npz", 0, 5, label=None)
    with pytest.raises(DataError, match=r"part3.npz has no 'label'"):
        load(tmp_path)


def test_one_file_for_both_uses_is_split(tmp_path):
    (tmp_path / "link.npz").symlink_to(save(tmp_path / "d" / "a.npz", 0, 41))
    calibration, validation = load_both(tmp_path, "d/a.npz", "link.npz", BAGS)
    assert calibration.rows == 20 and sorted(rows_of(calibration) + rows_of(validation)) == list(range(41))
    assert "none of them used for calibration" in validation.description
    with pytest.raises(DataError, match="cannot be cut"):
        load_both(tmp_path, "d/a.npz", "link.npz", DEPENDENT)
    save(tmp_path / "d" / "b.npz", 41, 50)
    assert [data.rows for data in load_both(tmp_path, "d", "./d/", DEPENDENT)] == [9, 41]


def test_an_input_named_label_and_an_additive_mask(tmp_path):
    signature = Signature(
        tuple(TensorSpec(name, "float32", ("batch",), 0) for name in ("label", "mask")), (), AXES
    )
    np.savez(tmp_path / "a.npz", label=np.ones(2), mask=np.array([0, -np.inf]))
    data = load(tmp_path / "a.npz", signature)
    assert data.labels is None and data.batches[0]["mask"].tolist() == [0, -np.inf]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.array([[0], [np.nan], [0]])}, r"x\[1, 0\] is NaN"),
        ({"x": np.array([[0], [0], [-np.inf]])}, r"x\[2, 0\] is -inf"),
        ({"x": None, "X": np.ones((3, 1))}, "unknown input 'X'; missing input 'x'"),
        ({"x": np.ones((0, 1))}, "no rows"),
        ({"ids": np.array([1, 2, 1000])}, "out of range"),
        ({"label": np.ones(2)}, "2 entries, but the inputs have 3 rows"),
        ({"ids": np.array([[1], [2, 3]], object)}, "pickled"),
    ],
)
def test_bad_arrays_are_named_with_their_file(tmp_path, changes, message):
    with pytest.raises(DataError, match=f"a.npz.*{message}"):
        load(save(tmp_path / "a.npz", 0, 3, **changes))


def test_damaged_and_oversized_archives(tmp_path, monkeypatch):
    path = save(tmp_path / "a.npz", 0, 900)
    whole = path.read_bytes()
    header, lying = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    )
    with zipfile.ZipFile(lying, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for content, message in [
        (b"", "is empty"),
        (b"x,y\n", "not an .npz"),
        (whole[:5000], "cut short"),
        (whole[:5000] + b"\xff" + whole[5001:], "damaged"),
        (lying.getvalue(), "4.0 TiB.*over the limit of 16.0 GiB"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            read_arrays(path)
    np.savez_compressed(path, x=np.zeros(1 << 20))
    assert read_arrays(path)["x"].shape == (1 << 20,)
    monkeypatch.setattr(arrays, "available_memory", lambda: 1 << 20)
    with pytest.raises(DataError, match="half the free memory"):
        read_arrays(path)
    monkeypatch.setattr(arrays, "RATIO_EXEMPT_BYTES", 1 << 20)
    with pytest.raises(DataError, match="200 times its own size"):
        read_arrays(path)


def test_a_container_limits_the_available_memory(tmp_path):
    assert available_memory(tmp_path) is None
    for name, text in {
        "proc/meminfo": "MemTotal: 99 kB\nMemAvailable:  8 kB\n",
        "sys/fs/cgroup/memory.max": "5000\n",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 4000
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("max\n")
    assert available_memory(tmp_path) == 8192
    for name, text in {"proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/memory.max": "3000\n"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 3000


def test_pictures_take_labels_from_their_folders(tmp_path):
    signature = Signature(BAGS.inputs[:1], (), AXES)
    preprocessing = Preprocessing(
        pictures=lambda paths: {"x": np.array([[float(path.read_text())] for path in paths])},
        labels={"dog": 0, "cat": 1},
    )
    for name, value in {"Cat/10.JPG": "2", "Cat/9.png": "1", "dog/a.png": "3", "dog/._a.png": "?"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(value)
    data = load_dataset(tmp_path, signature, preprocessing, None)
    assert (rows_of(data), data.labels[0].tolist()) == ([1, 2, 3], [1, 1, 0])
    (tmp_path / "dog/b.png").write_text("broken")
    with pytest.raises(DataError, match=r"b.png cannot be read as a picture"):
        load_dataset(tmp_path, signature, preprocessing, None)
