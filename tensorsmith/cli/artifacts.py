"""The commands that check an artifact."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.options import AsJson, Folder, Verbose
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines, show_table
from tensorsmith.errors import GateError
from tensorsmith.progress import Progress
from tensorsmith.units import format_bytes

if TYPE_CHECKING:
    from tensorsmith.adapters import AdapterRecord
    from tensorsmith.artifact.manifest import Manifest
    from tensorsmith.decoder import DecoderRecord

WATCHED_BYTES = 256 << 20


def inspect(folder: Folder, as_json: AsJson = False, verbose: Verbose = False) -> None:
    """Check every hash, and show inputs, outputs, passes, sizes, targets and validation."""
    from tensorsmith.artifact import VALIDATION
    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.compiler.report import tables
    from tensorsmith.compiler.report.placement import table_storage
    from tensorsmith.compiler.report.targets import builds

    manifest = read_manifest(folder)
    manifest.verify(folder, manifest.files)
    _hash_tables(folder, manifest)
    validation = json.loads((folder / VALIDATION).read_bytes())
    if as_json:
        sizes = {target: manifest.target_bytes(target) for target in manifest.targets}
        show_json(manifest.to_json() | {"bytes": sizes, "validation": validation})
        return
    details = (
        tables.tensors(manifest),
        tables.passes(manifest),
        *table_storage(manifest),
        *builds(manifest),
        *tables.gates(validation),
    )
    for table in (tables.summary(manifest, validation), *details):
        show_table(table)
    show_lines(
        [
            *(_describe_decoder(manifest.decoder) if manifest.decoder else []),
            *(_describe_adapters(manifest.adapters, manifest) if manifest.adapters else []),
            *tables.remarks(manifest, validation),
            f"id {manifest.id}",
            f"All {len(manifest.files)} hashes match",
        ]
    )


def _hash_tables(folder: Path, manifest: Manifest) -> None:
    """`verify` has checked their sizes. One file may take an hour, so the progress is counted within it."""
    from tensorsmith.artifact import TABLE_SUFFIX

    for name, written in manifest.files.items():
        if name.endswith(TABLE_SUFFIX):
            progress = TerminalProgress() if written.bytes >= WATCHED_BYTES else Progress()
            with progress.stage(f"Hash {name}, {format_bytes(written.bytes)}", written.bytes) as advance:
                manifest.verify(folder, [name], hash_tables=True, advance=advance)


def _describe_decoder(record: DecoderRecord) -> list[str]:
    from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER

    since = f", since {record.context_reason}" if record.context_reason else ""
    pool = "none, so each step runs whole sequences again"
    if kept := record.pool:
        size = format_bytes(kept.blocks * kept.block_bytes)
        pool = f"{kept.blocks:,} blocks of {kept.block_size} tokens in {kept.format}, {size} when full"
    tokenizer = "none, so prompts are token ids"
    if TOKENIZER in record.text_files:
        tokenizer = (
            f"{TOKENIZER}, {'with' if CHAT_TEMPLATE in record.text_files else 'without'} a chat template"
        )
    stops = ", ".join(map(str, record.stop_tokens)) or "none"
    return [
        f"Context: {record.context:,} tokens{since}",
        f"KV pool: {pool}",
        f"Tokenizer: {tokenizer}",
        f"Vocabulary: {record.vocabulary:,} tokens. End tokens: {stops}",
    ]


def _describe_adapters(record: AdapterRecord, manifest: Manifest) -> list[str]:
    named = [f"{name} ({format_bytes(manifest.files[file].bytes)})" for name, file in record.files.items()]
    return [
        f"Adapters{', chosen by a router' if record.routed else ''}: {', '.join(named) or 'none yet'}",
        f"Layers that take one: {len(record.sites):,}, up to rank {record.max_rank}. "
        f"Resident: {record.resident:,} adapters in {record.format}",
    ]


def validate(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Option(help="New data, which is also run through the source model.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="With --data: the recipe, if it or the artifact has moved.")
    ] = None,
    target: Annotated[str | None, typer.Option("--target", "-t", help="[default: every target]")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run the gates again on this machine, and record the result in the artifact."""
    from tensorsmith.compiler.report import tables
    from tensorsmith.compiler.validation.again import validate_again

    with redirect_stdout(sys.stderr):
        manifest, validation = validate_again(folder, data, recipe, target, TerminalProgress())
    if as_json:
        show_json(validation)
    else:
        for table in tables.gates(validation):
            show_table(table)
        show_lines(tables.remarks(manifest, validation))
        show_lines(f"{name}: {record['status']}" for name, record in validation["targets"].items())
    failures = [
        f"{name}: {each}" for name, record in validation["targets"].items() for each in record["failures"]
    ]
    if failures:
        advice = "Compile with this data as `data.validation` to learn which layer or table is at fault"
        raise GateError("\n".join(["validation failed", *failures, *([advice] if data else [])]))
