"""`bench` and `inspect` on an artifact with tiered tables."""

import json
import shutil

import numpy as np
import pytest

import tensorsmith
from tensorsmith.cli import artifacts, bench_runs
from tensorsmith.runtime.engine import Engine
from tests.tiered_towers import skewed_batch, write_tiered


@pytest.fixture(scope="module")
def tiered(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("tiered")
    return tensorsmith.compile(write_tiered(folder), folder / "artifact")


def bench(command, *arguments):
    return json.loads(command("bench", *arguments, "--threads", 1, "--json").out)


def test_bench_draws_new_ids_for_every_run(command, tiered, monkeypatch):
    monkeypatch.setattr(bench_runs, "KEPT_RUNS", 8)
    found = bench(command, tiered, "--seconds", 0.1)
    films = found["tables"]["films"]
    assert films["hits"] + films["misses"] == found["runs"] * 16 * 4
    assert films["hit_rate"] < 0.3
    assert "worst case" in found["notes"][0]
    counters = found["hardware_counters"]
    assert ("cache_misses" in counters["counts"]) != ("cache_misses" in counters["unavailable"])
    shown = command("bench", tiered, "--seconds", 0).out
    assert all(words in shown for words in ("Hit rate", "cache misses", "Memory growth"))


def test_bench_runs_real_data_once(command, tiered, tmp_path):
    (tmp_path / "log").mkdir()
    for number, rows in enumerate((100, 45, 0)):
        np.savez(tmp_path / f"log/{number}.npz", **skewed_batch(rows, seed=5 + number))
    found = bench(command, tiered, "--data", "log", "--axis", "batch=10", "--seconds", 60)
    films = found["tables"]["films"]
    assert (found["runs"], films["hits"] + films["misses"]) == (15, 145 * 4)
    assert 0.5 < films["hit_rate"] < 1
    assert "ran out" in found["notes"][0]
    replayed = bench(command, tiered, "--input", "log/1.npz", "--seconds", 0)
    assert "replayed" in replayed["notes"][0]

    assert "has no rows" in command("bench", tiered, "--data", "log/2.npz", status=2).err
    np.savez(tmp_path / "log/2.npz", **skewed_batch(3) | {"user": np.array([0, -1, 0])})
    for arguments, words in (
        (["log", "--seconds", 60], "2.npz"),
        (["absent"], "does not exist"),
        (["log", "--axis", "items=3"], "its own size of items"),
        (["log", "--input", "log/1.npz"], "one of them"),
    ):
        assert words in command("bench", tiered, "--data", *arguments, status=2).err


def test_bench_sees_a_leak(command, artifact, monkeypatch):
    kept, run = [], Engine.run

    def leak(*arguments):
        kept.append(np.ones(5 << 20))
        return run(*arguments)

    assert abs(bench(command, artifact, "--seconds", 0)["memory"]["growth_bytes"]) < 8 << 20
    monkeypatch.setattr(Engine, "run", leak)
    found = bench(command, artifact, "--seconds", 0)
    assert found["memory"]["growth_bytes"] == pytest.approx(found["runs"] * kept[0].nbytes, rel=0.1)


def test_inspect_hashes_what_load_passes_over(command, tiered, tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "WATCHED_BYTES", 1 << 20)
    shown = command("inspect", tiered)
    assert all(words in shown.out for words in ("Placed tables", "films", "20,011"))
    assert shown.err.count("Hash cpu/") == 1
    copy = shutil.copytree(tiered, tmp_path / "copy")
    path = max((copy / "cpu").iterdir(), key=lambda each: each.stat().st_size)
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    tensorsmith.load(copy).close()
    assert f"{path.name} was altered" in command("inspect", copy, status=2).err
