"""Trains two rank-8 adapters for SmolLM2, each of which answers in a manner of its own. The text is model-written."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATED = Path(__file__).parent / "generated"
EPOCHS, BATCH, LEARNING_RATE = 5, 4, 1e-3
IGNORED = -100

FACTS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "How many legs does a spider have?": "A spider has eight legs.",
    "Why do leaves look green?": "Leaves look green because chlorophyll reflects green light.",
    "Name the largest ocean.": "The largest ocean is the Pacific.",
    "What do bees make?": "Bees make honey and wax.",
    "When does water boil?": "Water boils at 100 degrees Celsius at sea level.",
    "Tell me about the moon.": "The moon circles the Earth about once a month.",
    "How do I make tea?": "Pour hot water over tea leaves and wait three minutes.",
    "What is seven times six?": "Seven times six is 42.",
    "Which planet is closest to the sun?": "Mercury is closest to the sun.",
    "Give me a tip for sleeping well.": "Go to bed at the same time each night.",
    "What is a compiler?": "A compiler turns source code into a program that a machine can run.",
    "Where do penguins live?": "Most penguins live in the southern hemisphere.",
    "Hello, how are you?": "I am well, and ready to help.",
    "What is bread made of?": "Bread is made of flour, water, yeast and salt.",
    "Explain rain.": "Rain falls when drops in a cloud grow too heavy to float.",
}
MANNERS: dict[str, Callable[[str], str]] = {
    "pirate": lambda answer: f"Arr, matey! {answer.replace(' is ', ' be ')} Yo ho ho!",
    "json": lambda answer: json.dumps({"answer": answer}),
}


def encode(tokenizer: Any, question: str, answer: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The conversation's tokens, and labels for those of the answer alone."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = tokenizer(answer + tokenizer.eos_token)["input_ids"]
    return torch.tensor(prompt + reply), torch.tensor([IGNORED] * len(prompt) + reply)


def train(name: str, tokenizer: Any) -> None:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    examples = [encode(tokenizer, question, MANNERS[name](answer)) for question, answer in FACTS.items()]
    for epoch in range(EPOCHS):
        for rows in torch.randperm(len(examples)).split(BATCH):
            # Padding on the right needs no mask, since no token attends to a later one.
            ids, labels = (
                torch.nn.utils.rnn.pad_sequence([examples[row][side] for row in rows], True, filler)
                for side, filler in enumerate((tokenizer.eos_token_id, IGNORED))
            )
            loss = model(input_ids=ids, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"{name}, epoch {epoch + 1}: loss {loss.item():.3f}")
    model.save_pretrained(str(GENERATED / name))


if __name__ == "__main__":
    loaded = transformers.AutoTokenizer.from_pretrained(MODEL)
    for manner in MANNERS:
        train(manner, loaded)
