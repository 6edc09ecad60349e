"""Fills in what a request leaves out: from the user's recent features, and failing that from the cold-start file."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tensorsmith.errors import DataError, InputError
from tensorsmith.serving.calls import Call, Refusal, Shed
from tensorsmith.serving.metrics import Metrics
from tensorsmith.serving.release import Release
from tensorsmith.serving.traffic.cold_start import ColdFile, ColdStart
from tensorsmith.serving.traffic.course import Course
from tensorsmith.serving.traffic.lookups import Lookups
from tensorsmith.serving.traffic.records import Records
from tensorsmith.serving.traffic.rows import Rows
from tensorsmith.serving.traffic.stores import Store, StoreDownError, key_of
from tensorsmith.signature import Batch

AGES = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86_400, 3 * 86_400, 7 * 86_400)
NOT_KEPT = "this server keeps no features. Add `cache: {features: true}` to its configuration"


class Fitted(NamedTuple):
    rows: Rows
    records: Records
    cold: ColdStart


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
        self._fitted: WeakKeyDictionary[Release, Fitted] = WeakKeyDictionary()

    def fit(self, release: Release) -> Fitted:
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
        record = self.fit(release).records.write(written, time.time() if when is None else when)
        try:
            await store.put(self._key(owner, release), record, self._ttl)
        except StoreDownError:
            raise Shed("store", "the store did not take the features. Try again") from None

    async def fill(self, course: Course) -> None:
        rows, records, cold = self.fit(course.release)
        if not (lacking := rows.lacking(course.inputs)):
            return
        call, notes = course.call, course.notes
        outcome, own = await self._of_user(course, records) if self._store and call.user else ("", {})
        general: Batch = {}
        if any(name not in own for name in lacking):
            general = cold.features(call.scene, _version(call, course.release))
            own = _beside(rows, own, {name: general[name] for name in lacking if name in general})
        found = [name for name in lacking if name in own]
        rest = [name for name in lacking if name not in own]
        if outcome:
            self._lookups.count("features", "miss" if rest and outcome == "hit" else outcome)
        if found:
            notes["features"] = ",".join(found)
        if rest:
            absent = [name for name in rest if name not in general]
            if self._cold:
                self._lookups.count("cold_start", "miss" if absent else "hit")
            if absent:
                raise _nowhere(absent, store_down=outcome == "down")
            own = general | own
            notes["cold_start"] = ",".join(rest)
            course.fall_back("features")
        course.inputs = rows.fill(course.inputs, own, lacking)

    async def _of_user(self, course: Course, records: Records) -> tuple[str, Batch]:
        key = self._key(course.call, course.release)
        try:
            stored = self._store and await self._store.get(key, None, course.call.deadline)
        except StoreDownError:
            return "down", {}
        if not stored:
            return "miss", {}
        if (record := records.read(stored)) is None:
            return "invalid", {}
        if record.time is not None:
            self._age.observe(max(0.0, time.time() - record.time))
        return "hit", record.features

    def _key(self, call: Call, release: Release) -> str:
        return key_of(self._name, "features", call.user, call.scene, _version(call, release))


def _beside(rows: Rows, own: Batch, general: Batch) -> Batch:
    """A user's feature gives way to its cold-start value if another that must be as long is cold and is not."""
    cold = {name: array for name, array in general.items() if name not in own}
    if not (beaten := general.keys() & rows.clashing(own, cold)):
        return own
    return _beside(rows, {name: array for name, array in own.items() if name not in beaten}, general)


def _version(call: Call, release: Release) -> str | None:
    return call.feature_version or release.feature_version


def _fit(release: Release, cold: ColdFile | None) -> Fitted:
    rows = Rows(release.manifest.signature)
    if cold is None:
        return Fitted(rows, Records(rows), ColdStart({}))
    general = cold.for_model(rows, release.feature_version)
    if not general.entries:
        raise DataError(f"{cold.path} has no entry for feature version {release.feature_version!r}. Add one")
    return Fitted(rows, Records(rows), general)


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
