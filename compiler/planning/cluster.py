"""The machines to plan for: a YAML file, then flags, and this machine or usual figures for the rest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from tensorsmith.compiler.planning import quantities
from tensorsmith.errors import InputError, RecipeError
from tensorsmith.runtime.numa.topology import read_topology
from tensorsmith.settings import values
from tensorsmith.settings.decoding import NotTextError, decode_text
from tensorsmith.settings.document import DocumentError, parse_document
from tensorsmith.settings.explaining import explain
from tensorsmith.settings.files import MAX_BYTES, line_of
from tensorsmith.settings.section import Section
from tensorsmith.split import MOST_RANKS

CORE_BANDWIDTH, NODE_BANDWIDTH, CORE_FLOPS = 10e9, 100e9, 80e9
CPU_LINKS = {
    "link_bandwidth": 2e9,
    "link_latency": 7e-6,
    "network_bandwidth": 1.25e9,
    "network_latency": 50e-6,
}
GPU = {
    "memory": 80 * 10**9,
    "memory_bandwidth": 2e12,
    "flops": 300e12,
    "link_bandwidth": 200e9,
    "link_latency": 3e-6,
    "network_bandwidth": 25e9,
    "network_latency": 10e-6,
}
EXAMPLE = "Write keys such as 'hosts: 2' and 'memory: 256GiB', one a line"

_Count = Annotated[int, Field(ge=1, le=MOST_RANKS), BeforeValidator(values.whole_number)]
_Bandwidth = Annotated[float, BeforeValidator(quantities.bandwidth)]
_Duration = Annotated[float, BeforeValidator(quantities.duration)]


class _Description(Section):
    hosts: _Count | None = None
    nodes: _Count | None = None
    gpus: _Count | None = None
    memory: Annotated[int, BeforeValidator(quantities.memory)] | None = None
    memory_bandwidth: _Bandwidth | None = None
    flops: Annotated[float, BeforeValidator(quantities.arithmetic)] | None = None
    link_bandwidth: _Bandwidth | None = None
    link_latency: _Duration | None = None
    network_bandwidth: _Bandwidth | None = None
    network_latency: _Duration | None = None


@dataclass(frozen=True)
class Cluster:
    """A node is a NUMA node or a GPU, and holds one rank. Units are bytes and seconds."""

    hosts: int
    nodes: int
    """On each host."""
    memory: int
    memory_bandwidth: float
    flops: float
    link_bandwidth: float
    """A link joins the nodes of a host, and the network joins hosts."""
    link_latency: float
    network_bandwidth: float
    network_latency: float
    on_gpus: bool = False
    assumed: tuple[str, ...] = ()
    """The fields that the user did not give."""

    @property
    def size(self) -> int:
        return min(self.hosts * self.nodes, MOST_RANKS)

    def shared_by(self, ranks: int) -> Cluster:
        """Where there are more ranks than nodes, each has an equal part of one."""
        crowd = -(-ranks // self.size)
        return replace(
            self,
            nodes=self.nodes * crowd,
            memory=self.memory // crowd,
            memory_bandwidth=self.memory_bandwidth / crowd,
            flops=self.flops / crowd,
        )


def read_cluster(path: Path | None, flags: Mapping[str, object]) -> Cluster:
    """`flags` go by the file's keys. Those that are None are not given."""
    given = _from_file(path) if path else {}
    asked, errors = _check(flags)
    if errors:
        named = (str(each).replace(key := str(each.key[0]), _flag(key), 1) for each in errors)
        raise InputError("\n".join(named))
    given |= asked
    if on_gpus := "gpus" in given:
        if "nodes" in given:
            raise InputError("nodes and gpus both give the places for ranks on a host. Keep one")
        given["nodes"] = given.pop("gpus")
    usual: dict[str, Any] = {"hosts": 1} | (GPU if on_gpus else _this_machine() | CPU_LINKS)
    assumed = tuple(each.name for each in fields(Cluster) if each.name in usual.keys() - given.keys())
    return Cluster(**usual | given, on_gpus=on_gpus, assumed=assumed)


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _check(content: Mapping[str, object]) -> tuple[dict[str, Any], list[RecipeError]]:
    valid = _Description.model_fields
    errors = [
        RecipeError(
            f"unknown key {values.show(key)}. {values.suggest(key, valid)}Valid keys: {', '.join(valid)}",
            key=(key,),
        )
        for key in content
        if key not in valid
    ]
    try:
        found = _Description.model_validate({key: each for key, each in content.items() if key in valid})
    except ValidationError as invalid:
        return {}, [*errors, *explain(invalid, _Description, {})]
    return found.model_dump(exclude_none=True), errors


def _from_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            written = file.read(MAX_BYTES + 1)
        if len(written) > MAX_BYTES:
            raise InputError(f"{path}: the file is too large to describe a cluster. Check the path")
        document = parse_document(decode_text(written)[0])
    except OSError as error:
        raise InputError(f"{path}: the cluster cannot be read: {error.strerror}. Check the path") from None
    except (NotTextError, DocumentError) as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    if not isinstance(document.content, dict):
        raise InputError(
            f"{path}:1: the cluster is {values.show(document.content)}, not a mapping. {EXAMPLE}"
        )
    given, errors = _check(document.content)
    if found := sorted((line_of(each.key, document.lines), str(each)) for each in errors):
        raise InputError("\n".join(f"{path}:{line}: {message}" for line, message in found))
    return given


def _this_machine() -> dict[str, float]:
    """The least of its nodes. The rates follow from the count of cores, and are not measured."""
    machine = read_topology()
    nodes = [node for node in machine.nodes if node.cores and node.memory]
    if nodes:
        memory = min(node.available for node in nodes)
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    count = len(nodes) or 1
    cores = min(machine.threads / count, *(len(node.cores) or 1 for node in nodes or machine.nodes))
    return {
        "nodes": count,
        "memory": memory,
        "memory_bandwidth": min(cores * CORE_BANDWIDTH, NODE_BANDWIDTH),
        "flops": cores * CORE_FLOPS,
    }
