"""An open table counts its traffic, follows it as it drifts, and never gives a row that is not the one written."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tensorsmith.artifact.table_file import rows_in_page
from tensorsmith.dialect.table_layout import Layout
from tensorsmith.errors import ArtifactError
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.tables.store import COUNTERS
from tests.stored_tables import build, one_table, open_model, random_table, shuffled

ROWS, DIM = 20_000, 24
TABLE = random_table(np.random.default_rng(0), "fp32", DIM, ROWS)
LAYOUT = shuffled(ROWS, 5000, pinned=1000, cached=700)
EVERY_ROW = {"ids": np.arange(ROWS)}


@pytest.fixture
def record(tmp_path):
    return build(one_table(TABLE, LAYOUT), tmp_path)


@pytest.fixture
def path(tmp_path, record):
    return tmp_path / "cpu" / record.table_files[0].file


@pytest.fixture
def executor(tmp_path, record):
    return CpuExecutor(tmp_path, record, 2)


def look_up(executor, ids):
    """What it adds to the counters."""
    before = executor.stats()["tables"]["t"]
    np.testing.assert_array_equal(executor.run({"ids": ids})["y0"], TABLE[ids])
    after = executor.stats()["tables"]["t"]
    return {name: after[name] - before[name] for name in ("hits", *COUNTERS)}


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def test_pinned_rows_are_hits_and_a_cold_row_is_read_once(executor):
    pinned = look_up(executor, LAYOUT.order[:1000])
    assert (pinned["hits"], pinned["misses"], pinned["bytes_read"]) == (1000, 0, 0)
    first = look_up(executor, LAYOUT.order[[1000] * 5])
    assert (first["hits"], first["misses"], first["reads"]) == (0, 5, 1)
    assert 4 * DIM < first["bytes_read"] < 600
    again = look_up(executor, LAYOUT.order[[1000] * 5])
    assert (again["hits"], again["misses"], again["bytes_read"]) == (5, 0, 0)


def test_neighbours_in_the_order_take_one_read(executor):
    count = rows_in_page("fp32", DIM)
    assert look_up(executor, LAYOUT.order[50 * count : 51 * count][::-1].copy())["reads"] == 1
    assert look_up(executor, LAYOUT.order[60 * count - 1 : 60 * count + 1])["reads"] == 2


def test_a_scan_leaves_the_cache_alone_and_a_drift_turns_it_over(executor):
    early, late = LAYOUT.order[1000:1300], LAYOUT.order[2000:2300]
    for _ in range(6):
        look_up(executor, early)
    scan = look_up(executor, LAYOUT.order[2500:])
    assert scan["rejections"] > 1000
    assert look_up(executor, early)["hits"] > 270
    for _ in range(40):
        counts = look_up(executor, late)
    assert counts["hits"] > 280
    assert executor.stats()["tables"]["t"]["evictions"] > 100


def test_every_id_is_counted_once_in_a_long_table_of_narrow_rows(tmp_path):
    """Its bitmap outgrows the CPU's cache, and a round has room for more of its rows than of their misses."""
    rows = (1 << 20) + 77
    table, layout = (
        np.arange(rows, dtype=np.float32)[:, None],
        shuffled(rows, 90_000, pinned=70_000, cached=7000),
    )
    executor = open_model(one_table(table, layout), tmp_path)
    ids = np.r_[layout.order[69_000:71_000], 0, rows - 1]
    for _ in range(2):
        np.testing.assert_array_equal(executor.run({"ids": ids})["y0"], table[ids])
    counts = executor.stats()["tables"]["t"]
    assert counts["pinned_hits"] == 2 * np.isin(ids, layout.order[:70_000]).sum()
    assert (counts["hits"] + counts["misses"], counts["cache_hits"] > 950) == (2 * len(ids), True)


def test_rows_come_from_the_disk_when_the_page_cache_has_lost_them(executor, path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert look_up(executor, np.arange(0, ROWS, 97))["reads"] > 150


def flip_a_bit(path, _):
    content = path.read_bytes()
    at = content.index(TABLE[LAYOUT.order[3000]].tobytes()) + 5
    overwrite(path, at, bytes([content[at] ^ 1]))


def zero_a_page(path, _):
    overwrite(path, 100 * 4096, bytes(4096))


def move_a_page(path, _):
    overwrite(path, 100 * 4096, path.read_bytes()[101 * 4096 : 102 * 4096])


def copy_another_version_over_it(path, folder):
    changed = TABLE.copy()
    changed[LAYOUT.order[3000], 0] += 1
    build(one_table(changed, LAYOUT), folder / "other")
    overwrite(path, 0, (folder / "other/cpu" / path.name).read_bytes())


def cut_it_short(path, _):
    os.truncate(path, path.stat().st_size - 1)


def empty_it(path, _):
    os.truncate(path, 0)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (flip_a_bit, "was altered"),
        (zero_a_page, "was altered"),
        (move_a_page, "was altered"),
        (copy_another_version_over_it, "was altered"),
        (cut_it_short, "was cut short"),
        (empty_it, "was cut short"),
    ],
)
def test_damage_while_serving_is_an_error_and_leaves_no_trace(damage, problem, executor, path, tmp_path):
    whole = path.read_bytes()
    damage(path, tmp_path)
    for _ in range(2):
        with pytest.raises(ArtifactError, match=f"^{path} {problem}.*compile it again$"):
            executor.run(EVERY_ROW)
    look_up(executor, LAYOUT.order[:1000])
    overwrite(path, 0, whole)
    look_up(executor, EVERY_ROW["ids"])


def test_an_artifact_that_is_replaced_or_deleted_goes_on_serving(executor, tmp_path):
    shutil.rmtree(tmp_path / "cpu")
    other = open_model(one_table(-TABLE, LAYOUT), tmp_path)
    look_up(executor, EVERY_ROW["ids"])
    np.testing.assert_array_equal(other.run(EVERY_ROW)["y0"], -TABLE)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("offset", [0, 24, 3000, 50_000])
def test_a_damaged_header_map_or_pinned_row_is_refused_at_load(offset, held, tmp_path, record, path):
    holders = [CpuExecutor(tmp_path, record, 1)] if held else []
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 0x80]))
    with pytest.raises(ArtifactError, match=f"{path} was altered"):
        CpuExecutor(tmp_path, record, 1)
    for holder in holders:
        look_up(holder, EVERY_ROW["ids"])


def test_a_short_or_missing_file_is_refused_at_load(tmp_path, record, path):
    cut_it_short(path, tmp_path)
    with pytest.raises(ArtifactError, match=f"{path} is cut short"):
        CpuExecutor(tmp_path, record, 1)
    path.unlink()
    with pytest.raises(ArtifactError, match=f"{path} is missing"):
        CpuExecutor(tmp_path, record, 1)


def test_closing_gives_back_every_descriptor(tmp_path):
    record = build(one_table(TABLE, Layout(LAYOUT.order, pinned=1001)), tmp_path)
    before = set(Path("/dev/fd").iterdir())
    executor = CpuExecutor(tmp_path, record, 1)
    assert set(Path("/dev/fd").iterdir()) - before
    executor.close()
    assert len(set(Path("/dev/fd").iterdir())) <= len(before)
