"""Writes the recipe that `init` saves: the usual choices for the model, and what else fits it as comments."""

from __future__ import annotations

import os
import re
from pathlib import Path

import yaml

from tensorsmith.compiler.recipe.checks import is_hub_id
from tensorsmith.compiler.recipe.names import safe_name
from tensorsmith.compiler.recipe.survey import Survey, survey_folder, survey_hub, survey_onnx, survey_script
from tensorsmith.errors import ModelError
from tensorsmith.paths import expand_home

_SHOWN_TABLES = 20
_DATA = {
    "arrays": (
        "calibration.npz",
        "validation.npz",
        "An .npz has an array for each input, and optionally 'label'.",
    ),
    "texts": (
        "calibration.txt",
        "validation.csv",
        "Texts: .txt, .jsonl, .csv or .tsv, with optional labels.",
    ),
    "pictures": (
        "calibration",
        "validation",
        "Folders of pictures. A subfolder's name is its pictures' label.",
    ),
}
_DECODER_SECTIONS = (
    [
        "## The model writes its own calibration text. A .txt of the text that you will serve may fit better.",
        "data:",
        "  calibration: generated",
        "  # validation: validation.txt",
    ],
    [
        "## Operators are fused and the KV cache is paged by default.",
        "## For a recipe that loses no accuracy, remove quantize and calibration.",
        "passes:",
        "  quantize: {weights: int4}  # or int8, fp8, fp16; auto searches within the gates",
        "  # page_kv: {block_size: 16, dtype: fp16, memory: 1GiB}  # or fp32, int8, fp8",
    ],
)


def starter_recipe(model: str, folder: Path) -> str:
    """The text of a recipe for `model` (a hub id, a folder, an .onnx file or FILE.py:FUNCTION) in `folder`."""
    try:
        name, kind, written, survey = _identify(model, folder)
    except OSError as error:
        raise ModelError(f"{model} cannot be read: {error.strerror}. Check the path") from None
    effect = "stores the weights in four bits" if survey.decodes else "loses no accuracy"
    sections = [
        [
            "## Compile with: tensorsmith compile THIS_FILE",
            f"## As it stands, the recipe {effect}. Paths are relative to this file.",
            "## To turn an option on, remove the single # and the space in front of its lines.",
            f"name: {_quote(safe_name(name))}",
        ],
        [
            "model:",
            f"  {kind}: {_quote(written)}",
            *(["  # weights: weights.safetensors"] if kind == "torch" else []),
        ],
        _inputs(kind, survey),
        _axes(survey),
        *(_DECODER_SECTIONS if survey.decodes else (_data(survey), _passes(survey))),
        [
            "targets:",
            "  cpu: {}",
            "  # onnx: {}  # standard operators only, for any ONNX runtime",
            "  # cuda: {}",
            "  # tensorrt: {gpus: [sm80, sm89]}",
        ],
        _gates(survey),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _identify(model: str, folder: Path) -> tuple[str, str, str, Survey]:
    """The recipe's name, the model's key and value, and what the model is like."""
    path = expand_home(model)
    if model and path.is_dir():
        return path.resolve().name, "hf", _relative(path, folder), survey_folder(path)
    if path.is_file() and path.suffix.lower() == ".onnx":
        return path.stem, "onnx", _relative(path, folder), survey_onnx(path)
    written, _, function = str(path).rpartition(":")
    if written.endswith(".py") and (script := Path(written)).is_file():
        return (
            script.stem,
            "torch",
            f"{_relative(script, folder)}:{function}",
            survey_script(script, function),
        )
    forms = "Give a hub id, a Hugging Face folder, an .onnx file or FILE.py:FUNCTION"
    if path.exists():
        raise ModelError(f"{model} is not a kind of model that a recipe can start from. {forms}")
    if not is_hub_id(model) or path.suffix.lower() in (".onnx", ".py", ".pt", ".safetensors"):
        raise ModelError(f"{model!r} does not exist. {forms}")
    return model.rpartition("/")[2], "hf", model, survey_hub(model)


def _relative(path: Path, folder: Path) -> str:
    # The file itself may be a link into a hub's cache, where its neighbours have other names.
    full = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    relative = Path(os.path.relpath(full, folder.resolve())).as_posix()
    if relative.startswith("../../../"):
        return full.as_posix()
    return f"./{relative}" if relative.startswith("~") or (path.is_dir() and relative[0] != ".") else relative


def _inputs(kind: str, survey: Survey) -> list[str]:
    if kind == "torch":
        lines = [f"  {_quote(name)}: {{dtype: float32, shape: [batch, 8]}}" for name in survey.inputs]
        return [
            "## EDIT THESE: one entry for each argument of forward(). Types and shapes are placeholders.",
            "inputs:",
            *lines,
        ]
    lines = [f"## {_quote(name)} is {' '.join(spec.split())}" for name, spec in survey.inputs.items()]
    return ["## The model's inputs:", *lines] if lines else []


def _axes(survey: Survey) -> list[str]:
    lines = [
        f"#   {_quote(name)}: {{min: {low}, opt: {usual}, max: {high}}}"
        for name, (low, usual, high) in survey.axes.items()
    ]
    return ["## The sizes at which the engine is validated and timed.", "# axes:", *lines] if lines else []


def _data(survey: Survey) -> list[str]:
    calibration, validation, form = _DATA[survey.samples]
    return [
        "## Without data, the engine is validated on synthetic inputs.",
        f"## {form}",
        "# data:",
        *([f"#   calibration: {calibration}"] if survey.has_layers else []),
        f"#   validation: {validation}",
    ]


def _passes(survey: Survey) -> list[str]:
    # `fuse` stays unwritten: a pass that the recipe names must change something, and a small model may not.
    lines = []
    if survey.has_layers:
        lines.append("#   quantize: {weights: int8}  # or fp16, int4, fp8; auto searches within the gates")
    if survey.has_tables:
        lines += ["#   quantize_tables:", "#     default: int8  # or fp16, fp16+int8, int4, int2, auto"]
    if survey.tables:
        lines += [
            "#     tables:",
            *(f"#       {_quote(name)}: int8" for name in survey.tables[:_SHOWN_TABLES]),
        ]
    return (
        [
            "## Operators are fused by default. These passes trade accuracy for size and speed.",
            "# passes:",
            *lines,
        ]
        if lines
        else []
    )


def _gates(survey: Survey) -> list[str]:
    lines = [
        "## An accuracy gate that you name replaces the default ones.",
        "# validate:",
        "#   max_kl: 0.15" if survey.decodes else "#   min_cosine: 0.999",
    ]
    if survey.decodes:
        lines.append("#   min_top1_agreement: 0.75")
    if survey.classifies:
        lines += [
            "#   min_top1_agreement: 0.99",
            "#   metric: accuracy  # needs labels",
            "#   max_metric_drop: 0.01",
        ]
    return lines


def _quote(text: str) -> str:
    """`text` as one line of YAML that any reader takes for that string."""
    if re.fullmatch(r"(\.*/|[^\W\d])[\w./+-]*(:\w+)?", text) and yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=1 << 30).strip()
