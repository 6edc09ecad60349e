"""Traces a language model as one flat step, in which each attention layer is a `CausalAttention`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch

from tensorsmith.compiler.export.calling import Caller
from tensorsmith.compiler.export.causal_lm.experts import find_mixtures, marking_experts, write_experts
from tensorsmith.compiler.export.causal_lm.independence import check_independence, check_no_counting
from tensorsmith.compiler.export.causal_lm.interception import Call, intercepting, refusal
from tensorsmith.compiler.export.causal_lm.observation import Observation, observe
from tensorsmith.compiler.export.causal_lm.positions import fixed_frequencies
from tensorsmith.compiler.export.example import Example
from tensorsmith.compiler.export.tracing import trace
from tensorsmith.decoder import INPUT_IDS, LOGIT_ROWS, LOGITS, POSITIONS, DecoderRecord
from tensorsmith.dialect import DOMAIN, VERSION, causal_attention
from tensorsmith.dialect.causal_attention import Heads
from tensorsmith.signature import TensorSpec

TOKENS, ROWS = 13, 3
SPECS = (
    TensorSpec(INPUT_IDS, "int64", ("tokens",)),
    TensorSpec(POSITIONS, "int64", ("tokens",)),
    TensorSpec(LOGIT_ROWS, "int64", ("rows",)),
)


@torch.no_grad()
def observe_sample(model: Any, record: DecoderRecord) -> Observation:
    count = min(TOKENS, record.context)
    ids = torch.randint(record.vocabulary, (count,), generator=torch.Generator().manual_seed(0))
    return observe(model, ids, record.context)


@torch.no_grad()
def trace_step(model: Any, record: DecoderRecord, seen: Observation) -> ir.Model:
    ids, count = seen.ids, len(seen.ids)
    check_independence(model, seen, record.context)
    mixtures = find_mixtures(model)
    inputs = [ids, torch.arange(count), torch.arange(ROWS) % count]
    example = Example({"tokens": count, "rows": ROWS}, inputs, {LOGITS: seen.logits[inputs[2]]}, [])
    caller = Caller(model, [spec.name for spec in SPECS], widen=False)
    with (
        fixed_frequencies(model),
        marking_experts(mixtures),
        _stepping(model, [each.shape for each in seen.layers]),
    ):
        graph, ranges = trace(caller, SPECS, {}, example)
    # The tracer assumes of every axis that it is neither 0 nor 1.
    if any(low > 2 or high is not None for low, high in ranges.values()):
        raise refusal(model, None, "takes another path for some numbers of tokens")
    write_experts(graph, mixtures)
    check_no_counting(model, graph.graph)
    return graph


@contextmanager
def _stepping(model: Any, shapes: Sequence[Heads]) -> Iterator[None]:
    """Makes the model take a step's inputs. Hooks do it, since a wrapper would change every module's path."""
    step: dict[str, Any] = {}

    def enter(module: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        step.update(given, shapes=iter(shapes))
        torch._check(given[INPUT_IDS].shape[0] == given[POSITIONS].shape[0])
        return args, {"input_ids": given[INPUT_IDS][None], "position_ids": given[POSITIONS][None]}

    def attend(call: Call) -> torch.Tensor:
        shape, tokens = next(step["shapes"]), call.query.shape[2]
        operands = [each.transpose(1, 2).flatten(2) for each in (call.query, call.key, call.value)]
        attributes: dict[str, Any] = causal_attention.attributes(shape)
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{causal_attention.OP_TYPE}",
            [*operands, step[POSITIONS]],
            attributes,
            dtype=torch.float32,
            shape=[1, tokens, shape.heads * shape.value_size],
            version=VERSION,
        ).view(1, tokens, shape.heads, shape.value_size)

    def pick(module: Any, args: Any) -> Any:
        return args[0].index_select(-2, step.pop(LOGIT_ROWS)), *args[1:]

    def leave(module: Any, args: Any, result: Any) -> dict[str, torch.Tensor]:
        logits = result[LOGITS].squeeze(0)
        # A model that never calls its head as a module has computed every row.
        return {LOGITS: logits.index_select(0, step[LOGIT_ROWS]) if LOGIT_ROWS in step else logits}

    with ExitStack() as stack:
        stack.enter_context(intercepting(model, attend))
        stack.enter_context(model.register_forward_pre_hook(enter, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(leave))
        if (head := model.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(pick))
        yield
