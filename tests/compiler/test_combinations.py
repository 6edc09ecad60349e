"""Seeded combinations of passes, adapters and targets: each equals PyTorch, or is refused before it is built."""

import functools
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import yaml

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.compiler import pipeline
from tensorsmith.compiler.validation.gpu import open_on_cpu
from tensorsmith.gpu import GPU_TARGETS
from tests.combinations import DECODERS, draw, write_source
from tests.decoders import source_logits
from tests.lowerings import sweep
from tests.ranks import require_mpi

USUAL = (4, 18, 34, 36)
"""These must compile, so that refusing everything cannot pass."""


@pytest.fixture(scope="module")
def sources(tmp_path_factory, private_cache):
    @functools.cache
    def source(kind, all_experts):
        folder = tmp_path_factory.mktemp(kind)
        return folder, write_source(folder, kind, all_experts)

    return source


def source_answer(model, batch):
    with torch.no_grad():
        answer = model(**{name: torch.from_numpy(array) for name, array in batch.items()})
    return getattr(answer, "logits", answer).numpy()


def assert_near(found, expected, drawn):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < drawn.allowance


def assert_generates(engine, prompts, names, models, drawn):
    done = engine.generate(prompts, 5, names, ignore_eos=True, logprobs=0, prompt_lookup=True)
    for prompt, name, each in zip(prompts[:3], names, done, strict=False):
        tokens = prompt + each.token_ids
        logits = engine.logits(tokens, name, prefill=len(prompt))
        assert_near(logits, source_logits(models[name], tokens), drawn)
        own = torch.from_numpy(logits[len(prompt) - 1 : -1]).log_softmax(1).numpy()
        for scores in (own.max(1), own[np.arange(5), each.token_ids]):
            np.testing.assert_allclose(each.logprobs, scores, atol=max(drawn.allowance, 1e-3))


@pytest.mark.parametrize("seed", sweep(range(120), *USUAL))
def test_a_combination_equals_the_source_or_is_refused(sources, tmp_path, monkeypatch, seed):
    drawn = draw(seed)
    print(drawn)
    if "split" in drawn.keys["passes"]:
        require_mpi()
    # Rounding sends a token at a near tie to another expert, which changes a random model's logits wholly.
    folder, source = sources(drawn.kind, drawn.kind == "granitemoe" and "validate" in drawn.keys)
    recipe = folder / f"{seed}.yaml"
    recipe.write_text(yaml.safe_dump({"name": "tiny"} | source.keys | drawn.keys, sort_keys=False))
    monkeypatch.setattr(pipeline, "build_targets", building := Mock(wraps=pipeline.build_targets))
    try:
        artifact = tensorsmith.compile(recipe, tmp_path / "artifact")
    except tensorsmith.MissingExtraError as error:
        pytest.skip(str(error))
    except (tensorsmith.RecipeError, tensorsmith.ModelError, tensorsmith.AdapterError) as error:
        print("Refused:", error)
        assert seed not in USUAL and not building.called
        assert any(
            key in str(error) for key in (*drawn.keys["passes"], "method", "memory", "adapter", drawn.target)
        )
        return

    mode = drawn.keys.get("adapters", {}).get("mode")
    names = ["b", None, "a", "a", None, "b"] if mode == "switch" else [None] * 6
    models = {None: source.models["a"]} if mode == "merge" else source.models
    if drawn.target in GPU_TARGETS:
        engine = open_on_cpu(artifact, read_manifest(artifact), drawn.target, tmp_path)
    else:
        engine = tensorsmith.load(artifact, threads=1)
    with engine:
        if mode == "switch":
            engine.load_adapter("b", folder / "b")
        answers = {name: source_answer(models[name], source.batch) for name in set(names)}
        expected = np.stack([answers[name][row] for row, name in enumerate(names)])
        (found,) = engine.run(source.batch, names).values()
        if drawn.kind in DECODERS:
            seen = source.batch["attention_mask"] > 0
            found, expected = found[seen], expected[seen]
            prompts = [row[mask].tolist() for row, mask in zip(source.batch["input_ids"], seen, strict=True)]
            assert_generates(engine, prompts, names, models, drawn)
        assert_near(found, expected, drawn)
