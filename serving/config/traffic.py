"""Finds the keys of the traffic sections that are valid alone, and could have no effect as they are combined."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.errors import RecipeError
from tensorsmith.serving.config.sections import Cache, Config, Exploration, FeatureCache, ResultCache, Rule

LEAST_MEMORY = 64 << 10


def idle_keys(config: Config) -> Iterator[RecipeError]:
    yield from _in_rules(config.workers)
    cache = config.cache or Cache()
    if not cache.url and "timeout" in cache.model_fields_set:
        message = "cache.timeout is for a store at cache.url, and there is none. Add that, or remove this"
        yield RecipeError(message, key=("cache", "timeout"))
    remembers = cache.url and (config.exploration or config.canary)
    if config.cache and not (cache.features or cache.results or cache.cold_start or remembers):
        yield RecipeError("cache turns on no level. Add features, results or cold_start", key=("cache",))
    bounded: dict[tuple[str, ...], FeatureCache | ResultCache | Exploration | None] = {
        ("cache", "features"): cache.features,
        ("cache", "results"): cache.results,
        ("exploration",): config.exploration,
    }
    for key, section in bounded.items():
        if cache.url and section and "memory" in section.model_fields_set:
            message = f"{'.'.join(key)}.memory cannot bound the store at cache.url. Set its maxmemory instead"
            yield RecipeError(message, key=(*key, "memory"))
        elif section and section.memory < LEAST_MEMORY:
            message = (
                f"{'.'.join(key)}.memory is {section.memory} bytes, which holds next to nothing. "
                f"Give at least {LEAST_MEMORY >> 10}KiB, with its unit"
            )
            yield RecipeError(message, key=(*key, "memory"))
    if (canary := config.canary) and not canary.shadow and "tolerance" in canary.model_fields_set:
        message = "canary.tolerance is for a shadow. Add `shadow: true`, or remove this"
        yield RecipeError(message, key=("canary", "tolerance"))
    if (exploration := config.exploration) and not exploration.bandit and exploration.seed is not None:
        message = "exploration.seed is for the bandit, which is off. Turn that on, or remove this"
        yield RecipeError(message, key=("exploration", "seed"))
    breaker = config.circuit_breaker
    if breaker and "min_requests" in breaker.model_fields_set and breaker.min_requests > breaker.window:
        message = f"circuit_breaker.min_requests is above the window of {breaker.window}. Raise window too"
        yield RecipeError(message, key=("circuit_breaker", "min_requests"))


def _in_rules(rules: list[Rule]) -> Iterator[RecipeError]:
    for place, rule in enumerate(rules):
        if rule.max_rows is not None and rule.max_rows < rule.min_rows:
            message = (
                f"workers[{place}] has a max_rows below its min_rows, so it matches nothing. Swap the two"
            )
            yield RecipeError(message, key=("workers", place, "max_rows"))
        elif any(_covers(earlier, rule) for earlier in rules[:place]):
            message = (
                f"workers[{place}] is never reached, since an earlier rule takes all its requests. Move it up"
            )
            yield RecipeError(message, key=("workers", place, "target"))


def _covers(wide: Rule, narrow: Rule) -> bool:
    lists = (wide.scenes, narrow.scenes), (wide.adapters, narrow.adapters)
    return (
        wide.min_rows <= narrow.min_rows
        and (wide.max_rows is None or (narrow.max_rows is not None and narrow.max_rows <= wide.max_rows))
        and all(outer is None or (inner is not None and set(inner) <= set(outer)) for outer, inner in lists)
    )
