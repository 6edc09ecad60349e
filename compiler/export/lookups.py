"""Carries embedding lookups through the exporter whole, and writes them as the dialect's `EmbeddingBag`."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tensorsmith.compiler import out_of_core
from tensorsmith.dialect import embedding_bag
from tensorsmith.dialect.embedding_bag import Lookup, Pooling
from tensorsmith.errors import ModelError
from tensorsmith.graph.builder import ALIASES, MODULE, Builder, remove, replace, required
from tensorsmith.graph.tensors import RowTensor
from tensorsmith.passes.recognise.ids import source_inputs

MARKER_DOMAIN = "tensorsmith.export"
PAST_ANY_TABLE = 2**40
EXACT_IN_FLOAT32 = 2**24


def lookup_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> dict[str, Any] | None:
    """The arguments by name, if this is a call of `F.embedding` or `F.embedding_bag`."""
    if function is not functional.embedding and function is not functional.embedding_bag:
        return None
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.arguments["max_norm"] is not None:
        raise ModelError(
            "an embedding has max_norm, with which PyTorch rewrites the table on every lookup. Rescale the "
            "rows once with torch.renorm, and set max_norm to None"
        )
    return dict(bound.arguments)


class Indexing(NamedTuple):
    table: torch.Tensor
    ids: torch.Tensor
    wraps: bool
    """Whether a negative id counts from the end."""


def indexing_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Indexing | None:
    """If this call is `table[ids]`, `table[ids, :]` or `table.index_select(0, ids)`, on a matrix."""
    name = getattr(function, "__name__", "")
    if name == "__getitem__":
        table, (ids, *rest) = args[0], args[1] if isinstance(args[1], tuple) and args[1] else args[1:]
        whole_rows = all(each is ... or (isinstance(each, slice) and _is_all(each)) for each in rest)
    elif name == "index_select":
        call = {**dict(zip(("input", "dim", "index"), args, strict=False)), **kwargs}
        table, ids = call.get("input"), call.get("index")
        whole_rows = call.get("dim") in (0, -2) and "out" not in call and getattr(ids, "ndim", 0) == 1
    else:
        return None
    if not (whole_rows and isinstance(table, torch.Tensor) and isinstance(ids, torch.Tensor)):
        return None
    fits = table.dim() == 2 and ids.dtype in (torch.int32, torch.int64)
    return Indexing(table, ids, name == "__getitem__") if fits else None


def _is_all(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def _widened(index: Any) -> Any:
    """The exporter hands int32 indices to operators that take only int64."""
    if isinstance(index, tuple):
        return tuple(map(_widened, index))
    return index.long() if isinstance(index, torch.Tensor) and index.dtype == torch.int32 else index


def _is_table(tensor: torch.Tensor) -> bool:
    """Small parameters that are indexed are biases by position or by expert, and buffers are constants."""
    return isinstance(tensor, torch.nn.Parameter) and 4 * tensor.numel() >= out_of_core.SMALLEST_BYTES


class MarkLookups(TorchFunctionMode):
    """While tracing, stands one opaque node in for each lookup, before PyTorch flattens 2-D ids."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.one_hot:
            return self._checked_one_hot(*args, **kwargs)
        if (indexing := indexing_arguments(func, args, kwargs)) and _is_table(indexing.table):
            table, ids, wraps = indexing
            ids = torch.where(ids < 0, ids.long() + table.shape[0], ids) if wraps else ids
            return self.__torch_function__(functional.embedding, (), (ids, table))
        if getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
            return func(args[0], _widened(args[1]), *args[2:])
        if func is torch.embedding:
            call: dict[str, Any] | None = {**dict(zip(("weight", "indices"), args, strict=False)), **kwargs}
        else:
            call = lookup_arguments(func, args, kwargs)
        if call is None:
            return func(*args, **kwargs)
        table, ids = call["weight"], call["input" if "input" in call else "indices"]
        offsets, weights = call.get("offsets"), call.get("per_sample_weights")
        pooling, padding = call.get("mode", "none"), call.get("padding_idx")
        last = offsets is not None and bool(call["include_last_offset"])
        if pooling == "none":
            if table.dtype != torch.float32:
                return func(*args, **kwargs)
            leading, padding = list(ids.shape), None
        else:
            leading = [ids.shape[0] if offsets is None else offsets.shape[0] - int(last)]
        attributes = {
            "pooling": pooling,
            "padding": -1 if padding is None else padding % int(table.shape[0]),
            "dim": int(table.shape[1]),
            "offsets": int(offsets is not None),
            "last_offset": int(last),
        }
        floats = [
            each if each is None or each.dtype == torch.float32 else each.float() for each in (table, weights)
        ]
        result = torch.onnx.ops.symbolic(
            f"{MARKER_DOMAIN}::Lookup",
            [each for each in (floats[0], ids, offsets, floats[1]) if each is not None],
            attributes,
            dtype=torch.float32,
            shape=[*leading, table.shape[1]],
            version=1,
        )
        return result if table.dtype == torch.float32 else result.to(table.dtype)

    def _checked_one_hot(self, tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        """The exporter gives zeros for a class that PyTorch refuses. Looking it up among the classes refuses it too."""
        if isinstance(num_classes, int) and 0 < num_classes <= EXACT_IN_FLOAT32:
            classes = torch.arange(num_classes, dtype=torch.float32)[:, None]
            tensor = self.__torch_function__(functional.embedding, (), (tensor, classes)).squeeze(-1).long()
        return functional.one_hot(tensor, num_classes)


def write_lookups(model: ir.Model) -> None:
    names: dict[ir.Value, str] = {}
    for node in tuple(model.graph.all_nodes()):
        if node.domain != MARKER_DOMAIN:
            continue
        build, lookup = Builder.before(node), _read(node)
        if lookup.table.is_initializer() and node.graph is model.graph:
            name = names.setdefault(lookup.table, _table_name(lookup.table, node))
            (result,) = embedding_bag.write(build, [dataclasses.replace(lookup, name=name)])
        else:
            result = _in_standard_operators(build, lookup)
        result.shape = node.outputs[0].shape
        replace(node.outputs[0], result)
        remove(node)
    model.opset_imports.pop(MARKER_DOMAIN, None)


def _read(node: ir.Node) -> Lookup:
    table, ids, *rest = (required(node, index) for index in range(len(node.inputs)))
    return Lookup(
        name="",
        table=table,
        ids=ids,
        source=source_inputs(ids),
        dim=node.attributes["dim"].as_int(),
        pooling=cast(Pooling, node.attributes["pooling"].as_string()),
        offsets=rest.pop(0) if node.attributes["offsets"].as_int() else None,
        last_offset=bool(node.attributes["last_offset"].as_int()),
        weights=rest[0] if rest else None,
        padding=node.attributes["padding"].as_int(),
    )


def _table_name(table: ir.Value, node: ir.Node) -> str:
    """The module that looks it up, where that owns it: a tied table may be named after an output head."""
    module = node.metadata_props.get(MODULE, "")
    if f"{module}.weight" in json.loads(table.metadata_props.get(ALIASES, "[]")):
        return module
    return str(table.name).removesuffix(".weight")


def _in_standard_operators(build: Builder, lookup: Lookup) -> ir.Value:
    """The dialect's own definition. That needs a weight, so it is written on a stand-in that is never read."""
    shape = (PAST_ANY_TABLE, lookup.dim)
    zeros = RowTensor(lambda start, stop: np.zeros((stop - start, lookup.dim), "f"), ir.DataType.FLOAT, shape)
    stand_in = build.weight("stand_in", zeros)
    (output,) = embedding_bag.write(build, [dataclasses.replace(lookup, table=stand_in)])
    node = cast(ir.Node, output.producer())
    (result,) = embedding_bag.define(build, node)
    remove(node)
    stand_in.replace_all_uses_with(lookup.table)
    del build.graph.initializers[str(stand_in.name)]
    return result
