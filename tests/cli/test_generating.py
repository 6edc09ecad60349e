import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

import tensorsmith
from tensorsmith.artifact.manifest import read_manifest
from tensorsmith.runtime.decoding import Stream
from tensorsmith.runtime.decoding.lookup import Lookup


@pytest.fixture
def tiny(compiled_decoder):
    with tensorsmith.load(compiled_decoder[1], threads=1) as engine:
        yield compiled_decoder[1], engine


def test_prompts_are_printed_in_order(command, tiny):
    folder, engine = tiny
    done = engine.generate(["The river", "é"], 12, temperature=0.8, top_k=30, top_p=0.9, seed=5, stop="e")
    options = ["-n", 12, "--temperature", 0.8, "--top-k", 30, "--top-p", 0.9, "--seed", 5, "--stop", "e"]
    assert command("generate", folder, "The river", "é", *options).out == "".join(
        f"{each.text}\n" for each in done
    )


@pytest.mark.parametrize("switch", [[], ["--prompt-lookup"], ["--no-prompt-lookup"]])
def test_prompt_lookup_has_a_switch(command, tiny, monkeypatch, switch):
    monkeypatch.setattr(Lookup, "follow", follow := Mock(return_value=0))
    assert command("generate", tiny[0], "The river", "-n", 3, "--ignore-eos", *switch).out
    assert follow.called == (switch != ["--no-prompt-lookup"])


def test_chat_ids_and_log_probabilities(command, tiny):
    folder, engine = tiny
    ids = engine.chat_prompt([{"role": "system", "content": "Be brief"}, {"role": "user", "content": "mill"}])
    (done,) = engine.generate(ids, 5, ignore_eos=True, logprobs=2)
    options = ["-n", 5, "--ignore-eos", "--logprobs", 2]
    for prompt in (["mill", "--chat", "--system", "Be brief"], [ids, "--ids"]):
        (shown,) = json.loads(command("generate", folder, *prompt, *options, "--json").out)
        assert (shown["token_ids"], shown["text"], shown["finish_reason"]) == (
            done.token_ids,
            done.text,
            "length",
        )
        assert shown["logprobs"] == pytest.approx(done.logprobs, abs=1e-4)
    last = command("generate", folder, ids, "--ids", *options).out.splitlines()[-1].split("\t")
    assert (int(last[0]), float(last[1]), len(last)) == (
        done.token_ids[-1],
        pytest.approx(done.logprobs[-1], abs=1e-3),
        4,
    )


def test_a_model_without_a_tokenizer_takes_and_prints_ids(command, tiny, tmp_path):
    folder, engine = tiny
    manifest = read_manifest(bare := shutil.copytree(folder, tmp_path / "bare"))
    manifest.decoder.text_files.clear()
    (bare / "manifest.json").write_text(json.dumps(manifest.to_json()))
    (done,) = engine.generate([7, 8], 4)
    assert command("generate", bare, "7,8", "--ids", "-n", 4).out == " ".join(map(str, done.token_ids)) + "\n"
    assert "Pass --ids" in command("generate", bare, "7,8", status=2).err


def test_mistakes_print_no_text(command, tiny, artifact):
    for arguments, words in [
        (["generate", tiny[0], "a", ""], "prompt 1 is empty"),
        (["generate", tiny[0], "", "--chat"], "is empty"),
        (["generate", tiny[0], "1,2.5", "--ids"], "'2.5'"),
        (["generate", tiny[0], "1 999", "--ids"], "outside the vocabulary"),
        (["generate", tiny[0], "1", "--ids", "--chat"], "takes text"),
        (["generate", tiny[0], "a", "--temperature", "nan"], "temperature must"),
        (["generate", artifact, "a"], "not a decoder"),
        (["bench", artifact, "--new-tokens", 3], "not a decoder"),
        (["bench", tiny[0], "--input", "x.npz"], "random prompts"),
    ]:
        printed = command(*arguments, status=2)
        assert words in printed.err and not printed.out


def test_a_closed_pipe_and_an_interrupt_end_quietly(command, tiny, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "tensorsmith", "generate", tiny[0], "a"]
    ran = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (ran.returncode, ran.stderr) == (0, b"")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Stream, "_next_piece", interrupt)
    assert not command("generate", tiny[0], "a", status=130).err.strip()


def test_bench_inspect_and_run(command, tiny):
    folder, engine = tiny
    shown = json.loads(
        command("bench", folder, "--axis", "batch=4", "--new-tokens", 9, "--seconds", 0, "--json").out
    )
    assert [shown[key] for key in ("batch", "prompt_tokens", "new_tokens", "capped")] == [2, 64, 9, True]
    assert 0 < shown["first_token"]["p50_ms"] <= shown["first_token"]["p99_ms"]
    assert min(shown["prefill_tokens_per_second"], shown["decode_tokens_per_second"]) > 0
    assert "First token" in command("bench", folder, "--seconds", 0, "--threads", 1).out
    shown = command("inspect", folder).out
    assert all(words in shown for words in ("256 tokens", "20 blocks of 8", "with a chat template"))
    np.savez("in.npz", input_ids=[[0, 4, 5]], attention_mask=[[0, 1, 1]])
    command("run", folder, "-i", "in.npz", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["logits"][0, 1:], engine.logits([4, 5]), atol=1e-5)
