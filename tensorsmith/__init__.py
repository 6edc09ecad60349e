"""Compiles models into engines, and runs them. `__all__` is the public API; the subpackages are internal."""

import os

# ONNX Runtime reads this once, as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
