import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import yaml

from tensorsmith.compiler.data.windows import Windows, load_validation_windows, load_windows, pools
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.decoder import TOKENIZER, DecoderRecord, PoolRecord
from tensorsmith.errors import DataError

WORDS = 30_000
RECORD = DecoderRecord(vocabulary=WORDS + 2, context=100)
START = WORDS


def tokenizer(template="<s> $A </s>"):
    """The word `w7` is the token 7. The truncation and padding that it was saved with must not apply."""
    vocabulary = {f"w{i}": i for i in range(WORDS)} | {"<s>": START, "</s>": START + 1}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    specials = [("<s>", START), ("</s>", START + 1)]
    words.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    words.enable_truncation(20)
    words.enable_padding(length=20)
    return {TOKENIZER: words.to_str().encode()}


FILES = tokenizer()


def text(start, end, gap=" "):
    return gap.join(f"w{i}" for i in range(start, end))


def load(path, record=RECORD, files=FILES, samples=None):
    return load_validation_windows(path, record, files, samples)


def lists(windows):
    return [ids.tolist() for ids in windows.sequences]


def load_both(folder, **data):
    (folder / "model.onnx").touch()
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"model": {"onnx": "model.onnx"}, "data": data}))
    return load_windows(load_recipe(folder / "recipe.yaml"), RECORD, FILES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_is_cut_into_windows_that_each_have_the_start_token(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(text(1, 251, "\r\n").encode(encoding))
    windows = load(tmp_path / "a.txt")
    assert lists(windows) == [[START, *range(a, b)] for a, b in ((1, 100), (100, 199), (199, 251))]
    assert windows.description == "253 tokens in 3 windows of a.txt"


def test_windows_fit_the_pool_and_start_only_as_the_tokenizer_does(tmp_path):
    (tmp_path / "a.txt").write_text(text(1, 26))
    record = replace(RECORD, pool=PoolRecord("fp32", 4, 3, 64))
    windows = load(tmp_path / "a.txt", record, tokenizer("$A </s>"))
    assert lists(windows) == [list(range(1, 13)), list(range(13, 25))]
    assert windows.notes == ["a.txt: windows of fewer than two tokens were skipped: 1"]


def test_rows_are_samples(tmp_path):
    rows = [text(1, 4), "", text(5, 205)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    (tmp_path / "a.csv").write_text("Text;Label\n" + "\n".join(f"{row};1" for row in rows))
    for name in ("a.jsonl", "a.csv"):
        windows = load(tmp_path / name)
        assert lists(windows) == [[START, 1, 2, 3], [START, *range(5, 104)]]
        assert f"{name}: texts cut to 100 tokens: 1 of 2" in windows.notes
    assert any("labels were not used" in note for note in windows.notes)


def test_arrays_need_no_tokenizer_and_lose_their_padding(tmp_path):
    np.savez(
        tmp_path / "1.npz", input_ids=[[-100, 4, 5], [6, 7, -100]], attention_mask=[[0, 1, 1], [1, 1, 0]]
    )
    np.savez(tmp_path / "2.npz", input_ids=np.arange(130, dtype=np.uint16), label=[1])
    windows = load(tmp_path, files={})
    assert lists(windows) == [[4, 5], [6, 7], list(range(100)), list(range(100, 130))]
    assert {ids.dtype.name for ids in windows.sequences} == {"int64"}
    assert len(windows.hashes) == 2
    assert "'label' is no input" in windows.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [[1, 2]]}, "no array 'input_ids'"),
        ({"input_ids": [[1, WORDS + 2]]}, "30002|30,002"),
        ({"input_ids": [[1.5, 2]]}, "float64"),
        ({"input_ids": [[[1, 2]]]}, "shape"),
        ({"input_ids": [[1], [2]]}, "two tokens or more"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask.*shape"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -np.inf]]}, "other values than 0 and 1"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "a.npz")


def test_bad_texts_are_named(tmp_path):
    (tmp_path / "a.txt").write_text(text(1, 50))
    with pytest.raises(DataError, match="has no tokenizer"):
        load(tmp_path / "a.txt", files={})
    with pytest.raises(DataError, match="the model's ids end at 9"):
        load(tmp_path / "a.txt", replace(RECORD, vocabulary=10))
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(DataError, match="has no text"):
        load(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("words", "samples", "counts"), [(WORDS, None, (152, 42)), (WORDS, 5, (5, 5)), (40, None, (1, 1))]
)
def test_one_file_gives_disjoint_parts(tmp_path, words, samples, counts):
    (tmp_path / "a.txt").write_text(text(0, words))
    parts = load_both(tmp_path, calibration="a.txt", validation="./a.txt", samples=samples)
    first, second = (set(np.concatenate(part.sequences).tolist()) for part in parts)
    assert first & second == {START}
    assert [len(part.sequences) for part in parts] == pytest.approx(counts, rel=0.03)
    assert "none of them used for calibration" in parts[1].description
    assert lists(load_both(tmp_path, calibration="a.txt", validation="a.txt", samples=samples)[1]) == lists(
        parts[1]
    )


def test_a_huge_text_is_not_tokenized_whole(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(" ".join([text(10_000, WORDS)] * 20))
    seen, encode = [], pools.Encoder.__call__
    monkeypatch.setattr(
        pools.Encoder, "__call__", lambda self, part: seen.append(len(part)) or encode(self, part)
    )
    windows = load(tmp_path / "a.txt", samples=7)
    assert sum(seen) < (tmp_path / "a.txt").stat().st_size / 10
    assert [len(ids) for ids in windows.sequences] == [100] * 7
    assert all(set(np.diff(ids[1:]).tolist()) <= {1, 10_001 - WORDS} for ids in windows.sequences)


def test_a_huge_vocabulary_gets_fewer_tokens(tmp_path):
    (tmp_path / "a.txt").write_text(text(0, WORDS))
    assert 1024 <= sum(map(len, load(tmp_path / "a.txt", replace(RECORD, vocabulary=2**18)).sequences)) < 1124


def test_short_windows_share_a_step():
    steps = Windows([np.arange(n) + 5 for n in (300, 200, 13, 512)], "").steps()
    assert [len(step["input_ids"]) for step in steps] == [500, 13, 512]
    assert all((step["position_ids"] == step["input_ids"] - 5).all() for step in steps)
