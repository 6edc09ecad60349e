"""Builds the parts that `serve.yaml` asks for, over the store that it names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorsmith.errors import DataError
from tensorsmith.serving.config import ConfigFile
from tensorsmith.serving.config.sections import Cache, Exploration
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.releases import Releases
from tensorsmith.serving.traffic.breakers import Breakers
from tensorsmith.serving.traffic.cold_start import ColdFile
from tensorsmith.serving.traffic.exploration import Explorer
from tensorsmith.serving.traffic.features import Features
from tensorsmith.serving.traffic.feedback import Feedback
from tensorsmith.serving.traffic.lookups import OUTCOMES, Lookups
from tensorsmith.serving.traffic.results import Results
from tensorsmith.serving.traffic.shadow import Shadow
from tensorsmith.serving.traffic.stores import LocalStore, Store

if TYPE_CHECKING:
    from tensorsmith.serving.traffic.redis_store import RedisStore

COLD_START = ("cache", "cold_start")


class Parts:
    def __init__(self, file: ConfigFile, releases: Releases, metrics: Metrics) -> None:
        config, name = file.config, releases.stable.manifest.name
        cache = config.cache or Cache()
        self.breakers = Breakers(config.circuit_breaker, releases, metrics)
        self.remote: RedisStore | None = None
        if cache.url:
            self.remote = _open_remote(file, cache.url, cache.timeout, self.breakers)

        lookups = Lookups([each for each in OUTCOMES if getattr(cache, each)], metrics)
        self.results: Results | None = None
        if level := cache.results:
            self.results = Results(name, self._store(level.memory), level.ttl, lookups)
        self.cold_path = file.resolve(cache.cold_start.file) if cache.cold_start else None
        self.features: Features | None = None
        if cache.features or self.cold_path:
            store, ttl = (self._store(own.memory), own.ttl) if (own := cache.features) else (None, 0.0)
            try:
                cold = ColdFile.read(self.cold_path) if self.cold_path else None
                self.features = Features(name, store, ttl, cold, lookups, metrics)
                for release in releases.serving():
                    self.features.fit(release)
            except DataError as error:
                raise file.refuse(COLD_START, error) from None
            releases.vet = self.features.fit

        self.shadow = Shadow(self.breakers, metrics)
        self.explorer = Explorer(config.exploration, metrics) if config.exploration else None
        kept = config.exploration or Exploration()
        self.feedback = Feedback(
            name, self._store(kept.memory), kept.feedback_ttl, releases, self.explorer, metrics
        )

    def _store(self, memory: int) -> Store:
        """In the process each level has its own, so that a flood of results evicts no features."""
        return self.remote or LocalStore(memory)


def _open_remote(file: ConfigFile, url: str, timeout: float, breakers: Breakers) -> RedisStore:
    from tensorsmith.serving.traffic.redis_store import RedisStore

    try:
        return RedisStore(url, timeout, breakers.of_store())
    except (ValueError, TypeError):
        # The URL may hold a password, so it is not shown.
        fix = "Write redis://HOST:PORT/DB, rediss://HOST:PORT/DB or unix:///PATH"
        raise file.refuse(
            ("cache", "url"), f"cache.url is not the address of a Redis or Valkey. {fix}"
        ) from None
