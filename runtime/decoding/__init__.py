"""Generates from a language model.

`Decoder` turns calls into requests. The `Driver` runs steps for them, each planned by the `Scheduler` over a
`BlockPool` and run by a `Stepper`, which alone knows the device. The `Pump` waits for readers that cannot.
"""

from tensorsmith.runtime.decoding.decoder import Decoder
from tensorsmith.runtime.decoding.results import Completion, Piece
from tensorsmith.runtime.decoding.stream import Stream

__all__ = ["Completion", "Decoder", "Piece", "Stream"]
