"""Takes a quick look at a model, without its weights or its framework, to learn what a recipe for it needs."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from tensorsmith.errors import MissingExtraError, ModelError
from tensorsmith.graph import files

_DECODER = re.compile(r"ForCausalLM|LMHeadModel")


@dataclass(frozen=True)
class Survey:
    samples: Literal["arrays", "texts", "pictures"] = "arrays"
    inputs: dict[str, str] = field(default_factory=dict)
    """Each input's type and shape, as it is shown to the user."""
    axes: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)
    has_tables: bool = False
    has_layers: bool = True
    classifies: bool = False
    decodes: bool = False


def survey_onnx(path: Path) -> Survey:
    graph = files.load(path).graph
    inputs = [value for value in graph.inputs if value.name not in graph.initializers]
    axes: dict[str, tuple[int, int, int]] = {}
    for value in inputs:
        for position, size in enumerate(value.shape or ()):
            # Axes that nobody named get their names only when the model is compiled.
            name = "" if isinstance(size, int) else size.value or ""
            if name.isidentifier() and not re.fullmatch(
                r"(?i)none|null|unk(nown)?[_\d]*|.*_dynamic_axes_\d+", name
            ):
                axes.setdefault(name, (1, 32, 128) if position else (1, 16, 256))
    tables = list(dict.fromkeys(_tables(graph)))
    return Survey(
        inputs={str(value.name): _describe(value) for value in inputs},
        axes=axes,
        tables=tables,
        has_tables=bool(tables),
        has_layers=any(node.op_type in ("MatMul", "Gemm") for node in graph),
    )


def survey_folder(folder: Path) -> Survey:
    if not (folder / "config.json").is_file():
        inside = min(folder.glob("*.onnx"), default=None)
        fix = (
            f"Did you mean {inside}?" if inside else "Name a folder made by save_pretrained, or an .onnx file"
        )
        raise ModelError(f"{folder} has no config.json, so it is not a Hugging Face model. {fix}")
    return _survey_config(folder / "config.json", str(folder))


def survey_hub(hub_id: str) -> Survey:
    try:
        import huggingface_hub
    except ImportError:
        raise MissingExtraError(f"Reading {hub_id!r} from the hub", "huggingface_hub", "export") from None
    try:
        config = huggingface_hub.hf_hub_download(hub_id, "config.json")
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{hub_id!r} is no file or folder here, and was not found on the Hugging Face hub ({reason}). "
            "Check the spelling and the network; a private or gated model needs 'hf auth login'"
        ) from None
    return _survey_config(Path(config), hub_id)


def survey_script(script: Path, function: str) -> Survey:
    """The script is parsed and never run. Its arguments are known where it defines a single forward()."""
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes(), script.name)))
    except (SyntaxError, ValueError) as error:
        raise ModelError(f"{script} is not valid Python: {error}. Correct it first") from None
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    bound = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    if function not in bound:
        raise ModelError(
            f"{script} does not define {function or 'the function'!r}. Name a function without arguments "
            f"that returns the model, as in {script.name}:build"
        )
    forwards = [node.args for node in functions if node.name == "forward"]
    names = [argument.arg for argument in forwards[0].args[1:]] if len(forwards) == 1 else []
    embeds = any(isinstance(node, ast.Attribute) and node.attr.startswith("Embedding") for node in nodes)
    return Survey(inputs=dict.fromkeys(names or ["x"], ""), axes={"batch": (1, 16, 256)}, has_tables=embeds)


def _survey_config(path: Path, model: str) -> Survey:
    try:
        config: Any = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the config.json of {model} is not valid JSON ({error}). Save it again") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise ModelError(f"the config.json of {model} names no model_type. Save it with save_pretrained")
    architecture = str(config.get("architectures") or "")
    if config.get("is_encoder_decoder") or "ForConditionalGeneration" in architecture:
        raise ModelError(
            f"{model} ({config['model_type']}) is an encoder-decoder or takes more than text, which is not "
            "supported in this version. Use a text encoder, a vision model or a causal language model"
        )
    if _DECODER.search(architecture) or config.get("is_decoder"):
        return Survey("texts", axes=_decoder_axes(config), decodes=True)
    classifies = re.search("For(Sequence|Image)Classification", architecture) is not None
    if "vocab_size" in config:
        longest = config.get("max_position_embeddings")
        # Some families keep two positions for padding, so the comment stays clear of the very end.
        most = min(128, longest - 2) if isinstance(longest, int) and longest > 2 else 128
        axes = {"batch": (1, 8, 64), "sequence": (1, min(64, most), most)}
        return Survey("texts", axes=axes, has_tables=True, classifies=classifies)
    if "num_channels" in config or "image_size" in config:
        return Survey("pictures", axes={"batch": (1, 4, 16)}, classifies=classifies)
    raise ModelError(
        f"{model} ({config['model_type']}) is neither a text model nor a vision model. "
        "Wrap it in a function and name that as FILE.py:FUNCTION, or export it to ONNX"
    )


def _decoder_axes(config: dict[str, Any]) -> dict[str, tuple[int, int, int]]:
    stated = (config.get(name) for name in ("max_position_embeddings", "n_positions"))
    most = min([512, *(each for each in stated if isinstance(each, int) and each > 0)])
    return {"batch": (1, 1, 8), "sequence": (1, min(64, most), most)}


def _tables(graph: ir.Graph) -> Iterator[str]:
    for node in graph.all_nodes():
        if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
            table, ids = node.inputs
            weight = table.const_value if table is not None else None
            looked_up = ids is not None and ir.convenience.get_const_tensor(ids) is None
            if (
                table
                and weight is not None
                and looked_up
                and len(weight.shape) == 2
                and weight.dtype.is_floating_point()
            ):
                yield str(table.name)


def _describe(value: ir.Value) -> str:
    sizes = (str(size if isinstance(size, int) else size.value or "?") for size in value.shape or ())
    return f"{value.dtype.numpy() if value.dtype else '?'} [{', '.join(sizes)}]"
