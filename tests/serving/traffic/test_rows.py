import asyncio
import json
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest

from tensorsmith.errors import DataError, InputError
from tensorsmith.serving.calls import Call
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.traffic.cold_start import ColdFile
from tensorsmith.serving.traffic.course import Course
from tensorsmith.serving.traffic.features import Features
from tensorsmith.serving.traffic.lookups import OUTCOMES, Lookups
from tensorsmith.serving.traffic.rows import Rows
from tensorsmith.serving.traffic.stores import LocalStore
from tensorsmith.signature import Axis, Signature, TensorSpec

WEIGHTED = Signature(
    (
        TensorSpec("age", "int64", ("batch",), 0),
        TensorSpec("history", "int64", ("batch", "items"), 0),
        TensorSpec("stars", "int64", ("batch", "items"), 0),
    ),
    (),
    {"batch": Axis(2, 2, 9, lowest=2), "items": Axis(1, 2, 3, highest=3)},
)


def rows_of(**offsets):
    inputs = (
        TensorSpec("item", "int64", ("batch",), 0, (0, 9)),
        TensorSpec("ids", "int64", ("n",), None, (0, 9), offsets="cuts"),
        TensorSpec("weights", "float32", ("n",), offsets="cuts"),
        TensorSpec("cuts", "int32", ("bags",), 0, **offsets),
        TensorSpec("steps", "float32", (2, "batch"), 1),
        TensorSpec("heat", "float32", ()),
    )
    return Rows(Signature(inputs, ()))


@pytest.mark.parametrize(
    ("kind", "cuts"), [({}, [0, 2, 4]), ({"last_offset": True}, [0, 2, 4, 6]), ({"lengths": True}, [2, 2, 2])]
)
def test_a_feature_is_repeated_for_every_row(kind, cuts):
    rows, given = rows_of(**kind), {"item": np.array([1, 2, 3])}
    features = rows.read({"item": 9, "ids": [4, 5], "weights": [0.5, 2], "steps": [7, 8], "heat": 0.25})
    filled = rows.fill(given, features, rows.lacking(given))
    assert {name: array.tolist() for name, array in filled.items()} == {
        "item": [1, 2, 3],
        "ids": [4, 5] * 3,
        "weights": [0.5, 2] * 3,
        "cuts": cuts,
        "steps": [[7] * 3, [8] * 3],
        "heat": 0.25,
    }
    assert rows.lacking({"cuts": filled["cuts"]}) == ["item", "steps", "heat"]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"itme": 1}, "Did you mean 'item'"),
        ({"item": 10}, "Valid ids are 0 to 9"),
        ({"item": 1.5}, "float64"),
        ({"heat": float("nan")}, "NaN"),
        ({"steps": [1, True]}, "true or false"),
        ({"item": None}, "object"),
        ({"item": [1, 2]}, "has 2 rows"),
        ({"steps": [1, 2, 3]}, "has shape"),
        ({"ids": [1]}, "make one bag"),
        ({"ids": [1], "weights": [1, 2]}, "equally long"),
    ],
)
def test_a_bad_feature_is_named(written, cause):
    with pytest.raises(InputError, match=cause):
        rows_of().read(written)


def test_features_that_no_request_could_use_are_refused(tmp_path):
    rows = Rows(WEIGHTED)
    with pytest.raises(InputError, match="items is 2 as in input 'history'"):
        rows.read({"history": [1, 2], "stars": [5]})
    with pytest.raises(InputError, match=r"items = 4\. Expected at most 3"):
        rows.read({"history": [1, 2, 3, 4]})
    entries = {(None, None): {"history": [0], "stars": [3]}, ("feed", None): {"history": [1, 2]}}
    with pytest.raises(DataError, match=r"scene 'feed'.*items is 2"):
        ColdFile(tmp_path, entries).for_model(rows, None)


@pytest.mark.parametrize(("history", "used", "cold"), [([7], [7], "stars"), ([7, 8], [0], "history,stars")])
def test_a_feature_gives_way_if_its_cold_partner_has_another_length(tmp_path, history, used, cold):
    file, metrics = ColdFile(tmp_path, {(None, None): {"age": 1, "history": [0], "stars": [3]}}), Metrics()
    features = Features("m", LocalStore(1 << 20), 60, file, Lookups(OUTCOMES, metrics), metrics)
    release = Mock(manifest=Mock(signature=WEIGHTED), feature_version=None)
    course = Course(call := Call({}, 0, user="ann"), release, {}, None)
    asyncio.run(features.write(release, call, {"age": 30, "history": history}, None))
    asyncio.run(features.fill(course))
    filled = {name: array.tolist() for name, array in course.inputs.items()}
    assert (filled, course.notes["cold_start"]) == ({"age": [30], "history": [used], "stars": [[3]]}, cold)


def test_the_most_specific_cold_start_entry_wins(tmp_path):
    entries = [
        {"inputs": {"item": 1, "heat": 1}},
        {"scene": "feed", "inputs": {"item": 2}},
        {"feature_version": 2, "inputs": {"item": 3, "heat": 3}},
        {"feature_version": "old", "inputs": {"gone": 0}},
    ]
    (path := tmp_path / "cold.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    cold = ColdFile.read(path).for_model(rows_of(), "2")
    found = [cold.features(*scope) for scope in [(None, None), ("feed", None), ("shop", "2"), ("feed", "2")]]
    assert [(each["item"].item(), each["heat"].item()) for each in found] == [(1, 1), (2, 1), (3, 3), (2, 3)]
    np.savez(path := tmp_path / "cold.npz", steps=np.array([1.0, 2.0]))
    assert ColdFile.read(path).for_model(rows_of(), None).features("x", None)["steps"].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "line 1"), ("[]", "no entry"), ('{"item": 1, "item": 2}', "repeated"), ("[" * 10**5, "Write JSON")],
    ids=["empty", "no entry", "repeated", "deep"],
)
def test_a_bad_cold_start_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "cold.json").write_text(text)
    with pytest.raises(DataError, match=f"cold.json.*{cause}"):
        ColdFile.read(path)


def test_a_damaged_archive_is_refused_or_read_right(tmp_path):
    np.savez_compressed(path := tmp_path / "cold.npz", steps=np.array([1.0, 2.0]))
    whole = path.read_bytes()
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with suppress(DataError):
            cold = ColdFile.read(path).for_model(rows_of(), None)
            assert cold.features(None, None)["steps"].tolist() == [[1], [2]]
