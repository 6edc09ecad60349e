import threading
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest

from tensorsmith.errors import RunError
from tensorsmith.runtime.decoding import pump
from tensorsmith.runtime.decoding.tokenizer import Tokenizer
from tests.generation import (
    byte_level_tokenizer,
    hashed_greedy,
    hashed_logits,
    hashing_decoder,
    sentencepiece_tokenizer,
)


def pumps():
    return [each for each in threading.enumerate() if each.name == "tensorsmith pump"]


class Reader:
    """Stands for an event loop. No step runs until it reads."""

    def __init__(self, decoder, stepper, prompts, count, every_token=True):
        self.posts, self.errors, self.wakes = SimpleQueue(), [], 0
        self.reading = threading.Event()
        stepper.before = lambda chunks: self.reading.wait(30)
        self.streams = [decoder.stream(prompt, count) for prompt in prompts]
        self.pieces = {stream: [] for stream in self.streams}
        for stream in self.streams:
            stream.follow(self.posts.put, partial(self.hear, stream), every_token=every_token)

    def hear(self, stream, error):
        self.errors += [error] if error else []
        while stream.ready and not error:
            self.pieces[stream].append(next(stream))

    def read(self):
        threads = pumps()
        self.reading.set()
        for thread in threads:
            thread.join(30)
        assert not pumps()
        while not self.posts.empty():
            self.wakes += 1
            self.posts.get()()
        return [[token for piece in each for token in piece.token_ids] for each in self.pieces.values()]


def test_one_thread_serves_all_with_one_wake_up_a_step_and_ends(monkeypatch):
    monkeypatch.setattr(pump, "GATHER_SECONDS", 0)
    decoder, stepper = hashing_decoder(monkeypatch, blocks=40)
    prompts = [[n, 5] for n in range(60)]
    for _ in range(2):
        before = len(stepper.steps)
        reader = Reader(decoder, stepper, prompts, 9)
        assert len(pumps()) == 1
        assert reader.read() == [hashed_greedy(prompt, 9) for prompt in prompts]
        assert reader.wakes == len(stepper.steps) - before


@pytest.mark.parametrize(("gather", "every_token"), [(1000, True), (0, False)])
def test_only_the_first_token_and_the_end_never_wait(monkeypatch, gather, every_token):
    monkeypatch.setattr(pump, "GATHER_SECONDS", gather)
    monkeypatch.setattr(pump, "SECONDS_A_FOLLOWER", gather)
    reader = Reader(*hashing_decoder(monkeypatch), [[1, 2]], 20, every_token)
    assert reader.read() == [hashed_greedy([1, 2], 20)] and reader.wakes == 2


def test_a_caller_that_waits_runs_beside_it(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    reader = Reader(decoder, stepper, [[1], [2]], 50)
    reader.reading.set()
    np.testing.assert_array_equal(decoder.logits([3, 4, 5], prefill=1)[-1], hashed_logits([3, 4, 5]))
    assert reader.read() == [hashed_greedy([1], 50), hashed_greedy([2], 50)]


def test_closing_fails_its_streams_and_ends_it(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    reader = Reader(decoder, stepper, [[1]], 150)
    decoder.close()
    with pytest.raises(RunError, match="closed"):
        reader.read()


def test_an_unforeseen_error_reaches_every_follower_and_frees_the_blocks(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    stepper.logits_of = lambda tokens: 1 / 0
    reader = Reader(decoder, stepper, [[1], [2]], 5)
    assert reader.read() == [[], []] and list(map(type, reader.errors)) == [ZeroDivisionError] * 2
    assert decoder.stats()["blocks_in_use"] == decoder.requests == 0


def test_a_reader_whose_loop_has_closed_is_cancelled(monkeypatch):
    def closed(call):
        raise RuntimeError("Event loop is closed")

    stream = hashing_decoder(monkeypatch)[0].stream([1], 150)
    stream.follow(closed, print)
    for thread in pumps():
        thread.join(30)
    assert stream.completion().finish_reason == "cancelled"


@pytest.mark.parametrize(("make", "space"), [(byte_level_tokenizer, ""), (sentencepiece_tokenizer, " ")])
def test_the_spellings_of_tokens_join_to_their_text(make, space):
    tokenizer, text = Tokenizer(make().to_str().encode()), "the a日本 \ufffd 🙂\n\xad and  the end"
    spelt = b"".join(map(tokenizer.spelling, tokenizer.encode(text, framed=False)))
    assert spelt.decode() == space + text
    assert (tokenizer.spelling(2), tokenizer.spelling(299)) == (b"</s>", None)
