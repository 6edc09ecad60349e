"""What onnxruntime-genai and llama.cpp make of a language model, and how each is started."""

from __future__ import annotations

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import THREADS
from benchmarks.peers.installing import Installed
from benchmarks.peers.worker import Remote, start

GGUF_TYPES = ("Q4_0", "Q4_K_M")


class Peers(Installed):
    def genai(self, *, pruned: bool) -> AbstractContextManager[Remote]:
        """`pruned` computes logits for a prompt's last token only, which is not the builder's default."""
        return start(
            self.python("genai"),
            f"{__package__}.genai",
            folder=self.genai_folder(pruned=pruned),
            threads=THREADS,
        )

    def llama(self, type: str, *, flash_attention: bool) -> AbstractContextManager[Remote]:
        python, file = self.python("llama"), self.gguf_file(type)
        return start(
            python, f"{__package__}.llama", file=file, threads=THREADS, flash_attention=flash_attention
        )

    def genai_folder(self, *, pruned: bool) -> Path:
        def build(folder: Path) -> None:
            options = ["hf_token=false", "accuracy_level=4", f"prune_lm_head={str(pruned).lower()}"]
            with tempfile.TemporaryDirectory() as cache:
                arguments = ["-i", self._checkpoint(), "-o", folder, "-p", "int4", "-e", "cpu", "-c", cache]
                self.convert(
                    "genai",
                    "onnxruntime_genai.models.builder",
                    *arguments,
                    "--extra_options",
                    *options,
                    borrows=True,
                )

        return self.built("genai-pruned" if pruned else "genai", build)

    def gguf_file(self, type: str) -> Path:
        def build(folder: Path) -> None:
            self.convert(
                "llama",
                f"{__package__}.gguf_files",
                self._checkpoint(),
                folder,
                THREADS,
                *GGUF_TYPES,
                borrows=True,
            )

        return self.built("gguf", build) / f"{type}.gguf"

    def _checkpoint(self) -> Path:
        if Path(self.model).is_dir():
            return Path(self.model).resolve()
        return Path(snapshot_download(self.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
