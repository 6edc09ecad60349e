"""What generating text needs besides the graph: the tokenizer, the chat template and the special tokens."""

from __future__ import annotations

from typing import Any

import tokenizers

from tensorsmith.decoder import CHAT_TEMPLATE, TOKENIZER

SAMPLES = (
    "Hello , world ! It 's 12345 o'clock, is n't it ?",
    "  two spaces\tand a tab\n\nthen a paragraph ",
    "Ünïcödé, 日本語 and 🙂",
)


def read_text_files(tokenizer: Any) -> tuple[dict[str, bytes], list[str]]:
    """The artifact's files, and notes on whatever they leave out."""
    if tokenizer is None:
        return {}, ["The model has no tokenizer, so prompts are lists of token ids."]
    only_ids = "so the artifact has no tokenizer, and prompts are lists of token ids."
    if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
        return {}, [f"{type(tokenizer).__name__} has no form that the tokenizers library runs, {only_ids}"]
    # transformers adjusts the backend as it loads, so this is not always the model's own tokenizer.json.
    alone = tokenizers.Tokenizer.from_str(backend.to_str())
    alone.no_truncation()
    alone.no_padding()
    samples = [*SAMPLES, f"before{tokenizer.eos_token or ''} after"]
    encoded = [tokenizer(text)["input_ids"] for text in samples]
    if encoded != [alone.encode(text).ids for text in samples]:
        return {}, [f"{type(tokenizer).__name__} splits text unlike the tokenizers library alone, {only_ids}"]
    notes = []
    if any(tokenizer.decode(ids) != alone.decode(ids, skip_special_tokens=False) for ids in encoded):
        notes.append(
            f"{type(tokenizer).__name__} tidies text after decoding it, such as spaces before punctuation. "
            "Generated text is left as its tokens spell it."
        )
    files = {TOKENIZER: alone.to_str().encode()}
    template = tokenizer.chat_template
    if isinstance(template, dict):
        names, template = sorted(template), template.get("default")
        kept = "only 'default' is kept" if template else "none is kept, since none is named 'default'"
        if names != ["default"]:
            notes.append(f"Of the chat templates {', '.join(names)}, {kept}.")
    if template:
        files[CHAT_TEMPLATE] = template.encode()
    return files, notes


def special_tokens(tokenizer: Any) -> dict[str, str]:
    named = {} if tokenizer is None else tokenizer.special_tokens_map
    return {name: token for name, token in named.items() if isinstance(token, str)}


def token_ids(name: str, model: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    """Those that the generation config, the config and the tokenizer give as `name`, in that order."""
    found: list[object] = []
    for holder in (getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer):
        stated = getattr(holder, name, None)
        found += stated if isinstance(stated, list | tuple) else [stated]
    return [each for each in dict.fromkeys(found) if isinstance(each, int) and 0 <= each < vocabulary]
