"""How a recipe's names and globs pick layers and tables."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

import onnx_ir as ir

from tensorsmith.errors import RecipeError
from tensorsmith.graph.builder import ALIASES

T = TypeVar("T")
MOST_LISTED = 12
MOST_NOTED = 4


def covers(pattern: str, name: str) -> bool:
    """A pattern covers what it matches, and all that lies below that."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def choose(rules: Mapping[str, T], names: Collection[str], default: T) -> T:
    """The rule for a thing with `names`: an exact name beats a glob, and then the last one wins."""
    exact = [choice for pattern, choice in rules.items() if pattern in names]
    covering = [choice for pattern, choice in rules.items() if any(covers(pattern, name) for name in names)]
    return (exact or covering or [default])[-1]


def module_of(weight_name: str, from_onnx: bool) -> str:
    return weight_name if from_onnx else weight_name.removesuffix(".weight")


def aliases(weight: ir.Value) -> list[str]:
    """The paths of all modules that share a tied weight."""
    return [module_of(name, False) for name in json.loads(weight.metadata_props.get(ALIASES, "[]"))]


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a note."""
    more = f" and {len(names) - MOST_NOTED} more" if len(names) > MOST_NOTED else ""
    return ", ".join(names[:MOST_NOTED]) + more


def require_matches(patterns: Iterable[str], names: Collection[str], kind: str, key: tuple[str, ...]) -> None:
    """`key` is the recipe entry that holds `patterns`, as a list or as a mapping's keys."""
    for index, pattern in enumerate(patterns):
        if any(covers(pattern, name) for name in names):
            continue
        nearest = difflib.get_close_matches(pattern, names, MOST_LISTED, cutoff=0)
        more = f" and {len(names) - len(nearest)} more" if len(names) > len(nearest) else ""
        known = f"The nearest is {nearest[0]!r}. The {kind}s are {', '.join(nearest)}{more}" if names else ""
        raise RecipeError(
            f"{pattern!r} matches no {kind}. {known or f'This model has no {kind}s, so remove it'}",
            key=(*key, pattern if isinstance(patterns, Mapping) else index),
        )
