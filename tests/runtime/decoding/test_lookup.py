"""Prompt lookup, on a stand-in that mostly repeats itself and whose logits are a hash of the KV slots it reads."""

import gc
import itertools
import os
import random
from collections import deque

import numpy as np
import pytest

from tensorsmith import RunError
from tensorsmith.adapters import BASE, SLOTS
from tensorsmith.decoder import DecoderRecord, PoolRecord
from tensorsmith.runtime.adapters import Store
from tensorsmith.runtime.decoding import decoder as decoding
from tensorsmith.runtime.decoding.lookup import Lookup
from tensorsmith.runtime.executors.tensorrt.parts import unpack
from tests.generation import VOCABULARY, byte_level_tokenizer, executor_with
from tests.interrupts import interrupting
from tests.marked_adapters import mark_in, marked, marked_record

PERIOD = 12
VERSE = list(range(100, 100 + PERIOD))
PROMPT = VERSE * 2
NOISE = np.random.default_rng(0).random(5000, np.float32)
TOKENIZER = byte_level_tokenizer()


def parrot(seen, slips):
    """`seen` has each token with its adapter's mark. The best is `PERIOD` tokens back, but for a share of slips."""
    code = hash(tuple(seen))
    logits = NOISE[code % 4000 :][:VOCABULARY].copy()
    if len(seen) >= PERIOD and code // 4000 % 100 >= 100 * slips:
        logits[seen[-PERIOD][0]] = 9
    return logits


def greedy(prompt, count, slips=0, mark=0):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(parrot([(token, mark) for token in tokens], slips).argmax()))
    return tokens[len(prompt) :]


