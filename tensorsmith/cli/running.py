"""`run`: one batch, from a file to a file."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorsmith.cli.adapters import Adapters, choose_adapters
from tensorsmith.cli.options import AsJson, Folder, Hosts, Target, Threads, Verbose
from tensorsmith.cli.terminal import show_json, show_lines
from tensorsmith.errors import InputError, RunError

if TYPE_CHECKING:
    from tensorsmith.artifact.manifest import Manifest
    from tensorsmith.signature import Batch


def run(
    folder: Folder,
    source: Annotated[Path, typer.Option("--input", "-i", help="An .npz with an array for each input.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .npz to write, with an array for each output.")
    ],
    adapter: Adapters = None,
    target: Target = None,
    threads: Threads = None,
    hosts: Hosts = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run one batch."""
    import numpy as np

    from tensorsmith.artifact.manifest import read_manifest
    from tensorsmith.artifact.writing import write_atomically
    from tensorsmith.runtime.loading import load

    manifest = read_manifest(folder)
    batch = read_batch(source, manifest)
    if output.is_dir() or not output.parent.is_dir() or (output.exists() and output.samefile(source)):
        raise InputError(
            f"cannot write to {output}. Give --output a file other than the input, in a folder that exists"
        )
    with load(folder, target, threads, hosts=hosts) as engine:
        outputs = engine.run(
            batch, choose_adapters(engine, adapter, manifest.signature.count_rows(batch), "row")
        )
    # np.savez takes names as keywords, and would mistake an output named `file` for its own argument.
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    try:
        # A link, a pipe or a device is written through, not replaced.
        if output.is_symlink() or (output.exists() and not output.is_file()):
            output.write_bytes(buffer.getvalue())
        else:
            write_atomically(output, buffer.getvalue())
    except OSError as error:
        raise RunError(f"cannot write {output}: {error.strerror}. Choose another --output") from error
    if as_json:
        described = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in outputs.items()}
        show_json({"path": str(output), "outputs": described})
    else:
        show_lines(
            [*(f"{name}: {a.dtype} {list(a.shape)}" for name, a in outputs.items()), f"Wrote {output}"]
        )


def read_batch(path: Path, manifest: Manifest) -> Batch:
    """A data file may be run as it is, so its labels are passed over."""
    from tensorsmith.compiler.data import read_arrays
    from tensorsmith.runtime.admission import admit_tokens

    arrays, signature = read_arrays(path), manifest.signature
    if all(spec.name != "label" for spec in signature.inputs):
        arrays.pop("label", None)
    try:
        return admit_tokens(signature, arrays) if manifest.decoder else signature.conform(arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
