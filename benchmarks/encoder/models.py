"""What ONNX Runtime, Olive and OpenVINO each make of one plain export, by their own documented ways."""

from __future__ import annotations

import json
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoConfig, AutoModelForSequenceClassification

from benchmarks.harness import THREADS
from benchmarks.peers.installing import Installed
from benchmarks.peers.worker import Remote, start
from tensorsmith.signature import Batch

FILE = "model.onnx"
OPENVINO = f"{__package__}.openvino_peer"


@dataclass(frozen=True)
class Peers(Installed):
    calibration: Sequence[Batch]

    def exported(self) -> Path:
        def build(folder: Path) -> None:
            model = AutoModelForSequenceClassification.from_pretrained(
                self.model, attn_implementation="eager"
            )
            batch = self.calibration[0]
            torch.onnx.export(
                model.eval(),
                tuple(map(torch.from_numpy, batch.values())),
                folder / FILE,
                input_names=list(batch),
                dynamic_axes={name: {0: "batch", 1: "sequence"} for name in batch},
                opset_version=17,
                dynamo=False,
            )

        return self.built("exported", build) / FILE

    def onnx_runtime(self, *, per_channel: bool) -> Path:
        """`per_channel`, with a reduced range, is its advice for CPUs without VNNI, where the default saturates."""

        def fuse(folder: Path) -> None:
            fused = optimize_model(str(self.exported()), "bert", **self._sizes())
            print(
                "ONNX Runtime fused:", {op: n for op, n in fused.get_fused_operator_statistics().items() if n}
            )
            fused.save_model_to_file(str(folder / FILE))

        def quantize(folder: Path) -> None:
            quantize_dynamic(
                self.built("fused", fuse) / FILE,
                folder / FILE,
                weight_type=QuantType.QInt8,
                per_channel=per_channel,
                reduce_range=per_channel,
                extra_options={"DefaultTensorType": 1},
            )

        return self.built("int8-per-channel" if per_channel else "int8", quantize) / FILE

    def olive(self) -> Path:
        def build(folder: Path) -> None:
            workflow = {
                "input_model": {"type": "ONNXModel", "model_path": str(self.exported())},
                "passes": {
                    "fuse": {"type": "OrtTransformersOptimization", "model_type": "bert", **self._sizes()},
                    "quantize": {"type": "OnnxDynamicQuantization"},
                },
                "cache_dir": str(folder / "cache"),
                "output_dir": str(folder / "out"),
            }
            (folder / "workflow.json").write_text(json.dumps(workflow))
            self.convert("olive", "olive", "run", "--config", folder / "workflow.json")

        return self.built("olive", build) / "out" / FILE

    def openvino_file(self, *, int8: bool) -> Path:
        def build(folder: Path) -> None:
            (folder / "batches").write_bytes(pickle.dumps(list(self.calibration)))
            self.convert("openvino", OPENVINO, self.exported(), folder / "batches", folder)

        return self.built("openvino", build) / ("int8.xml" if int8 else "float.xml")

    def openvino(self, *, int8: bool) -> AbstractContextManager[Remote]:
        return start(self.python("openvino"), OPENVINO, file=self.openvino_file(int8=int8), threads=THREADS)

    def _sizes(self) -> dict[str, int]:
        config = AutoConfig.from_pretrained(self.model)
        return {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