class Steps:
    def __init__(self, size, slips, depth, slots):
        self.size, self.slips, self.depth, self.slots = size, slips, depth, slots
        self.pool, self.queue, self.shapes, self.logits_of = {}, deque(), [], parrot
        self.abandon = self.queue.clear

    def submit(self, shape, feed):
        self.queue.append((shape, feed))

    def collect(self):
        return self.run(*self.queue.popleft())

    def run(self, shape, feed):
        self.shapes.append(shape)
        inputs = {
            name: each.tolist() for name, each in unpack(shape, feed, adapters=bool(self.slots)).items()
        }
        ids, positions, owners, rows, tables, *_ = inputs.values()

        def address(token, position):
            return tables[owners[token]][position // self.size], position % self.size

        for token, slot in enumerate(inputs.get(SLOTS, [BASE] * len(ids))):
            mark = mark_in(self.slots.weights, self.slots.index, slot) if self.slots else 0
            self.pool[address(token, positions[token])] = ids[token], int(mark)
        seen = [[self.pool[address(row, place)] for place in range(positions[row] + 1)] for row in rows]
        return np.array([self.logits_of(each, self.slips) for each in seen], "f").reshape(-1, VOCABULARY)


def build(blocks=999, size=4, slips=0, depth=1, store=None, context=400, text=False, **record):
    steps = Steps(size, slips, depth, store and store.slots)
    record = DecoderRecord(VOCABULARY, context, pool=PoolRecord("fp32", size, blocks, 1), **record)
    files = {"tokenizer.json": TOKENIZER.to_str().encode()} if text else {}
    return decoding.Decoder(executor_with(steps), record, files, store, prompt_lookup=True), steps


def counts(decoder, *keys):
    return [decoder.stats()[key] for key in keys]


def assert_cache_is_true(decoder, steps):
    for (_, _, tokens), entry in decoder._batcher.scheduler.pool._entries.items():
        assert tuple(steps.pool[entry.block, slot][0] for slot in range(steps.size)) == tokens


@pytest.mark.parametrize(
    ("tokens", "guessed"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([7, 7], [7, 7, 7, 7]),
        ([1, 2, 3, 1], [2, 3, 1, 2]),
        pytest.param([1, 2, 3, 4, 5, 6, 2, 9, 1, 2], [3, 4, 5, 6], id="the longest match"),
        pytest.param([0xD800, 2**21, 5, 6, 0xD800], [2**21, 5, 6, 0xD800], id="ids that are no letters"),
    ],
)
def test_guesses_continue_an_earlier_match(tokens, guessed):
    following = Lookup(growing := [], 99)
    for token in tokens:
        growing.append(token)
        following.follow()
    for lookup in (Lookup(tokens, 99), following):
        assert bool(lookup.follow()) == bool(guessed)
        assert [token for token, _ in itertools.islice(lookup.guesses(), 4)] == guessed


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_gets_the_answers_that_it_gets_without_drafts(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(decoding, "STEP_TOKENS", budget := chance.choice([7, 16, 512]))
    size, slips = chance.choice([1, 3, 4, 16]), chance.choice([0.03, 0.1, 0.3])
    orders = [
        (
            PROMPT[: chance.randint(PERIOD, 2 * PERIOD)],
            chance.randint(1, 50),
            {
                "adapter": chance.choice([None, "a1", "a2"]),
                "temperature": chance.choice([0, 0, 1]),
                "seed": number,
                "logprobs": 2,
                "cache_prefix": chance.random() < 0.8,
                "prompt_lookup": chance.choice([None, None, None, False]) if number else True,
            },
        )
        for number in range(chance.randint(2, 6))
    ]
    (plain, _), (decoder, steps) = (
        build(blocks, size, slips, depth, Store(marked_record(2), {f"a{n}": marked(n) for n in (1, 2)}))
        for blocks, depth in [(999, 1), (chance.choice([80, 110, 900]) // size, chance.choice([1, 1, 2, 3]))]
    )
    expected = [
        plain.stream(prompt, count, **options | {"prompt_lookup": False}).completion()
        for prompt, count, options in orders
    ]
    streams = [decoder.stream(prompt, count, **options) for prompt, count, options in orders]
    with decoder.stream(PROMPT, 40) as cancelled:
        read = [token for piece in itertools.islice(cancelled, 20) for token in piece.token_ids]
    assert read == greedy(PROMPT, 20, slips)
    for stream, done, (prompt, count, options) in zip(streams, expected, orders, strict=True):
        assert [piece.token_ids for piece in stream if piece.token_ids] == [[each] for each in done.token_ids]
        assert stream.completion() == done
        if not options["temperature"]:
            assert done.token_ids == greedy(prompt, count, slips, int((options["adapter"] or "a0")[1]))
    assert_cache_is_true(decoder, steps)
    assert max(shape.tokens for shape in steps.shapes) <= budget
    drafted, accepted, in_use = counts(decoder, "drafted_tokens", "accepted_tokens", "blocks_in_use")
    assert drafted >= accepted > in_use == 0 and counts(plain, "drafted_tokens") == [0]


@pytest.mark.parametrize("count", range(3, PERIOD))
@pytest.mark.parametrize("end", ["max_new_tokens", "context", "pool", "end token", "stop string"])
def test_a_sequence_ends_within_a_draft(end, count):
    verse = TOKENIZER.encode("BCFGHIJKLMOP").ids
    limits = {
        "context": {"context": 2 * PERIOD + count},
        "pool": {"blocks": 2 * PERIOD + count, "size": 1},
        "end token": {"stop_tokens": [verse[count]]},
    }
    decoder, steps = build(text=True, **limits.get(end, {}))
    stop = TOKENIZER.decode(verse[count - 2 : count]) if end == "stop string" else None
    stream = decoder.stream(verse * 2, count if end == "max_new_tokens" else 99, stop=stop, logprobs=0)
    text, done = "".join(piece.text for piece in stream), stream.completion()
    assert done.token_ids == verse[:count] and len(done.logprobs) == len(done.token_seconds) == count
    assert done.text == text == TOKENIZER.decode(verse[: count - 2 * bool(stop)])
    assert done.finish_reason == ("stop" if end in ("end token", "stop string") else "length")
    assert len(steps.shapes) < count and counts(decoder, "generated_tokens", "blocks_in_use") == [count, 0]
    if done.finish_reason == "length":
        assert sum(shape.tokens for shape in steps.shapes) == 2 * PERIOD + count - 1
    assert_cache_is_true(decoder, steps)


def test_accepted_tokens_join_the_prefix_cache_and_rejected_ones_do_not():
    decoder, _ = build(size=2, slips=0.15)
    (done,) = decoder.generate(PROMPT, 41)
    drafted, accepted, cached = counts(decoder, "drafted_tokens", "accepted_tokens", "blocks_cached")
    assert drafted > accepted + 2 and cached == (len(PROMPT) + 40) // 2
    assert counts(decoder, "steps") == [41 - accepted]
    longer = PROMPT + done.token_ids
    assert decoder.generate(longer, 9)[0].token_ids == greedy(longer, 9, 0.15)
    assert counts(decoder, "cached_tokens") == [len(longer) - 1]


def test_a_draft_takes_no_block_from_another_sequence():
    decoder, steps = build(blocks=2 * len(PROMPT) + 7, size=1)
    kept = [decoder.stream(prompt, 9, cache_prefix=False) for prompt in (PROMPT, PROMPT[::-1])]
    next(kept[0]), next(kept[0])
    assert steps.shapes[-1].sequences == 2 < steps.shapes[-1].tokens <= 7
    assert counts(decoder, "preemptions") == [0]
    assert [each.completion().token_ids for each in kept] == [VERSE[:9], VERSE[::-1][:9]]
    assert counts(decoder, "preemptions") == [1]


def test_drafts_grow_while_they_are_right_and_shrink_in_a_crowd():
    longest = []
    for batch in (1, 4, 40):
        decoder, steps = build()
        decoder.generate([PROMPT] * batch, 100 if batch < 40 else 4)
        full = [shape.rows / batch for shape in steps.shapes if shape.sequences == batch]
        longest.append(max(full))
        assert batch > 1 or full[1] < max(full)
    assert longest[0] > longest[1] > longest[2] == 1


def test_drafts_dwindle_where_matches_mislead(monkeypatch):
    def drafted():
        decoder, steps = build()
        # Each token has many earlier matches, and what followed them says nothing.
        steps.logits_of = lambda seen, _: np.where(np.arange(VOCABULARY) < 9, parrot(seen, 1), 0)
        decoder.generate([1], 300)
        return decoder.stats()["drafted_tokens"]

    learning = drafted()
    monkeypatch.setattr("tensorsmith.runtime.decoding.lookup.LEARNING_RATE", 0)
    assert learning < drafted() / 3


def test_only_a_row_that_is_used_must_be_finite():
    decoder, steps = build()
    steps.logits_of = lambda seen, slips: parrot(seen, slips) * (np.nan if len(seen) == 27 else 1)
    stream = decoder.stream(PROMPT)
    assert [next(stream).token_ids for _ in range(3)] == [[100], [101], [102]] and len(steps.shapes) == 2
    with pytest.raises(RunError, match="position 26 are not finite"):
        next(stream)
    assert counts(decoder, "blocks_free") == [999]

    def turn_off(seen, _):
        """It leaves the verse after one token, and breaks on the draft that keeps to it."""
        return np.eye(VOCABULARY)[100 if len(seen) == 24 else 7] * (np.nan if seen[-1][0] == 101 else 1)

    steps.logits_of = turn_off
    assert decoder.generate(PROMPT, 4)[0].token_ids == [100, 7, 7, 7] and steps.shapes[3].rows > 1


def test_an_interrupt_at_any_line_of_a_draft_harms_no_other_request():
    decoder, steps = build(blocks=16, slips=0.1)
    gc.collect()
    files = tuple(f"decoding{os.sep}{name}.py" for name in ("lookup", "drafting", "requests", "scheduler"))
    struck, interrupted, expected = set(), True, greedy(PROMPT, 12, 0.1)
    while interrupted:
        neighbour = decoder.stream(PROMPT, 12)
        next(neighbour)
        try:
            with interrupting(lambda file: file.endswith(files), struck):
                neighbour._driver.wait(neighbour._request)
            interrupted = False
        except KeyboardInterrupt:
            pass
        assert neighbour.completion().token_ids == expected
        assert_cache_is_true(decoder, steps)
    assert {"settle", "_draft", "follow", "accept"} <= {line[0].co_name for line, _ in struck}
