import json

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

from tensorsmith import ArtifactError, InputError, RunError
from tensorsmith.runtime.decoding.tokenizer import BROKEN, Tokenizer
from tensorsmith.runtime.decoding.transcript import Transcript
from tests.generation import VOCABULARY, byte_level_tokenizer, hashing_decoder, sentencepiece_tokenizer

BYTES, PIECES = byte_level_tokenizer(), sentencepiece_tokenizer()
OURS = {source: Tokenizer(source.to_str().encode()) for source in (BYTES, PIECES)}
TEXTS = st.lists(st.sampled_from([*"a \n日本é🙂x", "the", " end", "END"]), max_size=12).map("".join)


def pieces(source, prompt, tokens, stop=()):
    transcript = Transcript(OURS[source], prompt, stop)
    return [*map(transcript.push, tokens), transcript.finish()]


@given(st.sampled_from([BYTES, PIECES]), TEXTS, st.integers(0, 9))
def test_the_prompt_and_its_pieces_make_the_text_in_whole_characters(source, text, cut):
    ids = source.encode(text).ids
    while BROKEN in source.decode(ids[:cut]):
        cut += 1
    assert source.decode(ids[:cut]) + "".join(pieces(source, ids[:cut], ids[cut:])) == text


@given(st.lists(st.integers(0, VOCABULARY - 1), max_size=30))
def test_any_ids_give_the_tokenizers_own_text(ids):
    assert "".join(pieces(BYTES, [50], ids)) == BYTES.decode(ids)


def test_a_character_comes_with_its_last_byte_and_survives_a_bad_byte_after_it():
    ids = [3 + byte for byte in "日本".encode()]
    assert pieces(PIECES, [1], ids[:5]) == ["", "", "日", "", "", 2 * BROKEN]
    the = PIECES.token_to_id("▁the")
    assert "".join(pieces(PIECES, [the], [*ids[:4], the, 2, 299, the])) == f"日{BROKEN} the the"


def test_a_space_is_kept_after_a_prompt_that_ends_in_a_broken_character():
    for prompt in (PIECES.encode(f"a{BROKEN}").ids, PIECES.encode("a日").ids[:-1]):
        assert "".join(pieces(PIECES, prompt, [PIECES.token_to_id("▁the")])) == " the"


def test_a_tokenizer_that_panics_fails_one_call(monkeypatch):
    content = json.loads(PIECES.to_str())
    with pytest.raises(ArtifactError, match="cannot read"):
        normalizer = {"type": "Precompiled", "precompiled_charsmap": "AAAA"}
        Tokenizer(json.dumps(content | {"normalizer": normalizer}).encode())
    # The library cannot strip both ends of a lone space, or add a start token that it was not given.
    content["decoder"]["decoders"][-1]["stop"] = 1
    content["post_processor"]["special_tokens"] = {}
    decoder, stepper = hashing_decoder(
        monkeypatch, text_files={"tokenizer.json": json.dumps(content).encode()}
    )
    space, the = PIECES.token_to_id("▁"), PIECES.token_to_id("▁the")
    stepper.logits_of = lambda found: np.eye(VOCABULARY)[the]
    neighbour = decoder.stream([the], 2, stop="x")
    with pytest.raises(InputError, match="cannot encode"):
        decoder.generate("a")
    for stop in (None, "x"):
        with pytest.raises(RunError, match="cannot decode"):
            decoder.generate([space], 2, stop=stop)
    assert neighbour.completion().text == decoder.generate([the], 2)[0].text == " the the"
    assert decoder.stats()["blocks_in_use"] == 0


@given(st.sampled_from([BYTES, PIECES]), TEXTS, st.lists(TEXTS.map(lambda text: text[:3] or "x"), max_size=3))
def test_no_part_of_a_stop_string_is_shown_and_nothing_else_is_held(source, text, stop):
    ids = source.encode(text).ids
    so_far, shown, expected = "", "", text
    for plain, piece in zip(pieces(source, [1], ids), pieces(source, [1], ids, stop), strict=True):
        so_far, shown = so_far + plain, shown + piece
        if found := [so_far.index(each) for each in stop if each in so_far]:
            expected = so_far[: min(found)]
            break
        assert shown == so_far or any(each.startswith(so_far[len(shown) :]) for each in stop)
    assert "".join(pieces(source, [1], ids, stop)) == expected


@pytest.mark.parametrize(
    ("options", "text", "tokens", "reason"),
    [
        ({}, " the日 a band", 9, "stop"),
        ({"ignore_eos": True}, " the日 a band the", 11, "length"),
        ({"ignore_eos": True, "stop": "</s>"}, " the日 a band", 9, "stop"),
        ({"stop": "日 a"}, " the", 5, "stop"),
        ({"stop": ["and", "zz", " the end"]}, " the日 a b", 9, "stop"),
        ({"stop": "band!"}, " the日 a band", 9, "stop"),
        ({"max_new_tokens": 3}, " the" + 2 * BROKEN, 3, "length"),
        ({"max_new_tokens": 0}, "", 0, "length"),
    ],
)
def test_a_stream_and_a_completion_agree(monkeypatch, options, text, tokens, reason):
    files = {"tokenizer.json": PIECES.to_str().encode()}
    decoder, stepper = hashing_decoder(monkeypatch, text_files=files, stop_tokens=[2])
    script = [*PIECES.encode("a the日 a band").ids, 2, PIECES.token_to_id("▁the")]
    stepper.logits_of = lambda found: 9 * np.eye(VOCABULARY)[script[len(found)]]
    options = {"max_new_tokens": 11, "logprobs": 1} | options
    (done,) = decoder.generate("a", **options)
    assert (done.text, done.token_ids, done.finish_reason) == (text, script[2 : 2 + tokens], reason)
    assert done.logprobs == pytest.approx([-np.log1p(299 / np.exp(9))] * tokens, abs=1e-5)
    stream = decoder.stream("a", **options)
    read = list(stream)
    assert "".join(piece.text for piece in read) == text and stream.completion() == done
    assert [token for piece in read for token in piece.token_ids] == done.token_ids
    assert [top for piece in read for top in piece.top_logprobs] == done.top_logprobs
    assert [piece.finish_reason for piece in read] == [None] * (len(read) - 1) + [reason]
