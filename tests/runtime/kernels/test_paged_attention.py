from dataclasses import replace

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tensorsmith.dialect.causal_attention import Heads
from tests.graphs import run_standard
from tests.paging import (
    FORMATS,
    GROUPED,
    MIXED,
    SHAPES,
    Sequence,
    join,
    mixed_sequences,
    paged,
    play,
    stale_pool,
)
from tests.runtime.kernels.native import open_native

on_each_path = pytest.mark.usefixtures("each_path")
PAIRWISE = [
    (name, [1, 16, 5, 96][(row + column) % 4], format)
    for row, name in enumerate(SHAPES)
    for column, format in enumerate(FORMATS)
]
"""Any two of a shape, a block size and a format meet. Each shape is read directly in some, and copied in others."""


def play_native(shape, format, block_size, sequences, chunks, packed=False, threads=1):
    model = paged(shape, format, block_size, packed)
    return play(open_native(model, threads), model, block_size, sequences, chunks)[0]


@on_each_path
@pytest.mark.parametrize(("name", "block_size", "format"), PAIRWISE)
def test_mixed_steps_over_a_stale_pool_equal_plain_attention(name, block_size, format):
    sequences = mixed_sequences(SHAPES[name])
    results = play_native(SHAPES[name], format, block_size, sequences, MIXED, packed=block_size % 3 == 1)
    for result, sequence in zip(results, sequences, strict=True):
        np.testing.assert_allclose(result, sequence.expected(format), atol=1e-5)


@on_each_path
@pytest.mark.parametrize("format", FORMATS)
def test_result_and_pool_are_the_definitions_at_any_magnitude(format):
    shape = Heads(4, 2, 20, 24, 0.3, window=9)
    sequence = Sequence.random(shape, 40, 0)
    sequence.v *= np.logspace(-12, 9, 40, dtype=np.float32)[:, None] * np.logspace(
        -6, 0, 48, dtype=np.float32
    )
    sequence.k[3], sequence.v[5] = 0, 0
    model = paged(shape, format, 16)
    pool = stale_pool(model, 5)
    step = {"sequence_ids": np.ones(40, np.int64), "block_tables": np.array([[0, 0, 0, 0], [4, 1, 3, 0]])}
    feeds = join([sequence], {0: (0, 40)}) | pool | step
    native, standard = open_native(model)(feeds), run_standard(model, feeds)
    for name, given in pool.items():
        np.testing.assert_array_equal(native[f"updated_{name}"], standard[f"updated_{name}"])
        assert (given.view(np.uint8) == 255).all()
    size = np.abs(standard["y"]).max(-1, keepdims=True) + 1e-30
    np.testing.assert_allclose(native["y"] / size, standard["y"] / size, atol=1e-5)


@on_each_path
@pytest.mark.parametrize(
    ("shape", "format"),
    [
        (Heads(9, 3, 64, 64, 0.125), "fp16"),
        (SHAPES["wide"], "fp8"),
        (replace(GROUPED, window=70, softcap=2), "fp32"),
        (replace(GROUPED, window=70), "int8"),
    ],
)
def test_bits_do_not_depend_on_chunks_neighbours_blocks_or_threads(shape, format):
    sequence, other = Sequence.random(shape, 200, 0), Sequence.random(shape, 30, 1)
    [whole] = play_native(shape, format, 16, [sequence], [[200]])
    chunks = [[7, 0, 23], [61, 1, 1, 1, 1, 2, 100, 32, 1]]
    for block_size, threads in [(16, 3), (3, 1)]:
        _, chunked = play_native(shape, format, block_size, [other, sequence], chunks, threads=threads)
        np.testing.assert_array_equal(chunked, whole)


@on_each_path
def test_heads_too_large_for_the_stack():
    shape = Heads(50, 1, 260, 130, 0.05)
    sequence = Sequence.random(shape, 5, 0)
    [result] = play_native(shape, "fp32", 16, [sequence], [[4, 1]])
    np.testing.assert_allclose(result, sequence.expected(), atol=1e-5)


