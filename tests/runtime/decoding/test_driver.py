import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorsmith import RunError
from tensorsmith.runtime.decoding import driver
from tests.generation import byte_level_tokenizer, hashed_greedy, hashed_logits, hashing_decoder
from tests.interrupts import interrupting

PROMPTS = [[*range(9), *[n] * n] for n in range(1, 9)]


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    """A lost wake-up must show."""
    monkeypatch.setattr(driver, "NAP_SECONDS", 60)


def hold_next_step(stepper):
    entered, go_on = threading.Event(), threading.Event()
    stepper.before = lambda chunks: (entered.set(), go_on.wait(20))
    return entered, go_on


def test_threads_share_steps_in_a_pool_that_is_too_small(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch, blocks=14)
    stepper.before = lambda chunks: os.sched_yield()

    def call(n):
        prompt = PROMPTS[n % 8]
        if n % 3 == 0:
            return decoder.generate(prompt, 20)[0].token_ids == hashed_greedy(prompt, 20)
        with decoder.stream(prompt, 20) as stream:
            read = [token for piece in itertools.islice(stream, n % 30) for token in piece.token_ids]
        return read == hashed_greedy(prompt, min(n % 30, 20))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert all(threads.map(call, range(90), timeout=40))
    finally:
        sys.setswitchinterval(interval)
    stats = decoder.stats()
    assert stats["blocks_in_use"] == stats["running"] == stats["waiting"] == 0
    assert stats["requests"] == 90 and stats["preemptions"] and stats["cancellations"]


def test_a_seed_gives_the_same_tokens_alone_and_when_preempted(monkeypatch):
    decoder, _ = hashing_decoder(monkeypatch, blocks=12)
    options = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "logprobs": 2}
    together = decoder.generate(PROMPTS, 25, seed=list(range(8)), **options)
    assert decoder.stats()["preemptions"]
    assert together == [decoder.generate(each, 25, seed=n, **options)[0] for n, each in enumerate(PROMPTS)]
    assert together[0] != decoder.generate(PROMPTS[0], 25, seed=1, **options)[0]
    assert len({tuple(done.token_ids) for done in decoder.generate([[1]] * 4, 9, **options)}) == 4


def test_a_stream_that_nobody_reads_stalls_nobody_and_loses_nothing(monkeypatch):
    decoder, _ = hashing_decoder(monkeypatch, blocks=8)
    stream = decoder.stream(PROMPTS[0], 22)
    first = next(stream)
    assert decoder.generate([7] * 25, 7)[0].token_ids == hashed_greedy([7] * 25, 7)
    assert [piece.token_ids[0] for piece in (first, *stream)] == hashed_greedy(PROMPTS[0], 22)


def test_a_dropped_stream_frees_its_blocks(monkeypatch):
    decoder, _ = hashing_decoder(monkeypatch)
    stream = decoder.stream(PROMPTS[0])
    next(stream)
    assert decoder.stats()["blocks_in_use"] == 3
    del stream
    assert [decoder.stats()[key] for key in ("blocks_in_use", "blocks_cached", "cancellations")] == [0, 2, 1]


def test_another_thread_cancels_within_a_step(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    entered, go_on = hold_next_step(stepper)
    stream = decoder.stream(PROMPTS[0])
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(list, stream)
        assert entered.wait(20)
        stream.cancel()
        go_on.set()
        assert reading.result(20)[-1].finish_reason == "cancelled"
    assert stream.completion().token_ids == hashed_greedy(PROMPTS[0], 1)
    assert decoder.stats()["blocks_in_use"] == 0


def test_closing_ends_the_calls_in_flight(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)
    entered, go_on = hold_next_step(stepper)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(decoder.generate, each) for each in PROMPTS[:3]]
        assert entered.wait(20)
        decoder.close()
        go_on.set()
        assert all("closed" in str(call.exception(20)) for call in calls)
    assert decoder.stats()["blocks_in_use"] == 0
    with pytest.raises(RunError, match="closed"):
        decoder.stream([1])


def test_a_failed_step_fails_its_requests_and_no_later_one(monkeypatch):
    decoder, stepper = hashing_decoder(monkeypatch)

    def fail_third(chunks):
        if len(stepper.steps) == 2:
            stepper.steps.append(None)
            raise RunError("no memory")

    stepper.before = fail_third
    stream = decoder.stream([5, 6], 9)
    with pytest.raises(RunError, match="no memory"):
        decoder.generate(PROMPTS, 9)
    assert next(stream).token_ids + next(stream).token_ids == hashed_greedy([5, 6], 2)
    with pytest.raises(RunError, match="no memory"):
        next(stream)
    assert decoder.stats()["blocks_in_use"] == decoder.stats()["waiting"] == 0
    assert decoder.generate(PROMPTS[0], 9)[0].token_ids == hashed_greedy(PROMPTS[0], 9)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_one_request_and_are_not_cached(monkeypatch, bad):
    decoder, stepper = hashing_decoder(monkeypatch)
    stepper.logits_of = lambda found: np.where(
        (np.arange(300) == 77) & (found[0] == 13), bad, hashed_logits(found)
    )
    neighbour = decoder.stream([1], 2)
    with pytest.raises(RunError, match="position 8 are not finite"):
        decoder.generate([13] * 9)
    with pytest.raises(RunError, match="position 0 are not finite"):
        decoder.logits([13] * 9)
    assert neighbour.completion().token_ids == hashed_greedy([1], 2)
    assert decoder.stats()["blocks_free"] == 64


def test_an_interrupt_at_any_line_harms_no_other_request(monkeypatch):
    files = {"tokenizer.json": byte_level_tokenizer().to_str().encode()}
    decoder, _ = hashing_decoder(monkeypatch, blocks=4, block_size=2, text_files=files)
    options = {"max_new_tokens": 4, "temperature": 1.0, "seed": 3, "logprobs": 0, "stop": "zz"}
    (expected,) = decoder.generate([1, 2, 3], **options)
    struck, interrupted = set(), True
    while interrupted:
        neighbour = decoder.stream([1, 2, 3], **options)
        try:
            with interrupting(lambda file: f"{os.sep}decoding{os.sep}" in file, struck):
                decoder.generate([1, 2, 4], 4)
            interrupted = False
        except KeyboardInterrupt:
            pass
        assert neighbour.completion() == expected
        assert decoder.stats()["blocks_in_use"] == decoder.stats()["waiting"] == 0
    assert len(struck) > 400


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mid_step", [False, True])
def test_a_forked_child_generates_or_says_why_not(monkeypatch, mid_step):
    decoder, stepper = hashing_decoder(monkeypatch)
    entered, go_on = hold_next_step(stepper)
    inherited = decoder.stream([4], 5)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(decoder.generate, [9], 2)
        assert entered.wait(20)
        if not mid_step:
            go_on.set(), call.result(20)
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(20)
                with pytest.raises(RunError, match="forked"):
                    inherited.completion()
                assert mid_step or decoder.generate([4], 5)[0].token_ids == hashed_greedy([4], 5)
                decoder.close()
                status = 0
            finally:
                os._exit(status)
        go_on.set()
    assert os.waitpid(child, 0)[1] == 0
    assert inherited.completion().token_ids == hashed_greedy([4], 5)
