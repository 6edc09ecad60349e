import asyncio
import itertools

import numpy as np

from tensorsmith.serving.traffic.results import pack, unpack
from tensorsmith.serving.traffic.stores import ENTRY_BYTES, LocalStore, key_of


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
        await store.get("a"), await store.put("d", b"x", 60), await store.put("e", bytes(1000), 60)
        assert [key for key in "abcde" if await store.get(key)] == ["a", "c", "d"]

    asyncio.run(main())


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
