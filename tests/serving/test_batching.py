import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorsmith.serving.batching import Batcher
from tensorsmith.serving.calls import Shed
from tensorsmith.serving.gate import Gate
from tensorsmith.serving.joining import Joiner
from tensorsmith.signature import Axis, Signature, TensorSpec

SPECS = (TensorSpec("x", "int64", ("batch",), 0),)
JOINER = Joiner(Signature(SPECS, SPECS, {"batch": Axis(1, 1, 8)}, independent_rows=True))


def test_requests_that_arrive_while_the_engine_is_busy_go_in_together():
    batches, go = [], threading.Event()

    def run(requests):
        batches.append([each.batch["x"].item() for each in requests])
        go.wait(60)
        return [each.batch for each in requests]

    async def main(threads):
        batcher, now = Batcher(JOINER, run, threads, 1, never_blocks=False), asyncio.get_running_loop().time()

        def submit(number, seconds=60):
            return batcher.submit(JOINER.admit({"x": np.array([number])}), now + seconds)

        running = submit(0, 0.2)
        await asyncio.sleep(0)
        late, left, *waiting = submit(1, 0.2), submit(2), submit(3), submit(4)
        left.cancel()
        assert [each.status for each in await asyncio.gather(running, late, return_exceptions=True)] == [
            504,
            503,
        ]
        assert batcher.waiting == 2
        go.set()
        assert [(await each)["x"].item() for each in waiting] == [3, 4]

    with ThreadPoolExecutor(1) as threads:
        asyncio.run(main(threads))
    assert batches == [[0], [3, 4]]


def test_a_request_is_shed_while_it_could_still_run_and_one_that_starts_keeps_all_its_time():
    turns = threading.Semaphore(0)

    def run(requests):
        turns.acquire(timeout=60)
        return [each.batch for each in requests]

    async def main(threads):
        loop, clock = asyncio.get_running_loop(), [0]
        loop.time = lambda: clock[0]
        batcher = Batcher(JOINER, run, threads, 1, never_blocks=False)

        async def submit(deadline):
            outcome = batcher.submit(JOINER.admit({"x": np.array([deadline])}), deadline)
            await asyncio.sleep(0)
            return outcome

        first, hurried, patient = await submit(1000), await submit(100), await submit(200)
        clock[0] = 51
        with pytest.raises(Shed):
            await hurried
        turns.release()
        await first
        clock[0] = 199
        turns.release()
        assert (await patient)["x"].item() == 200

    with ThreadPoolExecutor(1) as threads:
        asyncio.run(main(threads))


def test_the_gate_sheds_past_its_queue_and_loses_no_place():
    async def main():
        gate, later = Gate(1, 3, 100), asyncio.get_running_loop().time() + 60
        await gate.enter(later)
        with pytest.raises(Shed, match="deadline"):
            await gate.enter(later - 60)
        leaves_early, leaves_late, stays = (asyncio.create_task(gate.enter(later)) for _ in range(3))
        await asyncio.sleep(0)
        with pytest.raises(Shed, match="more requests"):
            await gate.enter(later)
        leaves_early.cancel(), gate.leave(), leaves_late.cancel()
        await stays
        gate.leave()
        assert (gate.inside, gate.waiting) == (0, 0)
        gate.hold(150)
        with pytest.raises(Shed, match="bodies"):
            gate.hold(1)

    asyncio.run(main())
