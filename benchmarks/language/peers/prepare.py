"""Installs the peers and builds their models, where they are missing. Each benchmark does so as it starts.

PEERS/genai/  PEERS/llama/    virtual environments
PEERS/models/MODEL/           genai's folders, and the GGUF files
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import THREADS
from benchmarks.language.peers.worker import ROOT, Remote, start

PACKAGES = {
    "genai": ["onnxruntime-genai==0.18.0"],
    # From source, so that it is built for this CPU.
    "llama": ["--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38", "gguf==0.19.0"],
}
GGUF_TYPES = ("Q4_0", "Q4_K_M")


@dataclass(frozen=True)
class Peers:
    folder: Path
    model: str
    """A hub id or a folder."""

    def genai(self, *, pruned: bool) -> AbstractContextManager[Remote]:
        """`pruned` computes logits for a prompt's last token only, which is not the builder's default."""
        return start(self._python("genai"), "genai", folder=self.genai_folder(pruned=pruned), threads=THREADS)

    def llama(self, type: str, *, flash_attention: bool) -> AbstractContextManager[Remote]:
        python, file = self._python("llama"), self.gguf_file(type)
        return start(python, "llama", file=file, threads=THREADS, flash_attention=flash_attention)

    def genai_folder(self, *, pruned: bool) -> Path:
        def build(folder: Path) -> None:
            options = ["hf_token=false", "accuracy_level=4", f"prune_lm_head={str(pruned).lower()}"]
            with tempfile.TemporaryDirectory() as cache:
                arguments = ["-i", self._checkpoint(), "-o", folder, "-p", "int4", "-e", "cpu", "-c", cache]
                self._convert(
                    "genai", "onnxruntime_genai.models.builder", *arguments, "--extra_options", *options
                )

        return self._built("genai-pruned" if pruned else "genai", build)

    def gguf_file(self, type: str) -> Path:
        def build(folder: Path) -> None:
            self._convert(
                "llama", f"{__package__}.gguf_files", self._checkpoint(), folder, THREADS, *GGUF_TYPES
            )

        return self._built("gguf", build) / f"{type}.gguf"

    def _built(self, name: str, build: Callable[[Path], None]) -> Path:
        folder = self.folder.resolve() / "models" / self.model.strip("./").replace("/", "--") / name
        if not folder.exists():
            partial = folder.with_name(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            build(partial)
            partial.rename(folder)
        return folder

    def _checkpoint(self) -> Path:
        if Path(self.model).is_dir():
            return Path(self.model).resolve()
        return Path(snapshot_download(self.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))

    def _convert(self, peer: str, module: str, *arguments: object) -> None:
        # Converters need torch and transformers, and borrow ours. The engines never see them.
        borrowed = {"PYTHONPATH": sysconfig.get_path("purelib")}
        variables = os.environ | borrowed | {"ORT_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
        command = [str(self._python(peer)), "-m", module, *map(str, arguments)]
        subprocess.run(command, cwd=ROOT, env=variables, stdout=sys.stderr, check=True)

    def _python(self, peer: str) -> Path:
        folder = self.folder.resolve() / peer
        python = folder / "bin" / "python"
        if not folder.exists():
            print(f"Installing {' '.join(PACKAGES[peer])} in {folder}.", file=sys.stderr)
            try:
                subprocess.run([sys.executable, "-m", "venv", folder], check=True)
                subprocess.run(
                    [python, "-m", "pip", "install", *PACKAGES[peer]], stdout=sys.stderr, check=True
                )
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        return python
