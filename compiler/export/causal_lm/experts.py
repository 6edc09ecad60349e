"""Carries mixtures of experts through the exporter whole, and writes them as the dialect's `Experts`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.nn import functional

from tensorsmith.compiler.export.causal_lm.observation import close
from tensorsmith.compiler.export.state import ModuleTensor
from tensorsmith.dialect import experts
from tensorsmith.dialect.experts import Experts, Gating, Stack
from tensorsmith.errors import ModelError
from tensorsmith.graph.builder import Builder, replace_node, required

MARKER_DOMAIN = "tensorsmith.export.experts"
GATINGS: dict[Gating, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class Mixture:
    module: torch.nn.Module
    gate_up: torch.Tensor
    """`[experts, 2 * hidden, features]`."""
    down: torch.Tensor
    """`[experts, features, hidden]`."""
    activation: Gating


def find_mixtures(model: Any) -> dict[str, Mixture]:
    """The modules that use transformers' experts interface, by path."""
    found = {}
    for path, module in model.named_modules():
        if not hasattr(module, "_apply_gate"):
            continue
        if isinstance(mixture := _read(module), str):
            raise ModelError(
                f"the experts in {path} ({type(module).__name__}) of {type(model).__name__} {mixture}, which is not "
                f"supported. Use a model whose experts are down(activation(gate(x)) * up(x)), with one of "
                f"{', '.join(GATINGS)}"
            )
        found[path] = mixture
    return found


def _read(module: Any) -> Mixture | str:
    """The mixture, or what keeps the module from being one."""
    if not module.has_gate:
        return "have no gate"
    if module.has_bias:
        return "have biases"
    gate_up, down = (
        each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj)
    )
    # Wide enough to meet any clamp, and fine enough to tell the two forms of GELU apart.
    gate = torch.cat([torch.linspace(-6, 6, 97), torch.tensor([-200.0, -20.0, 20.0, 200.0])])[:, None]
    gate = gate.expand(-1, down.shape[2])
    up = gate.flip(0) + 0.3
    gated = module._apply_gate(torch.cat([gate, up], dim=1))
    for name, function in GATINGS.items():
        if torch.allclose(gated, function(gate) * up, 1e-5, 2e-5):
            x = torch.randn(3, down.shape[1], generator=torch.Generator().manual_seed(0))
            first, second = (x @ gate_up[-1].T).chunk(2, dim=1)
            chosen, shares = torch.full((3, 1), len(down) - 1), torch.full((3, 1), 0.7)
            if not close(module(x, chosen, shares), 0.7 * (function(first) * second) @ down[-1].T):
                return "do more than their two layers, such as a norm after them"
            return Mixture(module, gate_up, down, name)
    return "have an unusual activation or gate"


@contextmanager
def marking_experts(mixtures: Mapping[str, Mixture]) -> Iterator[None]:
    with ExitStack() as stack:
        for path, mixture in mixtures.items():
            stack.enter_context(patch.object(mixture.module, "forward", partial(_mark, path)))
        yield


def _mark(
    path: str, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return torch.onnx.ops.symbolic(
        f"{MARKER_DOMAIN}::Experts",
        [hidden_states, top_k_index.long(), top_k_weights.float()],
        {"module": path},
        dtype=torch.float32,
        shape=hidden_states.shape,
        version=1,
    )


def write_experts(model: ir.Model, mixtures: Mapping[str, Mixture]) -> None:
    build = Builder(model.graph)

    def stack(name: str, matrices: torch.Tensor) -> Stack:
        if name not in model.graph.initializers:
            build.weight(name, ModuleTensor(matrices.flatten(0, 1), ir.DataType.FLOAT)).name = name
        return Stack(model.graph.initializers[name])

    for node in tuple(model.graph):
        if node.domain != MARKER_DOMAIN:
            continue
        build.anchor, path = node, node.attributes["module"].as_string()
        mixture = mixtures[path]
        count, features, hidden = mixture.down.shape
        layer = Experts(
            x=required(node, 0),
            chosen=required(node, 1),
            shares=required(node, 2),
            gate_up=stack(f"{path}.gate_up_proj", mixture.gate_up),
            down=stack(f"{path}.down_proj", mixture.down),
            experts=count,
            features=features,
            hidden=hidden,
            activation=mixture.activation,
            module=path,
        )
        replace_node(node, [experts.write(build, layer)])
    model.opset_imports.pop(MARKER_DOMAIN, None)
