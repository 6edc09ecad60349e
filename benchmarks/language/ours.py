"""tensorsmith as a contender, and the shipped recipe that it is compiled from."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

import tensorsmith
from benchmarks.harness import THREADS
from benchmarks.language.contender import Logits, Timing, Tokens

NAME = "tensorsmith"
RECIPE = Path(__file__).parents[2] / "recipes" / "smollm2" / "recipe.yaml"


class Ours:
    def __init__(self, engine: tensorsmith.Engine) -> None:
        self.engine = engine

    def generate(self, prompts: list[Tokens], new_tokens: int | list[int]) -> Timing:
        started = time.perf_counter()
        # Random prompts make a model repeat itself, which prompt lookup would turn into an unearned lead.
        done = self.engine.generate(prompts, new_tokens, ignore_eos=True, prompt_lookup=False)
        seconds = time.perf_counter() - started
        wanted = [new_tokens] * len(prompts) if isinstance(new_tokens, int) else new_tokens
        if [len(each.token_ids) for each in done] != wanted:
            raise SystemExit("A sequence ended early: this artifact's context or pool is too small.")
        # A sequence may decode while others are still prefilled. Those tokens are not counted as later ones.
        prefilled = max(each.token_seconds[0] for each in done)
        moments = [moment for each in done for moment in each.token_seconds]
        rest = max(moments) - prefilled
        return Timing(seconds - rest, rest, sum(moment > prefilled for moment in moments))

    def logits(self, tokens: Tokens) -> Logits:
        return self.engine.logits(tokens)


@contextmanager
def start(artifact: Path) -> Iterator[Ours]:
    with tensorsmith.load(artifact, target="cpu", threads=THREADS) as engine:
        yield Ours(engine)


def write_recipe(folder: Path, model: str, cache: str | None = None) -> Path:
    """The shipped recipe, for another model and, if one is given, another type of cache."""
    recipe = yaml.safe_load(RECIPE.read_text())
    recipe["model"]["hf"] = str(Path(model).resolve()) if Path(model).is_dir() else model
    for key, value in recipe["data"].items():
        if (RECIPE.parent / str(value)).is_file():
            recipe["data"][key] = str(RECIPE.parent / value)
    if cache:
        recipe["passes"]["page_kv"]["dtype"] = cache
    path = folder / RECIPE.name
    path.write_text(yaml.safe_dump(recipe))
    return path


def compile_recipe(model: str, cache: str | None = None) -> Path:
    out = Path("build/benchmarks") / (Path(model).resolve().name + (f"-{cache}-cache" if cache else ""))
    with tempfile.TemporaryDirectory() as folder:
        return tensorsmith.compile(write_recipe(Path(folder), model, cache), out)


def artifacts(options: argparse.Namespace) -> dict[str, Path]:
    """By name: that of `--artifact` or the shipped recipe, and then those of `--also`."""
    first = options.artifact or compile_recipe(options.model)
    return {NAME: first} | {f"{NAME}, {path.name}": path for path in options.also}
