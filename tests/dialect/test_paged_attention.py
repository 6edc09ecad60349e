import mmap
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from tensorsmith.dialect.standard import lower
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
    unpaged,
)


def open_standard(model):
    """With ONNX Runtime's own rewrites on, as the `onnx` target runs."""
    serialized = ir.to_proto(lower(model)).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def play_standard(model, *arguments):
    session = open_standard(model)
    names = [output.name for output in session.get_outputs()]
    return play(lambda feeds: dict(zip(names, session.run(None, feeds), strict=True)), model, *arguments)[0]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_without_a_pool_each_sequence_attends_to_itself(name, packed):
    sequences = [Sequence.random(SHAPES[name], length, length) for length in (41, 1, 6)]
    feeds = join(sequences, {number: (0, len(each.q)) for number, each in enumerate(sequences)}, packed)
    result = run_standard(unpaged(SHAPES[name], packed), feeds)["y"]
    np.testing.assert_allclose(result[0], np.concatenate([each.expected() for each in sequences]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "block_size", "format"),
    [
        (name, block_size, format)
        for row, (name, block_size) in enumerate(zip(SHAPES, [16, 1, 5, 32, 16, 4], strict=True))
        for format in FORMATS[row % 2 :: 2]
    ],
)
def test_mixed_steps_over_a_stale_pool_equal_plain_attention(name, block_size, format):
    sequences = mixed_sequences(SHAPES[name])
    model = paged(SHAPES[name], format, block_size, packed=block_size == 16)
    for result, sequence in zip(play_standard(model, block_size, sequences, MIXED), sequences, strict=True):
        # A turned key that differs in its last bit may round to the next code.
        np.testing.assert_allclose(result, sequence.expected(format), atol=1e-5 if format == "fp32" else 1e-3)
        assert np.abs(result - sequence.expected(format)).mean() < 2e-6


@pytest.mark.parametrize("size", [1e5, 3e8])
def test_fp16_holds_numbers_past_its_own_range(size):
    sequence = Sequence.random(GROUPED, 20, 0)
    sequence.q, sequence.k, sequence.v = sequence.q / size, sequence.k * size, sequence.v * size
    [result] = play_standard(paged(GROUPED, "fp16", 16), 16, [sequence], [[19, 1]])
    np.testing.assert_allclose(result / size, sequence.expected() / size, atol=5e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_shows_in_its_own_sequence_only(format):
    sequences = [Sequence.random(GROUPED, 9, seed) for seed in range(2)]
    sequences[0].v[0, 3] = np.nan
    spoiled, clean = play_standard(paged(GROUPED, format, 4), 4, sequences, [[8, 1], [2, 7]])
    assert np.isnan(spoiled[:, 3]).all()
    np.testing.assert_allclose(clean, sequences[1].expected(format), atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_a_bound_pool_is_changed_in_place_and_never_read_whole(format):
    model, sequence, blocks = paged(GROUPED, format, 16), Sequence.random(GROUPED, 5, 0), 1 << 16
    session = open_standard(model)
    binding, pool = session.io_binding(), []
    step = {"sequence_ids": np.zeros(5, np.int64), "block_tables": np.array([[700]])}
    for name, array in (join([sequence], {0: (0, 5)}) | step).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for value in model.graph.inputs:
        if value.name.startswith("pool."):
            shape = blocks, *value.shape.dims[1:]
            # Shared memory is counted as resident once it is read, where private memory would not be.
            memory = mmap.mmap(-1, int(np.prod(shape)) * value.dtype.bitwidth // 8)
            pool.append(np.frombuffer(memory, value.dtype.numpy()).reshape(shape))
            bound = onnxruntime.OrtValue.ortvalue_from_numpy(pool[-1])
            binding.bind_ortvalue_input(value.name, bound)
            binding.bind_ortvalue_output(f"updated_{value.name}", bound)

    before = resident_bytes()
    session.run_with_iobinding(binding)
    assert resident_bytes() - before < pool[0].nbytes / 4
    assert all(array[700].any() for array in pool)
    np.testing.assert_allclose(binding.get_outputs()[0].numpy()[0], sequence.expected(format), atol=1e-3)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
