"""What every pass shares: it works on a copy, says what it did and declined, and leaves a sound graph."""

from __future__ import annotations

import abc
from collections import Counter
from dataclasses import dataclass, field

import onnx_ir as ir

from tensorsmith.dialect.standard import lower
from tensorsmith.graph.checking import check, prune


@dataclass(frozen=True)
class Declined:
    """Something that a pass would have done, and why it did not."""

    action: str
    where: str
    reason: str


@dataclass
class PassLog:
    """A pass's account of itself, for the manifest and the report."""

    name: str
    applied: Counter[str] = field(default_factory=Counter)
    """How often each rewrite was made."""
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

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
