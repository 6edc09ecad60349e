"""Placed tables with replicas, NUMA's plans, ranks and GPU targets. The GPU's executors run on stand-ins."""

import os
import shutil

import numpy as np
import pytest

import tensorsmith
from tensorsmith import ArtifactError, InputError, RecipeError
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler import pipeline
from tensorsmith.compiler.out_of_core import feeding
from tensorsmith.compiler.rebuilding import rebuild
from tensorsmith.compiler.validation.gpu import open_on_cpu
from tensorsmith.progress import Progress
from tensorsmith.runtime.numa import demands
from tensorsmith.runtime.numa.topology import read_topology
from tensorsmith.runtime.tables import budgets
from tests import gpu_ranks, tensorrt_stand_in
from tests.decoders import save_decoder
from tests.tiered_towers import FILMS, MEMORY, large_weights, skewed_batch, write_tiered
from tests.towers import read_json, tower_logits, write_tower

BY_USE = {"quantize_tables": {"default": "by_use"}}
LOOSE = {"min_cosine": 0.5}
BATCHES = [skewed_batch(rows, items, seed=rows) for rows, items in ((1, 1), (37, 5))]
GPU_TARGETS = {"cuda": {"compute": "fp32"}, "tensorrt": {"compute": "fp32", "gpus": []}}


def compiled(folder, passes=None, **sections):
    return tensorsmith.compile(write_tiered(folder, passes, **sections), folder / "artifact")


def lookups(stats, table="films"):
    return stats["tables"][table]["hits"] + stats["tables"][table]["misses"]


def assert_answers(engine, expected, error=1e-5):
    for batch in BATCHES:
        np.testing.assert_allclose(engine.run(batch)["logits"], expected(batch), atol=error)


def source(batch):
    return tower_logits(batch, large_weights())


def test_replicas_stay_within_the_budget_and_add_up(tmp_path, monkeypatch):
    tiered = compiled(tmp_path / "tiered")
    with pytest.raises(InputError, match="has room for 1 in one process"):
        tensorsmith.load(tiered, replicas=2)
    monkeypatch.setattr(demands, "count_replicas", lambda *arguments: 4)
    [size] = demands.of_engine(read_topology(), read_manifest(tiered), "cpu", None, "auto").sizes
    assert MEMORY / 2 < size < MEMORY + 50_000

    roomy = compiled(tmp_path / "roomy", {"place_tables": {"memory": "5MiB"}})
    with tensorsmith.load(roomy, replicas=2) as engine:
        assert_answers(engine, source)
        stats = engine.stats()
    assert sorted(map(lookups, stats["by_replica"])) == [1, 185]
    assert lookups(stats) == 186
    assert stats["tables"]["films"]["shared_bytes"] > 0


@pytest.mark.mpi
def test_ranks_equal_the_unsplit_engine_and_refuse_a_damaged_file(tmp_path):
    passes = BY_USE | {"place_tables": {"access_log": "log.npz", "memory": "96KiB"}}
    whole = tensorsmith.load(compiled(tmp_path / "whole", passes, validate=LOOSE))
    path = compiled(tmp_path / "split", passes | {"split": {"tables": 2}}, validate=LOOSE)
    manifest = read_manifest(path)
    target = manifest.targets["cpu"]
    stored = [budgets.file_bytes(each) for each in target.shards]
    assert max(stored) < 1.25 * min(stored)
    assert [each.weight_bytes for each in target.split.ranks] == pytest.approx(stored, rel=0.2)
    sizes = demands.of_ranks(read_topology(), manifest, "cpu", target.split, [0, 1], None).sizes
    assert all(budgets.resident_bytes(each) <= 96 << 10 for each in target.shards)
    assert max(sizes) < (96 << 10) + 20_000 < min(stored)

    shard = target.shards[1]
    [table] = (each for each in shard.table_files if each.name == "films")
    file = (path / shard.model).with_name(table.file)
    # No batch reads this row, so only a rank that hashed the file would notice.
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)
    with whole, tensorsmith.load(path) as engine:
        assert_answers(engine, lambda batch: whole.run(batch)["logits"])
        stats = engine.stats()
        assert lookups(stats) == sum(map(lookups, stats["ranks"])) == lookups(whole.stats()) == 186
        os.truncate(file, table.image_bytes)
        everywhere = skewed_batch(64, 8) | {"history": np.arange(512).reshape(64, 8) * 39 % FILMS}
        with pytest.raises(ArtifactError, match=f"rank 1: .*{file.name}"):
            engine.run(everywhere)
        assert engine.stats()["ranks_serving"]


