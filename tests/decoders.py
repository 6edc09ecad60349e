"""Small random language models of any family, with weights large enough for attention, windows and caps to matter."""

import numpy as np
import tokenizers
import torch
import transformers

from tests.sources import open_folder

VOCABULARY = 331
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "num_local_experts": 5,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 52,
    "ffn_dim": 100,
    "word_embed_proj_dim": 72,
}
"""Each is set where the family's config has it."""
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "mistral": {"sliding_window": 7},
    "qwen3": {"head_dim": 20},
    "gemma2": {
        "sliding_window": 7,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.5,
        "final_logit_softcapping": 4.0,
    },
    "granitemoe": {"attention_multiplier": 0.21, "residual_multiplier": 0.7, "logits_scaling": 1.5},
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXT = (
    "The river ran past the old mill, and the miller's daughter counted the boats that went down to the sea. "
    "In winter there were fewer of them, so she read about other rivers, other mills and other weather instead."
)


def save_decoder(folder, family="llama", tokenizer=True, **config_overrides):
    """The model, in eval mode with eager attention. It is also saved in `folder`."""
    kind = transformers.CONFIG_MAPPING[family]
    usual = kind()
    sizes = {
        name: size
        for name, size in SIZES.items()
        if name not in config_overrides
        and hasattr(usual, name)
        and not isinstance(getattr(kind, name, None), property)
    }
    config = kind(**sizes | TOKENS | FAMILIES.get(family, {}) | config_overrides)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(std=1.2 * config.hidden_size**-0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1 if name.endswith("bias") else 0.2)
    model.save_pretrained(folder)
    if tokenizer:
        make_tokenizer(config.vocab_size).save_pretrained(folder)
    return model


def make_tokenizer(vocabulary=VOCABULARY):
    """Byte-level BPE that starts each text with `<s>`. It has at least 259 tokens."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=bytes_.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def source_logits(model, token_ids):
    """`[tokens, vocabulary]`, of one sequence."""
    with torch.no_grad():
        ids = torch.from_numpy(np.array(token_ids, np.int64))[None]
        return model(input_ids=ids, use_cache=False).logits[0].numpy()


def open_decoder(folder):
    """The source for the model in `folder / "model"`."""
    (folder / "recipe.yaml").write_text("name: decoder\nmodel: {hf: ./model}\n")
    return open_folder(folder)
