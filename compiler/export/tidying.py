"""Gives the exporter's graph the source's own names, stores tied weights once, and drops what tracing left."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes.common import IdentityEliminationPass, InlinePass, NameFixPass, RemoveUnusedOpsetsPass

from tensorsmith.compiler.export.calling import inner_path
from tensorsmith.compiler.export.lookups import write_lookups
from tensorsmith.compiler.export.state import ModuleTensor, identity, registered, tied_names
from tensorsmith.dialect import DOMAIN, VERSION
from tensorsmith.graph.builder import ALIASES, HOLDERS, MODULE, UNUSED, Builder, required
from tensorsmith.graph.checking import SMALL_ELEMENTS, infer_shapes, prune
from tensorsmith.signature import TensorSpec

IR_VERSION = 11


def tidy(
    model: ir.Model,
    module: torch.nn.Module,
    specs: Sequence[TensorSpec],
    outputs: Sequence[str],
    symbols: Mapping[str, str],
) -> None:
    model.ir_version = IR_VERSION
    InlinePass()(model)
    _keep_only_module_paths(model)
    _drop_idle_casts(model)
    IdentityEliminationPass()(model)
    NameFixPass()(model)
    names = _bind_weights(model.graph, module)
    names |= dict(zip(model.graph.inputs, (spec.name for spec in specs), strict=True))
    _separate_outputs(model.graph)
    _rename(model, names | dict(zip(model.graph.outputs, outputs, strict=True)))
    _name_axes(model, specs, symbols)
    write_lookups(model)
    prune(model)
    _note_unused(model.graph, module)
    RemoveUnusedOpsetsPass()(model)
    model.opset_imports[DOMAIN] = VERSION
    for node in model.graph.all_nodes():
        node.metadata_props.setdefault(MODULE, "")
    infer_shapes(model)


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _keep_only_module_paths(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        # The last scope is the node's own name.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        node.metadata_props.clear()
        node.metadata_props[MODULE] = inner_path(scopes[-1]) if scopes else ""
        node.doc_string = None
    holders: list[ir.Model | ir.Graph | ir.Value] = [model, *model.graphs(), *_values(model)]
    for holder in holders:
        holder.metadata_props.clear()
        holder.doc_string = None


def _drop_idle_casts(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.op_type == "Cast" and required(node, 0).dtype == node.attributes["to"].as_int():
            node.op_type = "Identity"
            node.attributes.clear()


def _bind_weights(graph: ir.Graph, module: torch.nn.Module) -> dict[ir.Value, str]:
    """Makes each weight one initializer that is read in chunks, and returns the names that they should have."""
    groups = tied_names(registered(module))
    modules = dict(module.named_modules(remove_duplicate=False))
    kept: dict[Hashable, ir.Value] = {}
    names = {}
    for name, value in tuple(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or not isinstance(raw := tensor.raw, torch.Tensor):
            continue
        first = kept.setdefault(identity(raw), value)
        if first is not value:
            value.replace_all_uses_with(first, replace_graph_outputs=True)
            del graph.initializers[name]
            continue
        aliases = groups.get(identity(raw), [inner_path(name)])
        names[value] = aliases[0]
        if len(aliases) > 1:
            value.metadata_props[ALIASES] = json.dumps(aliases)
            value.metadata_props[HOLDERS] = json.dumps(_holders(modules, aliases))
        small = raw.numel() <= SMALL_ELEMENTS
        value.const_value = ir.Tensor(tensor.numpy().copy()) if small else ModuleTensor(raw, tensor.dtype)
    return names


def _holders(modules: Mapping[str, torch.nn.Module], aliases: Sequence[str]) -> dict[str, str]:
    first: dict[Hashable, str] = {}
    holders = {}
    for path in (alias.rpartition(".")[0] for alias in aliases):
        parent, _, attribute = path.rpartition(".")
        holders[path] = first.setdefault((id(modules[parent]), attribute), path)
    return holders


def _note_unused(graph: ir.Graph, module: torch.nn.Module) -> None:
    """An adapter may still name such a layer, as one for all of BERT names its pooler."""
    read = {identity(tensor) for name, tensor in registered(module).items() if name in graph.initializers}
    unused = [
        path
        for path, layer in module.named_modules()
        if type(layer) is torch.nn.Linear
        and isinstance(layer.weight, torch.nn.Parameter)
        and identity(layer.weight) not in read
    ]
    if unused:
        graph.metadata_props[UNUSED] = json.dumps(unused)


def _separate_outputs(graph: ir.Graph) -> None:
    """An output that is an input, a weight or another output needs a value of its own to bear its name."""
    for position, value in enumerate(tuple(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:
            copy = Builder(graph).Identity(value)
            copy.type, copy.shape = value.type, value.shape
            graph.outputs[position] = copy


def _rename(model: ir.Model, names: dict[ir.Value, str]) -> None:
    """Where two values want one name, the later in `names` has it."""
    build = Builder(model.graph)
    owners = {name: value for value, name in names.items()}
    for value in tuple(_values(model)):
        if value.name in owners or value in names:
            value.name = build.fresh(names.get(value, str(value.name)))
    for name, value in owners.items():
        value.name = name


def _name_axes(model: ir.Model, specs: Sequence[TensorSpec], symbols: Mapping[str, str]) -> None:
    def named(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        if size.value is None or size.value in symbols:
            return symbols.get(str(size.value))
        if size.value.isdigit():
            return int(size.value)
        return re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), size.value)

    for value in _values(model):
        if value.shape is not None:
            value.shape = ir.Shape([named(size) for size in value.shape])
    for value, spec in zip(model.graph.inputs, specs, strict=True):
        sizes = zip(value.shape or (), spec.shape, strict=True)
        value.shape = ir.Shape([size if isinstance(size, int) else axis for size, axis in sizes])
