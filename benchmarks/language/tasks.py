"""Chat requests whose answers may quote their prompt, and others that give nothing to quote."""

from __future__ import annotations

import inspect
import random
import re
import shutil
import statistics
import textwrap
from dataclasses import dataclass
from pathlib import Path

PASSAGE_WORDS = range(70, 130)
FUNCTION_LETTERS = range(350, 800)
TYPO_SHARE = 0.08
QUESTIONS = (
    "Why is the sky blue?",
    "How do vaccines work?",
    "What caused the fall of the Roman Empire?",
    "How should I prepare for a job interview?",
    "What is inflation, and why does it matter?",
    "How do bees make honey?",
    "Why do we have seasons?",
    "What makes a good friend?",
    "How does a refrigerator keep food cold?",
    "What should I see on a first visit to Japan?",
    "Why do people dream?",
    "How are mountains formed?",
    "What is the best way to learn a language?",
    "How does the internet work?",
    "Why is the ocean salty?",
    "What did the printing press change?",
)
HEROES = ("a lighthouse keeper", "a lost robot", "an old violinist", "a fox")
PLACES = ("in a storm", "on Mars", "at a wedding", "in a library")


@dataclass(frozen=True)
class Task:
    name: str
    quotes: bool
    messages: list[str]
    temperature: float = 0.0


def draw_tasks(text: Path, count: int, part: int) -> list[Task]:
    """`count` requests each. Parts 0 and 1 share none, so one can be tuned on and the other measured."""
    chance = random.Random(part)

    def draw(choices: list[str]) -> list[str]:
        if count > len(own := choices[part::2]):
            raise SystemExit(f"A task has only {len(own)} requests. Ask for fewer, or give a longer text.")
        return chance.sample(own, count)

    def misspell(word: re.Match[str]) -> str:
        letters = word[0]
        return letters[0] + letters[2] + letters[1] + letters[3:] if chance.random() < TYPO_SHARE else letters

    passages, functions = _passages(text), _functions()
    stories = [f"Write a story about {hero} {place}." for hero in HEROES for place in PLACES]
    flawed = [re.sub(r"[a-z]{5,}", misspell, each) for each in draw(passages)]
    return [
        Task("Repeat a passage", True, [f"Repeat this text exactly:\n\n{each}" for each in draw(passages)]),
        Task("Correct a passage", True, [f"Correct the spelling in this text:\n\n{each}" for each in flawed]),
        Task(
            "Edit a function",
            True,
            [f"Add type hints to this function:\n\n```python\n{each}```" for each in draw(functions)],
        ),
        Task(
            "Summarise a passage", True, [f"{each}\n\nSummarize the text above." for each in draw(passages)]
        ),
        Task("Answer a question", False, draw(list(QUESTIONS))),
        Task("Write a story", False, draw(stories)),
        Task("Write a story, temperature 0.8", False, draw(stories), 0.8),
    ]


def _passages(text: Path) -> list[str]:
    """Paragraphs without unknown words, with WikiText's spaces around punctuation taken out."""
    passages = []
    for line in text.read_text(encoding="utf-8").splitlines():
        if len(line.split()) in PASSAGE_WORDS and "<unk>" not in line:
            joined = re.sub(r'" (.*?) "', r'"\1"', re.sub(r" @(.)@ ", r"\1", line.strip()))
            passages.append(re.sub(r" (?=[,.;:!?)%'])|(?<=[($]) ", "", joined))
    return passages


def _functions() -> list[str]:
    """From Python's own library."""
    found = (
        textwrap.dedent(inspect.getsource(function))
        for module in (inspect, random, shutil, statistics, textwrap)
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__
    )
    return [source for source in found if len(source) in FUNCTION_LETTERS]
