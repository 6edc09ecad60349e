"""Every benchmark that the docs quote, with the arguments that their figures were measured with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    """A module of this package and its arguments. `{out}`, `{sst2}` and `{wikitext}` stand for paths."""
    after: tuple[str, ...] = ()
    """The steps whose artifacts it reads."""


SMOLLM2 = "--artifact {out}/smollm2"
SEARCHED = "--also {out}/smollm2-auto --also {out}/smollm2-truest"
COMPILES = ("compiling", "auto-smollm2", "truest-smollm2")
SPLITS = "{out}/splits"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"

STEPS = (
    Step("limits", "limits"),
    Step("startup", "startup"),
    # Recommenders
    Step("bags", "bags"),
    Step("ranker", "ranker"),
    Step("routed-ranker", "routed_ranker"),
    Step("auto-ranker", "auto.ranker --out {out}/ranker-auto"),
    # The encoder
    Step("auto-distilbert", "auto.distilbert {sst2} --out {out}/distilbert-auto"),
    Step("distilbert", "distilbert {sst2} --also {out}/distilbert-auto", ("auto-distilbert",)),
    Step("less-work", "less_work {sst2}"),
    # Language models
    Step("compiling", "language.compiling --out {out}/smollm2"),
    Step("auto-smollm2", "auto.smollm2 {wikitext} --out {out}/smollm2-auto"),
    Step("truest-smollm2", "auto.smollm2 {wikitext} --out {out}/smollm2-truest --truest 103.7MB"),
    Step("speed", f"language.speed {SMOLLM2} {SEARCHED} --rounds 5", COMPILES),
    Step("quality", f"language.quality {SMOLLM2} {SEARCHED} --text {{wikitext}}", COMPILES),
    Step("int8-cache", f"language.quality {SMOLLM2} --int8-cache --text {{wikitext}}", ("compiling",)),
    Step("batching", f"language.batching {SMOLLM2} --rounds 1", ("compiling",)),
    Step("prefix", f"language.prefix {SMOLLM2}", ("compiling",)),
    Step("lookup", f"language.lookup {SMOLLM2} --text {{wikitext}}", ("compiling",)),
    Step(
        "lookup-batch",
        f"language.lookup {SMOLLM2} --text {{wikitext}} --requests 4 --batch 4 --new-tokens 64",
        ("compiling",),
    ),
    Step("larger", f"language.larger --model {LARGER} --text {{wikitext}} --calibrate"),
    Step("mixture", f"language.larger --model {MIXTURE} --text {{wikitext}} --windows 2"),
    Step("adapters", "language.adapters --rounds 3"),
    Step("splitting", f"language.splitting --artifacts {SPLITS}"),
    Step("planning", f"plan_accuracy {LARGER} {SPLITS}/tensor {SPLITS}/pipeline", ("splitting",)),
    Step("engines", "engines"),
    # Large tables
    Step("large-tables", "tables.compiling --batches 200"),
    Step("scaling", "scaling --size 128MiB"),
    Step("tiers", "tables.tiers --seconds 8"),
    Step("drift", "tables.drift"),
    Step("co-access", "tables.co_access"),
    Step("interleaving", "tables.interleaving --bags 4096"),
    # Serving
    Step("serving", "serving.ranker --seconds 1"),
    Step("overload", "serving.overload"),
    Step("replacing", "serving.replacing --seconds 5"),
    Step("streams", f"serving.streams {SMOLLM2} --rounds 5", ("compiling",)),
    Step("triton", "serving.against_triton"),
    Step("replay", "traffic.replay --ratings 10000"),
    Step("hit", "traffic.hit"),
    Step("failures", "traffic.failures --seconds 1.5"),
    Step("bandit", "traffic.bandit"),
)
