import numpy as np

from tensorsmith.runtime.adapters.float16 import narrow, widen

EVERY = np.arange(1 << 16).astype(np.uint16).view(np.float16)


def test_every_float16_widens_as_in_numpy_and_comes_back():
    finite = EVERY[np.isfinite(EVERY)]
    assert widen(finite).tobytes() == finite.astype(np.float32).tobytes()
    assert narrow(widen(finite)).tobytes() == finite.tobytes()
    assert np.array_equal(widen(EVERY), EVERY.astype(np.float32), equal_nan=True)


def test_narrowing_takes_the_nearest():
    rising = EVERY[:0x7C00].astype(np.float32)
    for share in (0.49, 0.51):
        between = np.outer(np.float32([1, -1]), rising[:-1] + share * np.diff(rising))
        assert narrow(between).tobytes() == between.astype(np.float16).tobytes()
