import dataclasses
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.runtime.decoding import Decoder, drafting, scheduler
from tensorsmith.runtime.decoding import decoder as decoding
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tests.decoders import VOCABULARY, make_tokenizer, save_decoder, source_logits
from tests.lowerings import sweep
from tests.towers import python

TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 160).tolist()
PROMPTS = [TOKENS[:1], TOKENS[:8], TOKENS[:33], TOKENS[:32] + TOKENS[:9], TOKENS[50:57], TOKENS[40:145]]


def source_greedy(model, prompt, count, end=None):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": end}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def reopened(artifact, **changes):
    manifest = read_manifest(artifact)
    executor = CpuExecutor(artifact, manifest.targets["cpu"], 1)
    return Decoder(executor, dataclasses.replace(manifest.decoder, **changes), {})


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_greedy_tokens_are_transformers_through_chunks_sharing_and_preemption(
    compiled_decoder, monkeypatch, target
):
    model, artifact = compiled_decoder
    monkeypatch.setattr(decoding, "STEP_TOKENS", 27)
    expected = [source_greedy(model, prompt, 40) for prompt in PROMPTS]
    with tensorsmith.load(artifact, target, 1) as engine, ThreadPoolExecutor(4) as threads:
        assert [done.token_ids for done in engine.generate(PROMPTS, 40, ignore_eos=True)] == expected
        assert engine.stats()["preemptions"] and engine.stats()["cached_tokens"]
        streams = threads.map(lambda prompt: list(engine.stream(prompt, 40, ignore_eos=True)), PROMPTS)
        assert [[token for piece in read for token in piece.token_ids] for read in streams] == expected
        assert engine.stats()["blocks_in_use"] == 0


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_logits_and_padded_batches_are_the_sources(compiled_decoder, target):
    model, artifact = compiled_decoder
    expected = source_logits(model, TOKENS)
    with tensorsmith.load(artifact, target, 1) as engine:
        for prefill in (None, 143):
            np.testing.assert_allclose(
                engine.logits(TOKENS, prefill=prefill), expected, atol=2e-4, strict=True
            )
        ids = np.array([TOKENS[:5], [0, 0, *TOKENS[:3]], [TOKENS[0], 0, TOKENS[1], 0, 0], [0] * 5])
        logits = engine.run({"input_ids": ids, "attention_mask": ids > 0})["logits"]
        for row, mask in zip(logits, ids > 0, strict=True):
            np.testing.assert_allclose(row[mask], expected[: mask.sum()], atol=2e-4)
            assert not row[~mask].any()
        np.testing.assert_allclose(engine.run({"input_ids": ids[:1]})["logits"], logits[:1], atol=2e-4)
        assert engine.run({"input_ids": ids[:0]})["logits"].shape == (0, 5, VOCABULARY)


def test_a_seed_gives_the_same_tokens_alone_and_in_a_crowded_pool(compiled_decoder):
    options = {"temperature": 1.1, "top_p": 0.95, "seed": 4, "ignore_eos": True}
    with tensorsmith.load(compiled_decoder[1], threads=1) as engine:
        together = engine.generate(PROMPTS, 40, **options)
        assert engine.stats()["preemptions"]
        assert together == [engine.generate(prompt, 40, **options)[0] for prompt in PROMPTS]


@pytest.fixture
def always_drafting(monkeypatch):
    """A random model seldom repeats itself, so only a step that costs nothing drafts much for it."""
    monkeypatch.setattr(drafting, "WEIGHT_TOKENS", 1e9)
    monkeypatch.setattr(scheduler, "LEAST_CHANCE", 0)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_drafts_leave_transformers_tokens_and_are_the_default_on_cpu_alone(
    compiled_decoder, always_drafting, target
):
    model, artifact = compiled_decoder
    with tensorsmith.load(artifact, target, 1) as engine:
        engine.generate(PROMPTS[5], 30, ignore_eos=True)
        assert bool(engine.stats()["drafted_tokens"]) == (target == "cpu")
        (done,) = engine.generate(PROMPTS[5], 30, ignore_eos=True, prompt_lookup=True)
        assert done.token_ids == source_greedy(model, PROMPTS[5], 30) and engine.stats()["drafted_tokens"]


@pytest.mark.parametrize(
    ("family", "passes"),
    sweep(
        [
            (None, None),
            ("llama", "{page_kv: {block_size: 3, dtype: int8}, quantize: {weights: int4}}"),
            ("llama", "{page_kv: {dtype: fp8}, quantize: {weights: fp16}}"),
            ("gemma2", "{page_kv: {dtype: fp16}}"),
            ("granitemoe", "{quantize: {weights: int8}}"),
        ],
        0,
    ),
)
def test_drafts_change_no_bit_on_cpu(compiled_decoder, always_drafting, tmp_path, family, passes):
    artifact = compiled_decoder[1]
    if family:
        save_decoder(tmp_path / "model", family)
        (tmp_path / "recipe.yaml").write_text(
            f"{{model: {{hf: model}}, passes: {passes}, validate: {{min_cosine: 0.5}},"
            " axes: {sequence: {opt: 8, max: 16}}}"
        )
        artifact = tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out")
    options = {"ignore_eos": True, "logprobs": 3, "cache_prefix": False, "top_k": 2, "seed": 1}
    with tensorsmith.load(artifact, "cpu", 1) as engine:
        for temperature in (0, 1):
            off, on = (
                engine.generate(PROMPTS, 50, temperature=temperature, prompt_lookup=lookup, **options)
                for lookup in (False, True)
            )
            assert on == off
        assert engine.stats()["drafted_tokens"] > engine.stats()["accepted_tokens"] > 0


