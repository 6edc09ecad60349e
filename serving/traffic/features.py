"""Fills in what a request leaves out: from the user's recent features, and failing that from the cold-start file."""

from __future__ import annotations

import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import orjson

from tensorsmith.errors import DataError, InputError
from tensorsmith.serving.calls import Call, Refusal, Shed
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.traffic.cold_start import ColdFile, ColdStart
from tensorsmith.serving.traffic.course import Course
from tensorsmith.serving.traffic.lookups import Lookups
from tensorsmith.serving.traffic.rows import Rows
from tensorsmith.serving.traffic.stores import Store, StoreDownError, key_of
from tensorsmith.signature import Batch

AGES = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86_400, 3 * 86_400, 7 * 86_400)
MOST_RECORD_BYTES = 1 << 20
LATEST_TIME = 1e11
"""In seconds. A later one is in milliseconds by mistake."""
NOT_KEPT = "this server keeps no features. Add `cache: {features: true}` to its configuration"


class Features:
    def __init__(
        self,
        name: str,
        store: Store | None,
        ttl: float,
        cold: ColdFile | None,
        lookups: Lookups,
        metrics: Metrics,
    ) -> None:
        """`store` holds the users' own, if they have any."""
        self._name, self._store, self._ttl, self._cold, self._lookups = name, store, ttl, cold, lookups
        self._age = metrics.histogram("feature_age_seconds", "The age of a user's features when used.", AGES)
        self._fitted: WeakKeyDictionary[Release, tuple[Rows, ColdStart]] = WeakKeyDictionary()

    def fit(self, release: Release) -> tuple[Rows, ColdStart]:
        """Raises `DataError` if the cold-start file does not suit the artifact. Any thread may call this."""
        if (fitted := self._fitted.get(release)) is None:
            fitted = self._fitted[release] = _fit(release, self._cold)
        return fitted

    def replace_cold(self, cold: ColdFile, serving: list[Release]) -> None:
        """If it raises `DataError`, nothing has changed."""
        self._fitted = WeakKeyDictionary({release: _fit(release, cold) for release in serving})
        self._cold = cold

    async def write(
        self, release: Release, owner: Call, written: Mapping[str, object], when: float | None
    ) -> None:
        """Replaces all the features of `owner`'s user, scene and feature version."""
        if (store := self._store) is None:
            raise Refusal(404, NOT_KEPT)
        self.fit(release)[0].read(written)
        record = orjson.dumps({"time": time.time() if when is None else when, "inputs": written})
        if len(record) > MOST_RECORD_BYTES:
            raise Refusal(
                413, f"a user's features take at most {MOST_RECORD_BYTES >> 20} MiB as JSON. Send fewer"
            )
        try:
            await store.put(self._key(owner, release), record, self._ttl)
        except StoreDownError:
            raise Shed("store", "the store did not take the features. Try again") from None

    async def fill(self, course: Course) -> None:
        rows, cold = self.fit(course.release)
        if not (lacking := rows.lacking(course.inputs)):
            return
        call, notes = course.call, course.notes
        outcome, own = await self._of_user(course, rows) if self._store and call.user else ("", {})
        found = [name for name in lacking if name in own]
        rest = [name for name in lacking if name not in own]
        if outcome:
            self._lookups.count("features", "miss" if rest and outcome == "hit" else outcome)
        if found:
            notes["features"] = ",".join(found)
        if rest:
            general = cold.features(call.scene, _version(call, course.release))
            absent = [name for name in rest if name not in general]
            if self._cold:
                self._lookups.count("cold_start", "miss" if absent else "hit")
            if absent:
                raise _nowhere(absent, store_down=outcome == "down")
            own = general | own
            notes["cold_start"] = ",".join(rest)
            course.fall_back("features")
        course.inputs = rows.fill(course.inputs, own, lacking)

    async def _of_user(self, course: Course, rows: Rows) -> tuple[str, Batch]:
        """Others write to the store too, so a record is checked whenever it is read."""
        key = self._key(course.call, course.release)
        try:
            stored = self._store and await self._store.get(key, None, course.call.deadline)
        except StoreDownError:
            return "down", {}
        if not stored:
            return "miss", {}
        try:
            record = orjson.loads(stored) if len(stored) <= MOST_RECORD_BYTES else None
            if not isinstance(record, dict) or not isinstance(record.get("inputs"), dict):
                return "invalid", {}
            features = rows.read(record["inputs"])
        except (orjson.JSONDecodeError, InputError):
            return "invalid", {}
        if (when := record.get("time")) is not None:
            # Taken as it is, a time in milliseconds would pass for fresh for ever.
            if type(when) not in (int, float) or not 0 <= when <= LATEST_TIME:
                return "invalid", {}
            self._age.observe(max(0.0, time.time() - when))
        return "hit", features

    def _key(self, call: Call, release: Release) -> str:
        return key_of(self._name, "features", call.user, call.scene, _version(call, release))


def _version(call: Call, release: Release) -> str | None:
    return call.feature_version or release.feature_version


def _fit(release: Release, cold: ColdFile | None) -> tuple[Rows, ColdStart]:
    rows = Rows(release.manifest.signature)
    if cold is None:
        return rows, ColdStart({})
    general = cold.for_model(rows, release.feature_version)
    if not general.entries:
        raise DataError(f"{cold.path} has no entry for feature version {release.feature_version!r}. Add one")
    return rows, general


def _nowhere(names: list[str], *, store_down: bool) -> Exception:
    listed = ", ".join(map(repr, names))
    if store_down:
        return Shed(
            "store", f"the feature store does not answer, and {listed} has no cold-start value. Try again"
        )
    return InputError(
        f"missing input {listed}, which is neither among the user's features nor in the cold-start file. Send it, "
        "or write the user's features first"
    )
