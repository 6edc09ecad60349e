"""What every pass shares: it works on a copy, says what it did and declined, and leaves a sound graph."""

from __future__ import annotations

import abc
import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import onnx_ir as ir

from tensorsmith.dialect.standard import lower
from tensorsmith.graph.checking import check, prune


@dataclass(frozen=True)
class Declined:
    """Something that a pass would have done, and why it did not."""

    action: str
    where: str
    reason: str


@dataclass(frozen=True)
class Stored:
    """The precision that a layer or table was given, and what its weights took before and after."""

    name: str
    precision: str
    bytes_before: int
    bytes_after: int
    error: float | None = None
    """The RMS of what narrowing changed, over the RMS of the source. None where it was not measured."""


@dataclass
class PassLog:
    """A pass's account of itself, for the manifest and the report."""

    name: str
    applied: Counter[str] = field(default_factory=Counter)
    """How often each rewrite was made."""
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(replace(self, applied=Counter())) | {"applied": dict(self.applied)}

    def decline(self, action: str, where: str, reason: str) -> None:
        if (entry := Declined(action, where, reason)) not in self.declined:
            self.declined.append(entry)


class Pass(ir.passes.FunctionalPass):
    """`Fuse()(model).model` is a new graph; `model` stays as it was, for finding out which pass did harm."""

    name: str

    def __init__(self) -> None:
        self.log = PassLog(self.name)

    @abc.abstractmethod
    def rewrite(self, model: ir.Model) -> None:
        """Changes `model` in place, and counts each change in `self.log.applied`."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.log = PassLog(self.name)
        model = model.clone()
        self.rewrite(model)
        prune(model)
        return ir.passes.PassResult(model, modified=bool(self.log.applied))

    def ensures(self, model: ir.Model) -> None:
        check(lower(model))


class LossyPass(Pass):
    """A pass that narrows layers or tables one by one, so that harm can be traced to some of them."""

    unit: str
    """What it narrows: "layer" or "table"."""
    only: frozenset[str] | None = None
    """If set, the names in `log.stored` that it narrows. It leaves the others alone."""

    @abc.abstractmethod
    def check_names(self, model: ir.Model) -> None:
        """Raises `RecipeError` for a name in the recipe that matches nothing in `model`."""

    @abc.abstractmethod
    def remedy(self, harmful: Sequence[Stored]) -> str:
        """What to write in the recipe to spare `harmful`."""

    def restricted(self, names: Iterable[str]) -> Self:
        narrower = copy.copy(self)
        narrower.only = frozenset(names)
        return narrower