def test_pooled_vectors_beyond_float16_stay_wide(tmp_path, monkeypatch):
    monkeypatch.setattr(feeding, "large", list)
    weights = large_weights()
    weights["films"] *= 1e5
    weights["first"][:, 12:32] /= 1e5
    passes = {"place_tables": {"memory": "256KiB"}}
    path = tensorsmith.compile(
        write_tower(tmp_path, weights, passes=passes, targets=["cuda"]), tmp_path / "out"
    )
    with open_on_cpu(path, read_manifest(path), "cuda", tmp_path) as engine:
        assert_answers(engine, lambda batch: tower_logits(batch, weights), 0.02)


def test_a_plan_is_built_again_and_fed_from_the_host(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    path = compiled(tmp_path, targets={"tensorrt": {"gpus": []}})
    record = read_json(path / "validation.json")["targets"]["tensorrt"]
    assert (record["status"], record["on_cpu"]["status"]) == ("not executed", "passed")
    manifest, [built], _ = rebuild(path, "tensorrt", ["sm80"], Progress())
    assert built.plan.weight_bytes < 50_000 < MEMORY < budgets.file_bytes(manifest.targets["tensorrt"])
    engine, library = tensorrt_stand_in.load(monkeypatch, path)
    assert_answers(engine, source, 0.02)
    assert lookups(engine.stats()) == 186
    with pytest.raises(InputError, match="batch = 65, outside"):
        engine.run(skewed_batch(65))
    with pytest.raises(InputError, match="history"):
        engine.run(BATCHES[0] | {"history": np.array([[FILMS]])})
    assert len(library.launches) == len(BATCHES)


def test_a_decoder_with_a_budget_is_refused_before_its_export(tmp_path, monkeypatch):
    save_decoder(tmp_path / "model")
    monkeypatch.setattr(pipeline, "History", None)
    (recipe := tmp_path / "recipe.yaml").write_text(
        "{name: x, model: {hf: ./model}, passes: {page_kv: {}, place_tables: {memory: 1MiB}}, targets: [cuda]}"
    )
    with pytest.raises(RecipeError, match="a decoder's steps cannot be fed"):
        tensorsmith.compile(recipe, tmp_path / "artifact")


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("narrow", [{}, BY_USE])
@pytest.mark.parametrize("split", [{"tables": 3}, {"pipeline": 2}, {"tables": 2, "pipeline": 2}])
def test_every_split_on_every_target(tmp_path, monkeypatch, split, narrow):
    pytest.importorskip("tensorrt_rtx")
    passes = narrow | {"place_tables": {"access_log": "log.npz", "memory": "64KiB"}}
    whole = tensorsmith.load(compiled(tmp_path / "whole", passes, validate=LOOSE))
    targets = {"cpu": {}, "onnx": {}, **GPU_TARGETS}
    path = compiled(tmp_path / "split", passes | {"split": split}, targets=targets, validate=LOOSE)
    rebuild(shutil.copytree(path, tmp_path / "built"), "tensorrt", ["sm80"], Progress())
    for name in targets:
        on_gpu = name in GPU_TARGETS
        assert bool(read_manifest(path).targets[name].hosts()) == on_gpu
        with gpu_ranks.load(monkeypatch, path, name) if on_gpu else tensorsmith.load(path, name) as engine:
            assert_answers(engine, lambda batch: whole.run(batch)["logits"])