def test_the_end_token_ends_a_sequence_and_is_not_kept(compiled_decoder):
    model, artifact = compiled_decoder
    end = source_greedy(model, PROMPTS[1], 9)[-1]
    (done,) = reopened(artifact, stop_tokens=[end]).generate(PROMPTS[1])
    assert ([*done.token_ids, end], done.finish_reason) == (source_greedy(model, PROMPTS[1], 64, end), "stop")


def test_text_needs_neither_torch_nor_transformers(compiled_decoder):
    model, artifact = compiled_decoder
    code = """import sys, tensorsmith
engine = tensorsmith.load(sys.argv[1])
prompts = ["The river", engine.chat_prompt([{"role": "user", "content": "mill"}])]
print(ascii([done.text for done in engine.generate(prompts, 9, ignore_eos=True)]))
assert not {"torch", "transformers"} & set(sys.modules)"""
    tokenizer = make_tokenizer()
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "mill"}], add_generation_prompt=True)
    new = [source_greedy(model, ids["input_ids"], 9) for ids in (tokenizer("The river"), chat)]
    ran = python(code, artifact)
    assert (ran.stdout.strip(), ran.stderr) == (
        ascii(tokenizer.batch_decode(new, skip_special_tokens=True)),
        "",
    )


def test_a_graph_without_a_pool_generates_the_same(compiled_decoder, always_drafting, tmp_path):
    model, artifact = compiled_decoder
    source = artifact.parent / "model"
    (tmp_path / "recipe.yaml").write_text(
        f"{{name: bare, model: {{hf: {source}}}, passes: {{page_kv: false}}}}"
    )
    with tensorsmith.load(
        tensorsmith.compile(tmp_path / "recipe.yaml", tmp_path / "out"), threads=1
    ) as engine:
        done = engine.generate(PROMPTS, 7, ignore_eos=True)
        assert [each.token_ids for each in done] == [source_greedy(model, prompt, 7) for prompt in PROMPTS]
        np.testing.assert_allclose(
            engine.logits(TOKENS, prefill=155), source_logits(model, TOKENS), atol=2e-4
        )
        assert engine.stats()["blocks_total"] == 0 < engine.stats()["drafted_tokens"]


def test_misuse_is_refused(compiled_decoder, compiled_tower):
    with tensorsmith.load(compiled_decoder[1]) as engine:
        for call, words in [
            (lambda: engine.generate([[1]], adapters="legal"), "has no adapters"),
            (lambda: engine.logits([1], adapter="legal"), "has no adapters"),
            (lambda: engine.logits([1], prefill=-1), "prefill must"),
            (lambda: engine.run({"input_ids": [[1, VOCABULARY]]}), r"input_ids\[0, 1\] is 331"),
            (lambda: engine.run({"input_ids": [[1] * 161]}), "row 0 of input_ids has 161 tokens"),
            (lambda: engine.run({"input_ids": [[1, 2]], "attention_mask": [[1]]}), "has shape"),
            (lambda: engine.run({"input_ids": [[1]], "attention_mask": [[2]]}), "holds 2"),
            (lambda: engine.run({"input_ids": [[1]], "position_ids": [[2]]}), "unknown input"),
            (lambda: tensorsmith.load(compiled_tower / "artifact").generate("a"), "not a decoder"),
        ]:
            with pytest.raises(tensorsmith.InputError, match=words):
                call()
        session = weakref.ref(engine._executor.session)
        assert len(engine.generate([[1], [3]], 2, adapters=[None, None])) == 2
    assert session() is None
    with pytest.raises(tensorsmith.RunError, match="closed"):
        engine.logits([1])


def test_an_altered_tokenizer_and_a_pool_too_large_are_refused_at_load(compiled_decoder, tmp_path):
    artifact = shutil.copytree(compiled_decoder[1], tmp_path / "copy")
    with pytest.raises(tensorsmith.RunError, match="cannot map a KV pool"):
        reopened(artifact, pool=dataclasses.replace(read_manifest(artifact).decoder.pool, blocks=2**48))
    (artifact / "tokenizer.json").write_text("{}")
    with pytest.raises(tensorsmith.ArtifactError, match=r"tokenizer\.json is cut short or altered"):
        tensorsmith.load(artifact)
