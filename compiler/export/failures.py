"""Turns an exception from a model or from the exporter into a message that points into the user's code."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tensorsmith.compiler.export.calling import inner_path
from tensorsmith.compiler.export.user_code import is_users
from tensorsmith.errors import ModelError, RunError


@contextmanager
def blaming(action: str, module: torch.nn.Module | None = None) -> Iterator[None]:
    """Reports whatever the body raises as the model's failure at `action`."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot use the model{_place(error, module)}: {error}") from None
    except RunError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise RunError(f"{action} ran out of memory. Lower the axes' sizes, or free memory") from error
        raise ModelError(f"{action} failed{_place(error, module)}: {_summary(error)}") from error


def explain_export(error: BaseException, module: torch.nn.Module) -> ModelError:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    root = chain[-1]
    if isinstance(root, ModelError):
        return ModelError(f"cannot export the model{_place(root, module)}: {root}")
    if (node := _failed_node(chain)) is not None:
        stack = list(node.meta.get("nn_module_stack", {}).values())
        frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
        place = _describe(inner_path(stack[-1][0]) if stack else None, frames)
        reason = "ONNX has no translation for it" if "No ONNX function" in str(root) else _summary(root)
        return ModelError(
            f"cannot export the operator {node.target}{place}: {reason}. Write that step with other operators"
        )
    for each in chain:
        if "DataDependent" in type(each).__name__:
            return ModelError(
                f"cannot export the model{_place(each, module)}: its control flow or a size depends on a "
                f"tensor's values ({_operation(each)}), and a graph holds one path only. "
                "Use torch.where or torch.cond there"
            )
    cause = chain[min(1, len(chain) - 1)]
    return ModelError(
        f"cannot export the model{_place(cause, module)}: {_summary(cause)}. "
        "Change that step so that torch.export can trace it"
    )


def _failed_node(chain: list[BaseException]) -> torch.fx.Node | None:
    """The exporter's errors quote the node but do not carry it, so it is taken from their frames."""
    if type(chain[0]).__name__ != "ConversionError":
        return None
    nodes = [
        value
        for error in chain
        for frame, _ in traceback.walk_tb(error.__traceback__)
        for name in ("node", "n")
        if isinstance(value := frame.f_locals.get(name), torch.fx.Node)
    ]
    return nodes[-1] if nodes else None


def _operation(error: BaseException) -> str:
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f"`{lines[-1]}`" if lines else _summary(error)


def _place(error: BaseException, module: torch.nn.Module | None) -> str:
    paths = {id(child): name for name, child in module.named_modules()} if module is not None else {}
    path, frames = None, []
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        frames.append((frame.f_code.co_filename, str(line)))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, str(error.lineno)))
    return _describe(path, frames)


def _describe(path: str | None, frames: list[tuple[str, str]]) -> str:
    place = "" if path is None else f" in module {path!r}" if path else " in the top module"
    users = [f"{file}:{line}" for file, line in frames if is_users(file)]
    return f"{place} at {users[-1]}" if users else place


def _summary(error: BaseException) -> str:
    first, *rest = str(error).strip().splitlines() or [""]
    text = f"{first} {rest[0].strip()}" if first.endswith(":") and rest else first
    return f"{type(error).__name__}: {text[:400].rstrip('.')}"
