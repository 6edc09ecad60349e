"""LoRA adapters at run time: read from PEFT's folders, registered by name, and copied into slots as rows need them."""

from tensorsmith.runtime.adapters.adapted import Adapted
from tensorsmith.runtime.adapters.originals import FINGERPRINTS, fingerprints
from tensorsmith.runtime.adapters.packed import Packed
from tensorsmith.runtime.adapters.reading import read_adapter
from tensorsmith.runtime.adapters.store import Choice, Store

__all__ = ["FINGERPRINTS", "Adapted", "Choice", "Packed", "Store", "fingerprints", "read_adapter"]
