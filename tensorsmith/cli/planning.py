"""`plan`: the splits of a model that fit a described cluster, from its config alone."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorsmith.cli.options import AsJson, Verbose
from tensorsmith.cli.terminal import show_json, show_lines, show_table
from tensorsmith.errors import InputError

if TYPE_CHECKING:
    from tensorsmith.compiler.planning.storage import Storage

MOST_TOKENS = 1 << 30


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _count(help: str) -> Any:
    return typer.Option(min=1, max=MOST_TOKENS, metavar="N", help=help)


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a config.json.")],
    cluster: Annotated[
        Path | None, _text("FILE", "YAML with the next ten options as keys. [default: this machine]")
    ] = None,
    hosts: Annotated[str | None, _text("N", "[default: 1]")] = None,
    nodes: Annotated[str | None, _text("N", "NUMA nodes on each host. A rank takes one.")] = None,
    gpus: Annotated[str | None, _text("N", "GPUs on each host, in place of --nodes.")] = None,
    memory: Annotated[str | None, _text("SIZE", "Of each node or GPU, such as 256GiB.")] = None,
    memory_bandwidth: Annotated[str | None, _text("RATE", "Of each, such as 200GB/s.")] = None,
    flops: Annotated[str | None, _text("RATE", "The arithmetic of each, such as 3TFLOPS.")] = None,
    link_bandwidth: Annotated[str | None, _text("RATE", "Within a host, such as 20GB/s.")] = None,
    link_latency: Annotated[str | None, _text("TIME", "Within a host, such as 2us.")] = None,
    network_bandwidth: Annotated[str | None, _text("RATE", "Between hosts, such as 100Gbit/s.")] = None,
    network_latency: Annotated[str | None, _text("TIME", "Between hosts, such as 10us.")] = None,
    weights: Annotated[
        str | None, _text("FORMAT", "fp32, fp16, int8, fp8 or int4. [default: fp32, or fp16 with --gpus]")
    ] = None,
    block_size: Annotated[str | None, _text("N", "Weights that share a scale. [default: a recipe's]")] = None,
    kv: Annotated[
        str | None, _text("FORMAT", "The KV pool: fp32, fp16, int8 or fp8. [default: a recipe's]")
    ] = None,
    batch: Annotated[int, _count("Sequences at once.")] = 1,
    context: Annotated[
        int | None, _count("Tokens in each sequence. [default: up to 4096, or 512 for an encoder]")
    ] = None,
    prompt: Annotated[int | None, _count("How many of them are the prompt. [default: half]")] = None,
    tensor: Annotated[int | None, _count("Plan only this split, as a recipe gives it.")] = None,
    pipeline: Annotated[int | None, _count("As --tensor.")] = None,
    expert: Annotated[int | None, _count("As --tensor.")] = None,
    top: Annotated[int, _count("The most splits to show.")] = 8,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List the splits that fit a cluster, with memory for each rank and estimated traffic and latency."""
    from tensorsmith.compiler.planning.architecture import describe
    from tensorsmith.compiler.planning.cluster import read_cluster
    from tensorsmith.compiler.planning.config import read_config
    from tensorsmith.compiler.planning.load import choose_load
    from tensorsmith.compiler.planning.planner import Planner
    from tensorsmith.compiler.planning.presenting import Presentation
    from tensorsmith.compiler.planning.search import search
    from tensorsmith.passes.split import Ask

    flags = {
        "hosts": hosts,
        "nodes": nodes,
        "gpus": gpus,
        "memory": memory,
        "memory_bandwidth": memory_bandwidth,
        "flops": flops,
        "link_bandwidth": link_bandwidth,
        "link_latency": link_latency,
        "network_bandwidth": network_bandwidth,
        "network_latency": network_latency,
    }
    machines = read_cluster(cluster, flags)
    storage = _storage(weights or ("fp16" if machines.on_gpus else "fp32"), kv, block_size)
    architecture = describe(read_config(model))
    if kv and not architecture.decoder:
        raise InputError(f"{model} is an encoder, which has no KV pool. Remove --kv")
    load = choose_load(architecture, batch, context, prompt)
    only = Ask(tensor or 1, pipeline or 1, expert or 1) if tensor or pipeline or expert else None
    planner = Planner(architecture, storage)
    shown = Presentation(planner, machines, load, search(planner, machines, load, only), top)
    if as_json:
        show_json(shown.to_json())
        return
    for piece in shown.pieces():
        if isinstance(piece, str):
            show_lines([piece])
        else:
            show_table(piece)


def _storage(weights: str, kv: str | None, block_size: str | None) -> Storage:
    from tensorsmith.compiler.planning.storage import Storage
    from tensorsmith.compiler.recipe.sections import BlockSize
    from tensorsmith.decoder import CacheFormat
    from tensorsmith.dialect.weight_formats import WeightFormat
    from tensorsmith.passes.quantize.plan import SCALED_FORMATS

    format = _choose("--weights", weights, WeightFormat)
    if block_size and format not in SCALED_FORMATS:
        raise InputError(f"{format} weights have no scales. Remove --block-size, or give --weights int8")
    cache = _choose("--kv", kv or ("fp32" if format == "fp32" else "fp16"), CacheFormat)
    return Storage(format, cache, _choose("--block-size", block_size, BlockSize) if block_size else None)


def _choose(flag: str, written: str, literal: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    from tensorsmith.settings.values import choice

    try:
        return TypeAdapter(Annotated[literal, choice(literal)]).validate_python(written)
    except ValidationError as error:
        raise InputError(f"{flag} {error.errors()[0]['ctx']['error']}") from None
