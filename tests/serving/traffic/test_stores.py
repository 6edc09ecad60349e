import asyncio
import itertools
import time

import numpy as np
import pytest

from tensorsmith.serving.calls import Refusal
from tensorsmith.serving.traffic.breaker import Breaker, Policy
from tensorsmith.serving.traffic.redis_store import NOT_A_STRING, RedisStore, connection_to
from tensorsmith.serving.traffic.results import pack, unpack
from tensorsmith.serving.traffic.stores import ENTRY_BYTES, LocalStore, StoreDownError, key_of
from tests.redis_servers import run_redis


def test_no_text_makes_two_keys_collide():
    texts = [None, "a", ":", "a:", ":a", "%3A", "%", "a%3A", "é", "e\u0301", "\ud800", "\0", "None", "*", " "]
    parts = list(itertools.product(texts, repeat=3))
    assert len({key_of(*each) for each in parts}) == len(parts)
    assert key_of("ranker", "features", "ann:7", None, "v2") == "tensorsmith:ranker:features:ann%3A7::v2"


def test_an_expiry_slides_only_when_it_is_renewed():
    now = [0]
    store = LocalStore(1 << 20, lambda: now[0])

    async def read_at(time, key, renew=None):
        now[0] = time
        return await store.get(key, renew)

    async def main():
        await store.put("fixed", b"1", 10), await store.put("sliding", b"2", 10)
        assert [await read_at(9, "fixed"), await read_at(9, "sliding", 10)] == [b"1", b"2"]
        assert await store.swap("fixed", b"3") == b"1"
        assert [await read_at(18, "fixed"), await read_at(18, "sliding", 10)] == [None, b"2"]
        assert [await store.swap("fixed", b"4"), await read_at(28, "sliding"), store.held] == [None, None, 0]

    asyncio.run(main())


def test_the_least_recently_used_make_room():
    store = LocalStore(3 * (ENTRY_BYTES + 2))

    async def main():
        for key in "abc":
            await store.put(key, b"x", 60)
        await store.get("a"), await store.put("d", b"x", 60), store.leave("e", bytes(1000), 60)
        with pytest.raises(Refusal, match="larger than the whole cache"):
            await store.put("e", bytes(1000), 60)
        assert [key for key in "abcde" if await store.get(key)] == ["a", "c", "d"]

    asyncio.run(main())


@pytest.mark.redis
def test_redis_costs_no_answer_by_closing_an_idle_connection_or_by_stalling():
    async def main(redis):
        breaker = Breaker(Policy(0.3, 3600, 1, 1), time.monotonic)
        store, loop = (
            RedisStore(f"{redis.url}?decode_responses=true", 60, breaker),
            asyncio.get_running_loop(),
        )
        await store.put("key", b"value", 60)
        assert redis.client.client_kill_filter(_type="normal") == 1
        assert await store.get("key") == b"value"
        redis.client.hset("hash", "history", 1)
        assert await store.get("hash") == NOT_A_STRING
        with redis.frozen(), pytest.raises(StoreDownError):
            await store.get("key", None, loop.time() + 0.03)
        assert await store.get("other") is None and breaker.state == "closed"
        await store.close()

    with run_redis() as redis:
        asyncio.run(main(redis))


def test_a_url_is_taken_only_as_it_is_written():
    connection = connection_to("valkey://127.0.0.1:1/3")
    assert (connection.host, connection.port, connection.db) == ("127.0.0.1", 1, 3)
    for url in ("redis://", "redis://127.0.0.1:1/cache", "unix://", "127.0.0.1:1", "redis://127.0.0.1:1?x=1"):
        with pytest.raises((ValueError, TypeError)):
            connection_to(url)


def test_a_result_is_read_only_whole_and_under_its_own_key():
    outputs = {
        "a\nb": np.arange(6, dtype=np.float16).reshape(2, 3).T,
        "": np.array(True),
        "c": np.zeros((0, 2)),
    }
    packed = pack("key", outputs)
    found = unpack("key", packed)
    assert all(np.array_equal(found[name], a) and found[name].dtype == a.dtype for name, a in outputs.items())
    assert unpack("other", packed) is unpack("key", packed[:-1]) is unpack("key", b"junk") is None
