"""Installs a peer, and builds its models, where they are missing.

PEERS/NAME/            a peer's virtual environment
PEERS/models/MODEL/    what the peers made of a model
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.worker import QUIET, ROOT

PACKAGES = {
    "genai": ["onnxruntime-genai==0.18.0"],
    # From source, so that it is built for this CPU.
    "llama": ["--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38", "gguf==0.19.0"],
    # It imports a name that later OpenTelemetry releases have dropped.
    "olive": ["olive-ai==0.13.0", "opentelemetry-sdk==1.39.1"],
    "openvino": ["openvino==2026.5.1", "nncf==3.4.0"],
}
BUILDING = {"CMAKE_ARGS": "-DLLAVA_BUILD=OFF"}
"""Leaves out the image models of llama.cpp, which take long to compile."""
SEES_OURS = ("olive",)
"""It only converts, and would otherwise install a second PyTorch."""


@dataclass(frozen=True)
class Installed:
    folder: Path
    model: str
    """A hub id or a folder."""

    def built(self, name: str, build: Callable[[Path], None]) -> Path:
        """The folder that `build` has filled, now or earlier."""
        folder = self.folder.resolve() / "models" / self.model.strip("./").replace("/", "--") / name
        if not folder.exists():
            partial = folder.with_name(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            build(partial)
            partial.rename(folder)
        return folder

    def convert(self, peer: str, module: str, *arguments: object, borrows: bool = False) -> None:
        """A converter that `borrows` gets our torch and transformers. The engines never see them."""
        borrowed = {"PYTHONPATH": sysconfig.get_path("purelib")} if borrows else {}
        command = [str(self.python(peer)), "-m", module, *map(str, arguments)]
        subprocess.run(command, cwd=ROOT, env=os.environ | borrowed | QUIET, stdout=sys.stderr, check=True)

    def python(self, peer: str) -> Path:
        folder = self.folder.resolve() / peer
        python, done = folder / "bin" / "python", folder / "installed"
        if not done.exists():
            print(f"Installing {' '.join(PACKAGES[peer])} in {folder}.", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            if peer in SEES_OURS:
                packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
                (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
            install = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES[peer]]
            subprocess.run(install, env=os.environ | BUILDING, stdout=sys.stderr, check=True)
            done.touch()
        return python
