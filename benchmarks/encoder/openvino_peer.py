"""OpenVINO as a peer. As a program, it converts an ONNX file and has NNCF quantize that."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path
from typing import Any

import openvino  # type: ignore[import-not-found]


class Peer:
    def __init__(self, file: Path, threads: int) -> None:
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        self._model = openvino.Core().compile_model(file, "CPU", settings)

    def run(self, batch: dict[str, Any]) -> Any:
        return self._model(batch)[0]


def main() -> None:
    import nncf  # type: ignore[import-not-found]

    source, batches, folder = map(Path, sys.argv[1:])
    model = openvino.convert_model(source)
    openvino.save_model(model, folder / "float.xml", compress_to_fp16=False)
    data = nncf.Dataset(pickle.loads(batches.read_bytes()))
    openvino.save_model(
        nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER), folder / "int8.xml"
    )


if __name__ == "__main__":
    main()
