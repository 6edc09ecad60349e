"""The API key: where it comes from, and the check of a request against it."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Mapping

from tensorsmith.errors import InputError
from tensorsmith.serving.calls import Refusal

VARIABLE = "TENSORSMITH_API_KEY"


class Key:
    def __init__(self, secret: str) -> None:
        # Digests are compared, so that the time does not give the length away either.
        self._digest = hashlib.sha256(secret.encode()).digest()

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        matches = hmac.compare_digest(hashlib.sha256(given.strip()).digest(), self._digest)
        if not matches or scheme.lower() != b"bearer":
            raise Refusal(401, "the API key is missing or wrong. Send the header `Authorization: Bearer KEY`")


def read_key(environment: Mapping[str, str]) -> Key | None:
    """An empty value is refused, since it is usually a secret that failed to arrive."""
    if (secret := environment.get(VARIABLE)) is None:
        return None
    if not (secret := secret.strip()) or not (secret.isascii() and secret.isprintable()):
        raise InputError(f"{VARIABLE} is empty, or is not printable ASCII. Set it to a key, or unset it")
    return Key(secret)
