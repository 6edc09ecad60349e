"""Lets a merged adapter bring the task head that a pretrained encoder's checkpoint lacks."""

from __future__ import annotations

from typing import Any

from transformers.models.auto import modeling_auto

from tensorsmith.compiler.adapters.files import AdapterFiles
from tensorsmith.compiler.export.lora.loading import read_config, read_tensors

CLASSES = {
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
LAST_LAYERS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight", ".qa_outputs.weight")


def adopt_task(config: Any, adapter: AdapterFiles) -> None:
    """Makes `config` name the class, and the number of labels, that the adapter was trained with."""
    with adapter.at_fault():
        kind = CLASSES.get(read_config(adapter)[0].task_type, {}).get(config.model_type)
        heads = (
            [each for key, each in read_tensors(adapter).items() if key.endswith(LAST_LAYERS)] if kind else []
        )
    if heads:
        config.architectures = [kind]
        if config.num_labels != len(heads[0]):
            config.num_labels = len(heads[0])