@on_each_path
def test_scores_far_apart_do_not_overflow():
    sequence = Sequence.random(GROUPED, 150, 0)
    sequence.q *= 100
    [result] = play_native(GROUPED, "fp32", 16, [sequence], [[150]])
    np.testing.assert_allclose(result, sequence.expected(), atol=1e-3)


@on_each_path
@pytest.mark.parametrize("format", FORMATS)
def test_a_bad_number_shows_in_its_own_sequence_only(format):
    sequences = [Sequence.random(GROUPED, 9, seed) for seed in range(4)]
    sequences[0].k[2, 3], sequences[1].v[2, 3], sequences[2].v[2, 3] = np.nan, np.nan, np.inf
    *spoiled, clean = play_native(GROUPED, format, 16, sequences, [[8, 1]] * 3 + [[2, 7]])
    assert not np.isfinite(np.array(spoiled)[:, 2:, 3]).any()
    np.testing.assert_allclose(clean, sequences[3].expected(format), atol=1e-5)


def step_of_three(model, **changes):
    feeds = join([Sequence.random(GROUPED, 3, 0)], {0: (0, 3)}) | stale_pool(model, 4)
    step = {"position_ids": [3, 4, 0], "sequence_ids": [0, 0, 1], "block_tables": [[1, 2], [3, 0]]} | changes
    return feeds | {name: np.asarray(value) for name, value in step.items()}


@pytest.fixture(scope="module")
def int8_layer():
    model = paged(GROUPED, "int8", 4)
    return model, open_native(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_tables": [[1, 4], [3, 0]]}, r"block 4 at \[0, 1\] .* has 4 blocks"),
        ({"block_tables": [[-1, 2], [3, 0]]}, r"block -1 at \[0, 0\]"),
        ({"sequence_ids": [0, 0, 2]}, "sequence id 2 at token 2.* 2 rows"),
        ({"sequence_ids": [-1, 0, 1]}, "sequence id -1 at token 0"),
        ({"sequence_ids": [1, 1, 0]}, "never decrease"),
        ({"sequence_ids": [0, 0]}, r"sequence ids of shape \[2\]"),
        ({"position_ids": [7, 8, 0]}, "position 8 at token 1.* 8 positions"),
        ({"position_ids": [3, 4, -1]}, "position -1 at token 2"),
        ({"position_ids": [3, 4, 2**63 - 1]}, "at token 2"),
        ({"position_ids": [3, 5, 0]}, "count up by one"),
        ({"k": np.zeros((1, 2, 32), np.float32)}, r"keys of shape \[1, 2, 32\]"),
        ({"sin": np.zeros((1, 4, 8), np.float32)}, "sines of shape"),
        ({"pool.0.scales": np.zeros((3, 2, 8), np.float32)}, r"pool of shape \[3, 2, 8\]"),
    ],
)
def test_a_bad_step_is_refused(int8_layer, changes, message):
    model, run = int8_layer
    with pytest.raises(InvalidArgument, match=f"tensorsmith input: attention got .*{message}"):
        run(step_of_three(model, **changes))


@on_each_path
@pytest.mark.parametrize("block_size", [4, 16])
def test_blocks_outside_the_window_are_never_read(block_size):
    shape = replace(GROUPED, window=1)
    model, sequence = paged(shape, "fp32", block_size), Sequence.random(shape, 2 * block_size + 1, 0)
    step = {
        "sequence_ids": np.zeros(1, np.int64),
        "block_tables": np.array([[1 << 40, -1 << 40, 0, 1 << 40]]),
    }
    feeds = join([sequence], {0: (2 * block_size, 2 * block_size + 1)}) | stale_pool(model, 1) | step
    np.testing.assert_allclose(open_native(model)(feeds)["y"][0], sequence.expected()[-1:], atol=1e-6)


def test_a_step_without_tokens_leaves_the_pool_alone():
    model = paged(GROUPED, "int8", 4, packed=True)
    step = {"sequence_ids": np.zeros(0, np.int64), "block_tables": np.zeros((0, 0), np.int64)}
    outputs = open_native(model)(
        join([Sequence.random(GROUPED, 1, 0)], {0: (0, 0)}, True) | stale_pool(model, 2) | step
    )
    assert outputs["y"].shape == (1, 0, 96)
    assert (outputs["updated_pool.0.kv"] == -1).all()
