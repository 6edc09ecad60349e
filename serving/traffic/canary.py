"""Which calls a canary gets. It depends on the call and the settings alone, so every server agrees."""

from __future__ import annotations

import hashlib

from tensorsmith.serving.calls import Call
from tensorsmith.serving.config.sections import Canary


def bucket(user: str, salt: str = "") -> float:
    """From 0 up to 100, evenly."""
    digest = hashlib.sha256(f"{salt}\0{user}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6]) * 100 / 2**48


def takes(canary: Canary, call: Call) -> bool:
    """A call without a user has no bucket, and stays with the stable artifact until all users have left it."""
    return (
        (canary.scenes is None or call.scene in canary.scenes)
        and (canary.regions is None or call.region in canary.regions)
        and (bucket(call.user, canary.salt) < canary.percent if call.user else canary.percent == 100)
    )
