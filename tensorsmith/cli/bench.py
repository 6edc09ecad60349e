"""`bench`: how fast an artifact runs on this machine."""

from __future__ import annotations

import itertools
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorsmith.cli.adapters import Adapters, choose_adapters
from tensorsmith.cli.options import AsJson, Folder, Hosts, Replicas, Target, Threads, Verbose, read_replicas
from tensorsmith.cli.running import read_batch
from tensorsmith.cli.terminal import TerminalProgress, show_json, show_lines, show_table
from tensorsmith.errors import InputError, RunError
from tensorsmith.text_table import Table
from tensorsmith.units import format_bytes, format_ms

if TYPE_CHECKING:
    from tensorsmith.runtime.decoding.timing import GenerationTiming
    from tensorsmith.signature import Batch, Signature

NEW_TOKENS = 64
UNIFORM = (
    "Each batch has new ids, drawn evenly: the worst case for a tiered table. Give real traffic with --data"
)
REPLAYED = "One batch was replayed, so its rows stayed in the tables' caches. Give real traffic with --data"
RAN_OUT = (
    "The data ran out before the time did. It is run once, since a replay would find its rows in the caches"
)


def bench(
    folder: Folder,
    axis: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZE", help="Instead of the axis's opt size.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Time this .npz, not synthetic inputs.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="Run through this .npz or folder of them, a batch at a time.")
    ] = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"For a decoder: tokens to generate. [default: {NEW_TOKENS}]")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=86400, help="How long to measure. Longer shows memory's growth.")
    ] = 3.0,
    adapter: Adapters = None,
    target: Target = None,
    threads: Threads = None,
    hosts: Hosts = None,
    replicas: Replicas = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure latency, throughput and peak memory. For a decoder: first token, prefill and decode."""
    from tensorsmith.artifact import SAMPLE
    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.cli.bench_batches import Feed, data_batches, fresh_batches
    from tensorsmith.cli.bench_session import open_session, show_placement
    from tensorsmith.runtime.decoding.timing import measure_generation
    from tensorsmith.runtime.loading import check_threads, choose_target
    from tensorsmith.runtime.ranks import Launch
    from tensorsmith.runtime.tables.budgets import has_tiered
    from tensorsmith.runtime.timing import timing_batches

    manifest = read_manifest(folder)
    signature = manifest.signature
    opening = open_session(
        folder, target, Launch(hosts, check_threads(threads)), read_replicas(replicas), trace
    )
    if manifest.decoder:
        if source or data:
            option = "--input" if source else "--data"
            raise InputError(
                f"a decoder is timed on random prompts. Leave out {option}, and size them with --axis"
            )
        sizes = {name: each.opt for name, each in signature.axes.items()} | _sizes(axis or [], signature)
        asked = sizes["batch"], sizes["sequence"], new_tokens or NEW_TOKENS
        with opening as session:
            names = choose_adapters(session.engine, adapter, asked[0], "prompt")
            with session.watching(seconds):
                timing = measure_generation(session.engine, *asked, seconds, names)
            figures = session.figures()
        _show_generation(manifest.name, timing, asked, figures, as_json)
        return
    if new_tokens:
        raise InputError(
            f"{manifest.name!r} is not a decoder, so it generates nothing. Leave out --new-tokens"
        )
    if source and axis:
        raise InputError("--input brings its own sizes. Leave out --axis")
    if source and data:
        raise InputError("--input replays one batch, and --data runs through many. Give one of them")
    tiered = has_tiered(manifest.targets[choose_target(manifest, target)])
    sizes = _sizes(axis or [], signature)
    if source:
        feed = Feed(itertools.repeat(read_batch(source, manifest)), f"the inputs in {source}")
    elif data:
        batches = data_batches(data, manifest, _rows(sizes, signature), TerminalProgress().note, once=tiered)
        feed = Feed(batches, f"the data in {data}")
    elif tiered:
        feed = Feed(fresh_batches(signature, sizes), "synthetic inputs")
    else:
        feed = Feed(itertools.cycle(timing_batches(signature, sizes)), "synthetic inputs")
    note = REPLAYED if source else None if data else UNIFORM
    with opening as session:
        engine = session.engine
        try:
            if not (source or data):
                engine.run(feed.first)
        except (InputError, RunError) as error:
            if axis or SAMPLE not in manifest.files:
                raise type(error)(
                    f"{error}\nThat was on {feed.origin}. Give real ones with --input or --data"
                ) from error
            from tensorsmith.compiler.validation.sample import read_sample

            manifest.verify(folder, [SAMPLE])
            sample = itertools.repeat(read_sample(signature, folder / SAMPLE).cases[0].inputs)
            feed = Feed(sample, "the artifact's sample, since the model refuses synthetic inputs")
            note = REPLAYED
        names = choose_adapters(engine, adapter, signature.count_rows(feed.first), "row")

        def run(batch: Batch) -> None:
            engine.run(
                batch, names and list(itertools.islice(itertools.cycle(names), signature.count_rows(batch)))
            )

        # Data that is run once has none to spare for warming up.
        latency = session.measure(run, feed, signature, seconds, warm=not (data and tiered))
        figures = session.figures()
    notes = [note] if tiered and note else []
    notes += [RAN_OUT] * feed.ran_out
    shapes, origin = {name: list(array.shape) for name, array in feed.first.items()}, feed.origin
    if as_json:
        show_json({**figures, "inputs": origin, "shapes": shapes, "notes": notes, **asdict(latency)})
        return
    times = map(format_ms, (latency.p50_ms, latency.p95_ms, latency.p99_ms))
    row = [*times, f"{latency.rows_per_second:,.0f} rows/s", format_bytes(figures["peak_memory_bytes"])]
    show_table(
        Table(f"{engine.name} on {engine.target}", ["p50", "p95", "p99", "Throughput", "Peak memory"], [row])
    )
    inputs = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    show_lines([f"{latency.runs:,} runs on {_workers(figures)}, with {origin}: {inputs}", *notes])
    show_placement(figures)


def _show_generation(
    name: str, timing: GenerationTiming, asked: tuple[int, int, int], figures: dict[str, Any], as_json: bool
) -> None:
    from tensorsmith.cli.bench_session import show_placement

    first, ran = timing.first_token, (timing.batch, timing.prompt_tokens, timing.new_tokens)
    if as_json:
        show_json({**figures, **asdict(timing), "capped": ran != asked})
        return
    rates = (timing.prefill_tokens_per_second, timing.decode_tokens_per_second)
    row = [
        *map(format_ms, (first.p50_ms, first.p95_ms, first.p99_ms)),
        *(f"{rate:,.1f} tokens/s" if rate else "not run" for rate in rates),
        format_bytes(figures["peak_memory_bytes"]),
    ]
    header = ["First token p50", "p95", "p99", "Prefill", "Decode", "Peak memory"]
    show_table(Table(f"{name} on {figures['target']}", header, [row]))
    sizes = "batch {}, {} prompt tokens and {} new tokens".format
    lines = [f"{first.runs:,} runs on {_workers(figures)}, with {sizes(*ran)}"]
    if ran != asked:
        lines.append(f"The context and the KV pool do not hold {sizes(*asked)}")
    show_lines(lines)
    show_placement(figures)


def _workers(figures: dict[str, Any]) -> str:
    threads, replicas = int(figures["threads"]), int(figures["replicas"])
    return f"{threads} thread{'s' * (threads > 1)}" + f" in {replicas} replicas" * (replicas > 1)


def _rows(sizes: dict[str, int], signature: Signature) -> int | None:
    """Of each batch that is cut from the data."""
    name = signature.batch_name()
    if others := set(sizes) - {name if signature.independent_rows else None}:
        raise InputError(f"--data brings its own size of {min(others)}. Leave out that --axis")
    return None if name is None else sizes.get(name, signature.axes[name].opt)


def _sizes(settings: list[str], signature: Signature) -> dict[str, int]:
    sizes = {}
    for setting in settings:
        name, _, size = setting.rpartition("=")
        if name not in signature.axes or not size.isdecimal() or int(size) == 0:
            axes = ", ".join(signature.axes) or "none, since all its sizes are fixed"
            raise InputError(
                f"--axis {setting} is not NAME=SIZE with a size of 1 or more. The axes are {axes}"
            )
        sizes[name] = int(size)
    return sizes
