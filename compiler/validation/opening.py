"""Opens a target for validation: as it is served or, where that would hold large tables, with them left in files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from tensorsmith.artifact.manifest import TargetRecord, read_manifest
from tensorsmith.compiler.out_of_core import gathered_weights
from tensorsmith.compiler.out_of_core.mappings import bounded, evict
from tensorsmith.errors import ModelError
from tensorsmith.gpu import GPU_TARGETS
from tensorsmith.graph import files
from tensorsmith.graph.tensors import FileTensor
from tensorsmith.progress import Progress
from tensorsmith.runtime.engine import Engine
from tensorsmith.runtime.executors.cpu import CpuExecutor
from tensorsmith.runtime.loading import choose_target, load
from tensorsmith.runtime.threads import usable_cpus

MOST_WHOLE_BYTES = 256 << 20
MOST_PINNED_BYTES = 1 << 30
"""What a validation holds of tables that have no budget, and of those that have one."""

LEFT_IN_FILES = (
    "The tables are large, so they stayed in their files during validation, and its latency includes reading "
    "them. `tensorsmith bench` times the engine as it is served"
)


@contextmanager
def open_to_validate(
    folder: Path, target: str, progress: Progress, *, as_served: bool, just_hashed: bool
) -> Iterator[tuple[Engine, list[str]]]:
    """The engine, and notes on how it was opened."""
    manifest = read_manifest(folder)
    record = manifest.targets[choose_target(manifest, target)]
    elsewhere = as_served or target in GPU_TARGETS or record.split or manifest.decoder
    if not (tables := [] if elsewhere else _too_large(folder, record)):
        with load(folder, target) as engine:
            yield engine, []
        return
    with progress.stage(f"Load {target}"):
        if not just_hashed:
            manifest.verify(folder, manifest.files_to_run(target), hash_tables=True)
        evict(tables)
        executor = CpuExecutor(folder, record, usable_cpus(), maps_tables=True)
    with Engine(folder, manifest, target, usable_cpus(), executor=executor) as engine, bounded(tables):
        yield engine, [LEFT_IN_FILES]


def _too_large(folder: Path, record: TargetRecord) -> list[FileTensor]:
    """All that the engine would hold of its tables, if that is too much."""
    path = folder / record.model
    try:
        if sum(each.stat().st_size for each in path.parent.iterdir()) <= MOST_WHOLE_BYTES:
            return []
        plain = [each for each in gathered_weights(files.load(path)).values() if isinstance(each, FileTensor)]
    except (OSError, ModelError):
        # Loading says what is wrong with the artifact.
        return []
    images = [
        FileTensor(path.with_name(each.file), 0, ir.DataType.UINT8, [each.image_bytes])
        for each in record.table_files
    ]
    whole = sum(each.nbytes for each in plain)
    whole += sum(each.image_bytes for each in record.table_files if each.pinned_rows == each.rows)
    pinned = sum(each.nbytes for each in images)
    return plain + images if whole > MOST_WHOLE_BYTES or pinned > MOST_PINNED_BYTES else []
