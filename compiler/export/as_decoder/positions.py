"""Evaluates all that a model computes from its sequence's length, which gives its context and its windows.

Each such value that meets the tokens is then rewritten, so that it follows the positions of a step.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorsmith.compiler.export.as_decoder.flow import downstream, from_tokens, reads
from tensorsmith.compiler.export.as_decoder.masks import covers, read_reach
from tensorsmith.compiler.export.as_decoder.probe import SHORT_LENGTHS, Seen, blank, open_probe, part_of
from tensorsmith.compiler.export.as_decoder.refusal import Refusal
from tensorsmith.compiler.export.as_decoder.sizes import Size
from tensorsmith.compiler.export.as_decoder.tables import Table, fit_rule
from tensorsmith.dialect import embedding_bag
from tensorsmith.errors import InputError, RunError
from tensorsmith.graph.builder import Builder, operand, replace, tensor_of
from tensorsmith.graph.tensors import dims
from tensorsmith.passes.fuse.editor import place

LONGEST = 1 << 17
LONGEST_MASK = 1 << 13
"""A mask is evaluated whole, so its cost grows with the square of the context."""
MASK = 3


@dataclass(frozen=True)
class Limit:
    tokens: int
    reason: str = ""


@dataclass(frozen=True)
class Positions:
    context: Limit
    windows: dict[ir.Node, int]
    rules: dict[ir.Value, Size | Table]
    whole: Seen
    """The values that have rules, for the whole context."""

    def rewrite(self, graph: ir.Graph) -> None:
        build = Builder(graph, graph[0])
        for value, rule in self.rules.items():
            new = rule.write(build) if isinstance(rule, Size) else rule.write(build, self.whole[value])
            replace(value, new)


def study_positions(
    model: ir.Model, layers: list[ir.Node], usual: int, bound: Limit | None, scratch: Path
) -> Positions:
    """The context is where the model's tables end. If they do not, it is `usual`. It never passes `bound`."""
    graph = model.graph
    masks = {node: mask for node in layers if (mask := operand(node, MASK)) is not None}
    contents = from_tokens(graph)
    for node in (node for node, mask in masks.items() if mask in contents):
        raise Refusal(
            f"the mask of the attention {place(node)} depends on the tokens, as a test for padding does"
        )
    # A lookup by position stays a lookup, so that its table keeps its name and can be narrowed.
    lookups = [v for node in graph if embedding_bag.matches(node) for v in node.outputs if v not in contents]
    border = _border(graph, from_tokens(graph, *lookups, *(node.outputs[0] for node in layers)), masks)
    watched = [*border, *masks.values(), *lookups]

    with open_probe(model, watched, scratch) as probe:

        def reaches(seen: Seen, length: int) -> dict[ir.Node, int]:
            return {
                node: read_reach(node, seen[masks[node]] if node in masks else None, length)
                for node in layers
            }

        def holds(length: int) -> bool:
            try:
                seen = probe(blank(length))
            except (InputError, RunError):
                return False
            return all(rule.holds(seen[value], length) for value, rule in rules.items()) and all(
                covers(seen[mask], length) for mask in masks.values()
            )

        short = {length: probe(blank(length)) for length in SHORT_LENGTHS}
        near = {length: reaches(seen, length) for length, seen in short.items()}
        rules = {value: fit_rule(value, [seen[value] for seen in short.values()]) for value in border}

        most = Limit(LONGEST, f"positions are evaluated for at most {LONGEST} tokens")
        if masks:
            most = Limit(
                LONGEST_MASK, f"an explicit attention mask is checked for at most {LONGEST_MASK} tokens"
            )
        most = bound if bound and bound.tokens < most.tokens else most
        # Only a stored table can end, and none has more rows than the longest axis among the constants.
        constants = part_of(model, watched).graph.initializers.values()
        rows = max((size for value in constants for size in dims(tensor_of(value))), default=0)
        tried = min(max(usual, rows + 1), most.tokens)
        if not holds(tried):
            fitting = (
                bisect.bisect(range(tried), False, SHORT_LENGTHS[-1] + 1, key=lambda n: not holds(n)) - 1
            )
            context = Limit(fitting, "its positions or its masks hold no further")
        else:
            context = most if tried == most.tokens else Limit(usual)
        whole = probe(blank(context.tokens))
    far = reaches(whole, context.tokens)
    for node in layers:
        if any(found[node] != min(far[node], length) for length, found in near.items()):
            raise Refusal(f"the window of the attention {place(node)} changes with the sequence's length")
    windows = {node: reach if reach < context.tokens else 0 for node, reach in far.items()}
    return Positions(context, windows, rules, {value: whole[value] for value in rules})


def _border(graph: ir.Graph, kept: set[ir.Value], masks: dict[ir.Node, ir.Value]) -> list[ir.Value]:
    """The values that follow from the length alone, and that the nodes which compute `kept` read."""
    varying = downstream(graph, graph.inputs[:1]) - kept
    read = (
        value
        for node in graph
        if not kept.isdisjoint(node.outputs)
        for value in (node.inputs[:MASK] if node in masks else reads(node))
    )
    return list(dict.fromkeys(value for value in read if value is not None and value in varying))
