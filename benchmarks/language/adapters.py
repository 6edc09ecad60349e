"""What adapters cost on an int8 decoder: mixed in a batch, unused, a thousand registered, and as one is loaded."""

from __future__ import annotations

import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import tensorsmith
from benchmarks.harness import THREADS, print_table
from benchmarks.language.options import parser_for
from benchmarks.language.rounds import Prompts, ratio, take_turns

BATCH, RANK, REGISTERED = 8, 8, 1000
PROMPT_TOKENS = NEW_TOKENS = 64
NAMES = [f"a{index}" for index in range(REGISTERED)]
SKEWED_BATCHES = 3
"""In a turn. Each request draws its adapter by Zipf's law."""

Rates = tuple[float, float]
"""New tokens a second: over the whole call, and after prefill."""


def compile_int8(model: str, *, adapters: bool) -> Path:
    out = Path("build/benchmarks") / f"{Path(model).name}-int8{'-adapters' if adapters else ''}"
    recipe = {"model": {"hf": model}, "adapters": adapters, "passes": {"quantize": {"weights": "int8"}}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "recipe.yaml").write_text(json.dumps(recipe))
        return tensorsmith.compile(path, out)


def random_adapters(model: str, folder: Path) -> Any:
    """A PEFT model with `BATCH` adapters on every linear layer but the head, each also saved under `folder`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    mixed = peft.get_peft_model(base, config, NAMES[0])
    for name in NAMES[1:BATCH]:
        mixed.add_adapter(name, config)
    for key, weight in mixed.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.01)
    mixed.save_pretrained(str(folder))
    return mixed.eval()


def ours(engine: tensorsmith.Engine, names: Sequence[str] | None, prompts: Prompts) -> Rates:
    done = engine.generate(
        prompts.draw([PROMPT_TOKENS] * BATCH), NEW_TOKENS, names, ignore_eos=True, prompt_lookup=False
    )
    moments = np.array([each.token_seconds for each in done])
    prefilled = moments[:, 0].max()
    return moments.size / moments.max(), (moments > prefilled).sum() / (moments.max() - prefilled)


def in_peft(model: Any, prompts: Prompts) -> Rates:
    ids, moments = torch.tensor(prompts.draw([PROMPT_TOKENS] * BATCH)), []

    def note(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        moments.append(time.perf_counter())
        return scores

    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "logits_processor": [note]}
    started = time.perf_counter()
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), adapter_names=NAMES[:BATCH], **options)
    decoding = moments[-1] - moments[0]
    return BATCH * NEW_TOKENS / (moments[-1] - started), BATCH * (NEW_TOKENS - 1) / decoding


def skewed(
    engine: tensorsmith.Engine, registered: int, random: np.random.Generator, prompts: Prompts
) -> Rates:
    odds = 1 / np.arange(1, registered + 1)
    draws = random.choice(NAMES[:registered], (SKEWED_BATCHES, BATCH), p=odds / odds.sum())
    whole, decode = zip(*(ours(engine, names, prompts) for names in draws.tolist()), strict=True)
    return statistics.harmonic_mean(whole), statistics.harmonic_mean(decode)


def race(turns: dict[str, Callable[[Prompts], Rates]], rounds: int) -> None:
    """The first contender is the measure of the others."""
    results = take_turns(turns, rounds)
    table = []
    for name, found in results.items():
        row = [name]
        for figure in range(2):
            rates, first = ([each[figure] for each in side] for side in (found, next(iter(results.values()))))
            row += [f"{statistics.median(rates):.0f}", ratio(rates, first)]
        table.append(row)
    print_table(["Engine", "With prefill, tokens/s", "Ratio", "Decode, tokens/s", "Ratio"], table)


def load_all(engine: tensorsmith.Engine, names: Sequence[str], folder: Path) -> list[float]:
    """Milliseconds for each. Names share folders, but the engine keeps a copy for each name."""
    times = []
    for index, name in enumerate(names):
        started = time.perf_counter()
        engine.load_adapter(name, folder / NAMES[index % BATCH])
        times.append((time.perf_counter() - started) * 1000)
    return times


def time_a_stream(engine: tensorsmith.Engine, folder: Path, *, loading: bool) -> str:
    """The gaps between a request's tokens, while another thread loads an adapter five times a second."""
    ended = threading.Event()

    def load() -> None:
        while not ended.wait(0.2) and loading:
            load_all(engine, ["late"], folder)

    (loader := threading.Thread(target=load)).start()
    (done,) = engine.generate([[100]], 400, NAMES[0], ignore_eos=True, prompt_lookup=False)
    ended.set()
    loader.join()
    gaps = np.diff(done.token_seconds) * 1000
    return f"p50 {np.median(gaps):.1f} ms, p99 {np.percentile(gaps, 99):.1f} ms, longest {gaps.max():.1f} ms"


def resident_mib() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def main() -> None:
    parser = parser_for(__doc__, artifact=False, peers=False)
    parser.add_argument("--artifacts", type=Path, nargs=2, metavar=("PLAIN", "ADAPTED"), help="else compiled")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    paths = options.artifacts or [compile_int8(options.model, adapters=each) for each in (False, True)]
    plain, engine = (tensorsmith.load(path, threads=THREADS) for path in paths)
    with tempfile.TemporaryDirectory() as name, plain, engine:
        folder = Path(name)
        model = random_adapters(options.model, folder)
        load_all(engine, NAMES[:BATCH], folder)
        mixed = partial(ours, engine, NAMES[:BATCH])
        turns: dict[str, Callable[[Prompts], Rates]] = {
            "Compiled without adapters": partial(ours, plain, None),
            "With adapters, none used": partial(ours, engine, None),
            "Eight adapters": mixed,
        }
        race(turns, 2 * options.rounds)
        race({"PEFT's mixed batch, fp32": partial(in_peft, model), "Eight adapters": mixed}, options.rounds)

        for loading in (False, True):
            print(
                f"A token, {'with' if loading else 'without'} loads:",
                time_a_stream(engine, folder, loading=loading),
            )
        before = resident_mib()
        times = load_all(engine, NAMES[BATCH:], folder)
        print(f"A load: p50 {np.median(times):.1f} ms, p99 {np.percentile(times, 99):.1f} ms")
        random = np.random.default_rng(0)
        race(
            {f"Skewed use of {n:,}": partial(skewed, engine, n, random) for n in (BATCH, REGISTERED)},
            options.rounds,
        )
        print(
            f"{REGISTERED:,} adapters added {resident_mib() - before:.0f} MiB to the resident memory with {BATCH}"
        )
        print(
            {key: value for key, value in engine.stats().items() if "adapter" in key and np.isscalar(value)}
        )


if __name__ == "__main__":
    main()
