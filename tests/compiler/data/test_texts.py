import random

import numpy as np
import pytest

from tensorsmith.compiler.data import load_dataset
from tensorsmith.compiler.export.source import Preprocessing
from tensorsmith.errors import DataError
from tensorsmith.signature import Axis, Signature, TensorSpec

SIGNATURE = Signature(
    tuple(TensorSpec(name, "int64", ("batch", "sequence"), 0) for name in ("input_ids", "attention_mask")),
    (),
    {"batch": Axis(1, 2, 8), "sequence": Axis(1, 8, 30)},
    independent_rows=True,
)
TEXTS = ["a fine, warm film", "très dull", 'so "good"']
CSV = 'text,label\n"a fine, warm film",1\ntrès dull,0\n"so ""good""",1\n'
TSV = 'a fine, warm film\t1\ntrès dull\t0\nso "good"\t1\n'
JSONL = '{"text": "a fine, warm film", "label": 1}\n\n{"Label": "negative", "Text": "très dull"}\n'


def tokenize(texts, longest):
    """A token a character, so that a batch can be read back as text."""
    ids = np.zeros((len(texts), min(longest, max(map(len, texts)))), np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = [ord(character) for character in text[:longest]]
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}


@pytest.fixture
def read(tmp_path):
    def read(name, content, names=("NEGATIVE", "POSITIVE")):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        preprocessing = Preprocessing(tokenize, labels={name: at for at, name in enumerate(names)})
        data = load_dataset(tmp_path / name, SIGNATURE, preprocessing, None)
        texts = ["".join(map(chr, row[row > 0])) for batch in data.batches for row in batch["input_ids"]]
        return texts, data.labels and np.concatenate(data.labels).tolist(), data

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.CSV", CSV.replace("\n", "\r\n").encode(code)) for code in ("utf-8-sig", "utf-16", "cp1252")),
        ("a.csv", CSV.removeprefix("text,label\n")),
        ("a.csv", "Reviews, 2024\n\n" + CSV.replace("text,label", " Text , LABEL") + ",\n\n"),
        ("a.csv", CSV.replace("text,label", "phrase,gold")),
        ("a.csv", CSV.replace(",1", ",Positive").replace(",0", ",0.0")),
        ("a.csv", TSV.replace("\t", ";")),
        ("a.csv", "sep=;\ntext;label\n" + TSV.replace("\t", ";").replace("1", "1,0")),
        ("a.csv", ',label,sentence,by\n0,1,"a fine, warm film" ,x\n1,0,très dull,y\n2,1,so "good",z\n'),
        ("a.tsv", TSV),
        ("a.tsv", "Reviews\n\n" + TSV),
        ("a.tsv", '7\t1\ta fine, warm film\n8\t0\ttrès dull\n9\t1\tso "good"\n'),
        ("a.txt", "text\tlabel\n" + TSV),
        ("a.jsonl", JSONL + '{"text": "so \\"good\\"", "label": 1.0, "id": 3}'),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(read, name, content):
    assert read(name, content)[:2] == (TEXTS, [1, 0, 1])


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "text\n\none, 1\n", ["text", "one, 1"]),
        ("a.csv", 'text\none, two\n"three\nfour"\n', ["one, two", "three\nfour"]),
        ("a.tsv", '"one\t1\ntwo"\t0\n', ['"one', 'two"']),
        ("a.tsv", '"one" more\t1\ntwo\t0\n', ['"one" more', "two"]),
        ("a.csv", "good,\nbad,\n", ["good", "bad"]),
        ("a.csv", "review,1\ntext,0\n", ["review", "text"]),
        ("a.jsonl", '"one\u2028two"\n', ["one\u2028two"]),
    ],
)
def test_no_text_is_lost(read, name, content, texts):
    assert read(name, content)[0] == texts


def test_texts_are_batched_and_cut_with_a_note(read):
    texts, labels, data = read("a.csv", f"Title\ntext\n{'x' * 200_000}\n{'y' * 30}\nz\n")
    assert (texts, labels) == (["x" * 30, "y" * 30, "z"], None)
    assert [len(batch["input_ids"]) for batch in data.batches] == [2, 1]
    assert data.notes == [
        "a.csv: line 1 was taken for a title and skipped",
        "a.csv: texts cut to 30 tokens: 1 of 3",
    ]


def test_label_names_that_are_numbers(read):
    assert read("a.csv", "text,label\na,1\nb,3\n", "123")[1] == [0, 2]
    with pytest.raises(DataError, match="may be class 1"):
        read("a.csv", "text,label\na,1\nb,2\n", "123")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\n", "no rows"),
        ("a.txt", "", "no rows"),
        ("a.csv", CSV + "odd,neutral\n", "a.csv:5: the label 'neutral'.*NEGATIVE, POSITIVE"),
        ("a.csv", CSV + "odd,2\n", "a.csv:5: the label '2'"),
        ("a.csv", CSV + "odd\n", "a.csv:5: the label is missing"),
        ("a.csv", CSV + "odd, bad,0\n", "a.csv:5: this row has 3 fields"),
        ("a.csv", CSV + '"odd,0\nnext,1\n', "a.csv:5: a quote opens"),
        ("a.csv", "good,positiv\nbad,negative\nfine,positive\n", "a.csv:1: the label 'positiv'"),
        ("a.csv", "sentence1,sentence2,label\na,b,1\n", "a.csv:1: it is unclear"),
        ("a.csv", "good,1,0\nbad,0,0\n", "a.csv:1: there is no header"),
        ("a.csv", b"PK\3\4\0\0\0\0\0\0abc", "not text"),
        ("a.jsonl", JSONL + '{"text": "a"', "a.jsonl:4: not valid JSON"),
        ("a.jsonl", '{"words": "a"}', "a.jsonl:1: there is no key 'text'"),
        ("a.jsonl", '["a", 1]', "a.jsonl:1: this line is neither"),
        ("a.xlsx", "x", "Give one .txt"),
    ],
)
def test_errors_name_the_line(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


def test_any_jumble_gives_rows_or_a_data_error(read):
    pieces = ["text", "label", "a b", "0", "1", "7", "positive", '"', *",,;\t\n\n\n {}:[]"]
    chance = random.Random(0)
    for _ in range(1500):
        name = "a" + chance.choice([".csv", ".tsv", ".txt", ".jsonl"])
        try:
            texts, labels, _ = read(name, "".join(chance.choices(pieces, k=chance.randrange(16))))
        except DataError as error:
            assert name in str(error)
        else:
            assert all(texts) and (labels is None or len(labels) == len(texts))
