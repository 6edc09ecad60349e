"""A model whose logits are a hash of the KV slots that it reads, and small tokenizers of both usual kinds."""

import zlib
from unittest.mock import Mock

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tensorsmith.decoder import DecoderRecord, PoolRecord
from tensorsmith.runtime.decoding import decoder as decoding

VOCABULARY = 300


def hashed_logits(tokens):
    return np.random.default_rng(zlib.crc32(repr(list(tokens)).encode())).normal(size=VOCABULARY).astype("f")


def hashed_greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(hashed_logits(tokens).argmax()))
    return tokens[len(prompt) :]


class HashingStepper:
    """`before` sees each step first, and may wait or raise. `logits_of` gets the tokens found in the blocks."""

    def __init__(self, block_size):
        self.size, self.slots, self.steps = block_size, {}, []
        self.before, self.logits_of = lambda chunks: None, hashed_logits

    def run(self, chunks):
        self.before(chunks)
        self.steps.append([(chunk.start, chunk.stop, chunk.rows) for chunk in chunks])
        rows = []
        for chunk in chunks:
            tokens = [*chunk.sequence.tokens[: chunk.stop], *chunk.draft]
            places = [(chunk.sequence.blocks[p // self.size], p % self.size) for p in range(len(tokens))]
            self.slots.update(zip(places[chunk.start :], tokens[chunk.start :], strict=True))
            found = [self.slots[place] for place in places]
            rows += [self.logits_of(found[: end + 1]) for end in range(len(found) - chunk.rows, len(found))]
        return np.array(rows, np.float32).reshape(len(rows), VOCABULARY)


def executor_with(steps):
    return Mock(open_steps=Mock(return_value=steps))


def hashing_decoder(monkeypatch, blocks=64, block_size=4, text_files=None, step_tokens=16, **record):
    stepper = HashingStepper(block_size)
    monkeypatch.setattr(decoding, "PagedStepper", lambda *_, **__: stepper)
    monkeypatch.setattr(decoding, "STEP_TOKENS", step_tokens)
    pool = PoolRecord("fp32", block_size, blocks, 1)
    record = DecoderRecord(**{"vocabulary": VOCABULARY, "context": 200, "pool": pool} | record)
    return decoding.Decoder(executor_with(None), record, text_files or {}), stepper


def byte_level_tokenizer():
    """With tokens that start and end within characters."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["a日 a本 aé aü the end 🙂 the 🙃 end語x 誰x the END"], trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a space is part of the next word, the first is dropped, and unknown characters are bytes."""
    pieces = ["<pad>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehnt"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("n", "d")]
    vocabulary = {piece: token for token, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
