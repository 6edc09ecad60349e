import numpy as np
import pytest

from tensorsmith import InputError
from tensorsmith.runtime.decoding.timing import measure_generation
from tests.generation import hashed_greedy, hashed_logits, hashing_decoder, sentencepiece_tokenizer

FILES = {"tokenizer.json": sentencepiece_tokenizer().to_str().encode()}


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "prompt 1 is empty"),
        ("", {}, "prompt 1 is empty"),
        ([1, 300], {}, "token 300.*position 1. Valid ids are 0 to 299"),
        (np.array([-1]), {}, "token -1"),
        ([1, 2**70], {}, "outside the vocabulary"),
        (np.ones(2), {}, r"1.0 \(float\)"),
        ([True], {}, "bool"),
        ([[1]], {}, "not a token id"),
        (b"a", {}, "string or a list"),
        (None, {}, "string or a list"),
        ("a\ud800", {}, "lone surrogate"),
        pytest.param("a" * 10**6, {}, "far more than the context", id="huge"),
        ([1] * 51, {}, "51 tokens, and the context holds 50, since its RoPE changes"),
        ([1] * 41, {}, "41 tokens, and the KV pool holds 40"),
        ([1], {"max_new_tokens": [3, -1]}, "max_new_tokens must"),
        ([1], {"max_new_tokens": 2.5}, "max_new_tokens must"),
        ([1], {"max_new_tokens": [3]}, "1 values for 2 prompts"),
        *(([1], {"temperature": bad}, "temperature must") for bad in (-1, np.nan, np.inf, "1", None)),
        *(([1], {"top_p": bad}, "top_p must") for bad in (0, 1.5, np.nan)),
        *(([1], {"top_k": bad}, "top_k must") for bad in (-1, 0.5)),
        *(([1], {"stop": bad}, "stop ") for bad in ("", [3], 3, "\udc00", ["a"] * 999)),
        ([1], {"seed": "7"}, "seed must"),
        ([1], {"logprobs": 301}, "logprobs must"),
        ([1], {"ignore_eos": "no"}, "ignore_eos must"),
        ([1], {"prompt_lookup": "off"}, "prompt_lookup must"),
        ([1], {"top_n": 3}, "no option 'top_n'"),
    ],
)
def test_bad_input_is_refused_before_any_prompt_starts(monkeypatch, prompt, options, words):
    decoder, stepper = hashing_decoder(
        monkeypatch, blocks=10, text_files=FILES, context=50, context_reason="its RoPE changes"
    )
    with pytest.raises(InputError, match=words):
        decoder.generate([[1, 2], prompt], **options)
    assert not stepper.steps and decoder.stats()["waiting"] == decoder.stats()["requests"] == 0


def test_a_model_without_a_tokenizer_takes_ids_in_any_form(monkeypatch):
    decoder, _ = hashing_decoder(monkeypatch)
    prompt = [5, 6]
    for prompts in (prompt, [prompt], (5, np.int32(6)), np.array(prompt), np.uint8([prompt]), iter([prompt])):
        (done,) = decoder.generate(prompts, np.int64(3))
        assert (done.token_ids, done.text, done.logprobs) == (hashed_greedy([5, 6], 3), "", None)
    assert decoder.generate([]) == []
    for call in (lambda: decoder.generate("a"), lambda: decoder.generate([1], stop="a")):
        with pytest.raises(InputError, match="tokenizer"):
            call()


@pytest.mark.parametrize("limit", [{"context": 20}, {"blocks": 5}])
def test_the_end_of_the_context_or_the_pool_is_a_length(monkeypatch, limit):
    decoder, _ = hashing_decoder(monkeypatch, **limit)
    prompts = [[n] * n for n in (1, 7, 19, 20)]
    for prompt, done in zip(prompts, decoder.generate(prompts, 10**12), strict=True):
        assert (done.token_ids, done.finish_reason) == (hashed_greedy(prompt, 20 - len(prompt)), "length")
    assert len(decoder.logits(prompts[-1])) == 20


def test_logits_have_every_row_though_the_prefix_is_cached(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    tokens = list(range(21))
    decoder.generate(tokens, 1), decoder.generate(tokens, 1)
    logits = decoder.logits(tokens, prefill=19)
    np.testing.assert_array_equal(logits, [hashed_logits(tokens[: n + 1]) for n in range(21)])
    generating, cached = [(0, 16, 0), (16, 21, 1)], [(20, 21, 1)]
    scoring = [(0, 16, 16), (16, 19, 3), (19, 20, 1), (20, 21, 1)]
    assert [chunk for (chunk,) in stepper.steps] == generating + cached + scoring
    counted = {"requests": 3, "prompt_tokens": 63, "generated_tokens": 2, "cached_tokens": 20, "steps": 7}
    assert decoder.stats().items() >= counted.items()


def test_timing_fits_the_pool_and_counts_each_token_once(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch, blocks=20)
    monkeypatch.setattr("time.perf_counter", lambda: len(stepper.steps) / 100)
    timing = measure_generation(decoder, 8, 16, 8, seconds=0)
    assert (timing.batch, timing.prompt_tokens, timing.new_tokens) == (3, 16, 8)
    assert timing.first_token.p50_ms == pytest.approx(30)
    assert timing.prefill_tokens_per_second == pytest.approx(1600)
    # Two of the three had begun to decode when the last was prefilled.
    assert timing.decode_tokens_per_second == pytest.approx((4 + 6 + 7) / 0.07)
    assert decoder.stats()["blocks_cached"] == decoder.stats()["preemptions"] == 0
    capped = measure_generation(decoder, 2, 500, 500, seconds=0)
    assert (capped.batch, capped.prompt_tokens, capped.new_tokens) == (1, 40, 40)
