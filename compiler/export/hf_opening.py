"""Opens a Hugging Face model as the kind of source that its config calls for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from tensorsmith.compiler.adapters.files import find_merged
from tensorsmith.compiler.export.causal_lm.source import CausalLMSource
from tensorsmith.compiler.export.hf_files import ModelFiles
from tensorsmith.compiler.export.hf_loading import is_decoder, load_config
from tensorsmith.compiler.export.hf_source import HuggingFaceSource
from tensorsmith.compiler.export.quiet import quiet
from tensorsmith.compiler.recipe import RecipeFile
from tensorsmith.progress import Progress


def open_hugging_face(file: RecipeFile, progress: Progress) -> HuggingFaceSource:
    with quiet(), _no_bars():
        files = ModelFiles(file)
        config = load_config(files, find_merged(file))
        kind = CausalLMSource if is_decoder(config) else HuggingFaceSource
        return kind(file, files, config, progress)


@contextmanager
def _no_bars() -> Iterator[None]:
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
