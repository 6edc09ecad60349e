import hypothesis.strategies as st
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tensorsmith.adapters import BASE
from tensorsmith.runtime.adapters import Store
from tensorsmith.runtime.decoding.counters import Counters
from tensorsmith.runtime.decoding.pool import BlockPool
from tensorsmith.runtime.decoding.scheduler import Scheduler
from tensorsmith.runtime.decoding.sequence import TokenSequence
from tests.marked_adapters import mark_in, marked, marked_record


class Bench:
    """A scheduler, and slots that hold what KV depends on: the namespace, the adapter and every token so far."""

    def __init__(self, blocks, size, budget, resident=1):
        self.store = Store(marked_record(resident), {name: marked(n) for n, name in enumerate("abc", 1)})
        self.pool, self.counters, self.budget = BlockPool(blocks, size), Counters(), budget
        self.scheduler = Scheduler(self.pool, self.counters, budget, resident)
        self.slots, self.ends = {}, {}

    def add(self, tokens, new=1, namespace="", wanted=None, adapter=None):
        sequence = TokenSequence(
            list(tokens),
            len(tokens) - 1 if wanted is None else wanted,
            namespace,
            adapter and self.store.get(adapter),
        )
        self.ends[sequence] = len(tokens) + new
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence, spoiled=False):
        self.scheduler.remove(sequence, spoiled=spoiled)
        del self.ends[sequence]

    def step(self):
        chunks, size = self.scheduler.plan(), self.pool.block_size
        assert 0 < sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget
        assert [chunk.sequence for chunk in chunks] == self.scheduler.running
        offered = {entry.block for entry in self.pool._entries.values()}
        slots, adapters = self.store.slots, [each.adapter for each in self.scheduler.running if each.adapter]
        slot_of = dict(zip(adapters, slots.place(adapters), strict=True))
        for chunk in chunks:
            sequence = chunk.sequence
            mark = mark_in(slots.weights, slots.index, slot_of.get(sequence.adapter, BASE))
            assert mark == (sequence.adapter.packed.data[0] if sequence.adapter else 0)
            assert chunk.start < chunk.stop and chunk.start <= sequence.wanted
            assert len(sequence.blocks) == -(-chunk.stop // size)
            for position in range(chunk.stop):
                block = sequence.blocks[position // size]
                content = sequence.namespace, mark, sequence.tokens[: position + 1]
                if position >= chunk.start:
                    assert self.pool.holders[block] == 1 and block not in offered
                    self.slots[block, position % size] = content
                assert self.slots[block, position % size] == content
        self.scheduler.commit(chunks)
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.wanted += chunk.rows
            if sequence.wanted == len(sequence.tokens):
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.ends[sequence]:
                    self.remove(sequence)
        return [(chunk.start, chunk.stop) for chunk in chunks]

    def finish(self):
        # The oldest sequence gains a token in each step, and is never set back.
        for _ in range(sum(self.ends.values())):
            if self.ends:
                self.step()
        assert not self.ends and not self.pool.holders


class Traffic(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(2, 9),
        size=st.integers(1, 4),
        budget=st.sampled_from([1, 5, 8, 30]),
        resident=st.integers(1, 2),
    )
    def start(self, blocks, size, budget, resident):
        self.bench, self.marks = Bench(blocks, size, budget, resident), 3

    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        new=st.integers(1, 20),
        namespace=st.sampled_from(["", "", "adapter", None]),
        every_row=st.booleans(),
        adapter=st.sampled_from([None, None, *"abc"]),
        copies=st.integers(1, 3),
    )
    def arrive(self, tokens, new, namespace, every_row, adapter, copies):
        room = self.bench.pool.blocks * self.bench.pool.block_size
        tokens = tokens[: room - 1]
        for _ in range(copies):
            self.bench.add(tokens, min(new, room - len(tokens)), namespace, 0 if every_row else None, adapter)

    @rule(name=st.sampled_from("abc"))
    def replace(self, name):
        self.marks += 1
        self.bench.store.register(self.bench.store.version(name, marked(self.marks)))

    @precondition(lambda self: self.bench.ends)
    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            if self.bench.ends:
                self.bench.step()

    @precondition(lambda self: self.bench.ends)
    @rule(data=st.data(), spoiled=st.booleans())
    def cancel(self, data, spoiled):
        live = list(self.bench.ends)
        self.bench.remove(live[data.draw(st.integers(0, len(live) - 1))], spoiled)

    @invariant()
    def each_block_is_in_one_place(self):
        pool = self.bench.pool
        held = [block for sequence in self.bench.ends for block in sequence.blocks]
        assert pool.holders == {block: held.count(block) for block in held}
        assert sorted([*pool.holders, *pool.idle, *pool._freed]) == list(range(pool._touched))
        assert pool._touched <= pool.blocks and pool.idle.keys() <= pool._keys.keys()
        assert not pool._keys.keys() & set(pool._freed) and len(pool._keys) == len(pool._entries)

    def teardown(self):
        if hasattr(self, "bench"):
            self.bench.finish()
            slots = self.bench.store.slots
            self.bench.store.close()
            assert not slots.tenants()
            SEEN.append(self.bench.counters)


SEEN = []


def test_any_traffic_ends_without_a_leak_a_shared_write_or_a_wrong_read():
    Traffic.TestCase.settings = settings(max_examples=120, stateful_step_count=25)
    Traffic.TestCase().runTest()
    assert sum(each.preemptions > 0 and each.cached_tokens > 0 for each in SEEN) > 10


def test_a_sequence_that_waits_for_a_slot_is_not_passed():
    bench = Bench(100, 4, 64, resident=1)
    sequences = [bench.add([n], adapter=name) for n, name in enumerate("aaba")]
    bench.step()
    assert list(bench.ends) == sequences[2:]
    bench.step()
    assert list(bench.ends) == sequences[3:]


def test_a_long_prompt_is_chunked_beside_decodes():
    bench = Bench(100, 4, 10)
    bench.add([1, 2], new=9), bench.add([3], new=9), bench.step()
    bench.add(range(20))
    assert [bench.step() for _ in range(3)] == [
        [(2, 3), (1, 2), (0, 8)],
        [(3, 4), (2, 3), (8, 16)],
        [(4, 5), (3, 4), (16, 20)],
    ]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    bench = Bench(100, 4, 64)
    for last in (50, 51, 52):
        bench.add([*range(9), last], new=3)
    bench.add([7, 7, 7, 7, 7], new=3)
    assert bench.step() == [(0, 10), (0, 5)]
    assert bench.step() == [(10, 11), (5, 6), (8, 10), (8, 10)]
    assert len(bench.pool.holders) == 2 + 3 + 2


def test_a_prefix_is_its_namespace_and_all_its_tokens():
    bench = Bench(100, 2, 64)
    bench.add([1, 2, 3, 4, 5]), bench.finish()
    # -1 and -2 have the same hash.
    for tokens, namespace, start in [
        ([1, 2, 3, 4, 9], "", 4),
        ([1, 2, 3, 4], "", 2),
        ([1, 2, 3, 4, 5], "adapter", 0),
        ([1, 2, 3, 4, 5], None, 0),
        ([3, 4, 5], "", 0),
        ([-1, 0, 0], "", 0),
        ([-2, 0, 0], "", 0),
    ]:
        bench.add(tokens, namespace=namespace)
        assert bench.step() == [(start, len(tokens))]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    bench = Bench(5, 2, 64)
    for tokens in ([1, 1, 1, 1, 0], [2, 2, 2, 2, 0], [1, 1, 1, 1, 0], [3, 3, 0]):
        bench.add(tokens), bench.finish()
    bench.add([1, 1, 1, 1, 0])
    assert bench.step() == [(4, 5)]
    bench.add([2, 2, 2, 2, 0])
    assert bench.step() == [(2, 5)]


def test_freed_blocks_are_used_before_untouched_ones_and_waste_is_counted():
    bench = Bench(1000, 4, 64)
    for _ in range(5):
        bench.add(range(7), new=2, namespace=None), bench.finish()
    assert {block for block, _ in bench.slots} == {0, 1}
    assert (bench.counters.blocks_peak, round(bench.counters.kv_waste, 9)) == (2, (1 / 8 + 0) / 2)
