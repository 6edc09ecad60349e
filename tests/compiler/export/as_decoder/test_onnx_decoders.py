import json

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from tokenizers import Tokenizer, models

from tensorsmith.dialect import embedding_bag, linear
from tensorsmith.errors import ModelError, RecipeError
from tests.language_graphs import (
    HEAD,
    HEADS,
    KV_HEADS,
    ROWS,
    VALUE,
    VOCABULARY,
    WIDTH,
    Language,
    assert_steps_like,
)
from tests.onnx_files import normal
from tests.sources import open_folder


def original(folder, feeds=lambda ids: {"tokens": ids}):
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return lambda ids: session.run(["scores"], feeds(ids))[0]


def unplaced(g, x):
    return x


def sinusoids(g, x):
    angles = g.Unsqueeze(g.Cast(g.places, to=ir.DataType.FLOAT), g.ints(1))
    return g.Add(x, g.Sin(g.Mul(angles, g.constant(normal(WIDTH), np.float32))))


def sliced_table(g, x):
    return g.Add(x, g.Slice(g.named("places", normal(1, ROWS, WIDTH)), g.ints(0), g.length, g.ints(1)))


def rotary(g, q, k, v):
    angles = np.outer(np.arange(ROWS), normal(3)).astype(np.float32)
    cos, sin = (g.constant(turn(angles), np.float32) for turn in (np.cos, np.sin))
    places = g.Expand(g.places, g.Shape(g.ids))
    q, k = (
        g.RotaryEmbedding(g.split(x, heads), cos, sin, places, interleaved=1, rotary_embedding_dim=6)
        for x, heads in ((q, HEADS), (k, KV_HEADS))
    )
    return g.join(g.Attention(q, k, g.split(v, KV_HEADS), is_causal=1))


def repeated(g, x, size):
    copies = g.Expand(g.Unsqueeze(g.split(x, KV_HEADS), g.ints(2)), g.ints(HEADS // KV_HEADS, 1, 1))
    return g.Reshape(copies, g.ints(0, HEADS, -1, size))


def repeating(g, q, k, v):
    return g.join(g.Attention(g.split(q, HEADS), repeated(g, k, HEAD), repeated(g, v, VALUE), is_causal=1))


def written_out(g, q, k, v):
    scores = g.MatMul(g.split(q, HEADS), g.Transpose(repeated(g, k, HEAD), perm=[0, 1, 3, 2]))
    scores = g.Where(g.band(9), g.Mul(scores, g.scalar(0.4)), g.scalar(-np.inf))
    return g.join(g.MatMul(g.Softmax(scores, axis=-1), repeated(g, v, VALUE)))


def heads_in_batch(g, q, k, v):
    operands = ((g.split(q, HEADS), HEAD), (repeated(g, k, HEAD), HEAD), (repeated(g, v, VALUE), VALUE))
    q, k, v = (g.Reshape(x, g.Concat(g.ints(-1), g.length, g.ints(size), axis=0)) for x, size in operands)
    mixed = g.Attention(q, k, v, is_causal=1, q_num_heads=1, kv_num_heads=1)
    return g.join(g.Reshape(mixed, g.Concat(g.ints(-1, HEADS), g.length, g.ints(VALUE), axis=0)))


def masked(mask, **attributes):
    return lambda g, q, k, v: g.attend(q, k, v, mask(g), **attributes)


def additive(g):
    return g.Where(g.band(4), g.scalar(0.0), g.scalar(-1e9))


def stored_mask(g):
    return g.Slice(g.constant(np.tri(37), bool), g.ints(0, 0), g.Concat(g.length, g.length, axis=0))


def routed(g, x):
    """An expert that runs on the tokens that choose it, so that sizes depend on the tokens."""
    rows = g.Reshape(g.learned(x), g.ints(-1, WIDTH))
    chosen = g.Transpose(g.NonZero(g.Greater(g.Gather(rows, g.scalar(0), axis=1), g.scalar(2.5))))
    picked = g.GatherND(rows, chosen)
    updates = g.Reshape(g.project(picked, "expert", WIDTH, WIDTH), g.Shape(picked))
    return g.Reshape(g.ScatterND(rows, chosen, updates), g.Shape(x))


def rescaled(g, x):
    """As dynamic RoPE scaling does, past some length."""
    stretch = g.Cast(g.Max(g.length, g.ints(50)), to=ir.DataType.FLOAT)
    return g.Add(x, g.Unsqueeze(g.Div(g.Cast(g.places, to=ir.DataType.FLOAT), stretch), g.ints(1)))


def triangle(g):
    return g.GreaterOrEqual(g.Unsqueeze(g.places, g.ints(1)), g.places)


ACCEPTED = {
    "routed tokens": ({"embed": routed}, ROWS, {}),
    "positions that are rescaled": ({"embed": rescaled}, 50, {}),
    "mask too long to check": (
        {"embed": unplaced, "mix": masked(triangle), "axes": {"t": {"max": 9000}}},
        8192,
        {"window": 0},
    ),
    "learned positions": ({}, ROWS, {"heads": HEADS, "kv_heads": KV_HEADS, "value_size": VALUE, "window": 0}),
    "positions from 2": ({"embed": lambda g, x: g.learned(x, g.Add(g.places, g.scalar(2)))}, ROWS - 2, {}),
    "sliced table": ({"embed": sliced_table}, ROWS, {}),
    "sinusoids": ({"embed": sinusoids}, 2048, {}),
    "stated context": ({"embed": sinusoids, "axes": {"t": {"max": 3000}}}, 3000, {}),
    "rotary": ({"embed": unplaced, "mix": rotary}, ROWS, {}),
    "scale and cap": (
        {"mix": masked(lambda g: None, is_causal=1, scale=0.75, softcap=1.5)},
        ROWS,
        {"scale": 0.75, "softcap": 1.5},
    ),
    "additive window": ({"mix": masked(additive)}, ROWS, {"window": 4}),
    "wide window": ({"embed": unplaced, "mix": masked(lambda g: g.band(700))}, 2048, {"window": 700}),
    "window beside is_causal": (
        {"mix": masked(lambda g: g.Less(g.behind, g.scalar(6)), is_causal=1)},
        ROWS,
        {"window": 6},
    ),
    "stored mask": ({"mix": masked(stored_mask)}, 37, {"window": 0}),
    "repeated heads": ({"mix": repeating}, ROWS, {"kv_heads": KV_HEADS}),
    "written out": ({"mix": written_out}, ROWS, {"window": 9, "kv_heads": KV_HEADS}),
    "heads in the batch": ({"mix": heads_in_batch}, ROWS, {"heads": HEADS}),
}


@pytest.mark.parametrize(("parts", "context", "attributes"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_step_gives_the_files_logits(tmp_path, parts, context, attributes):
    source = open_folder(Language().save(tmp_path, **parts))
    layers = assert_steps_like(source, original(tmp_path), (3, 1, min(context, 750), 11))
    assert (source.decoder.context, source.decoder.vocabulary) == (context, VOCABULARY)
    assert [{key: getattr(layer, key) for key in attributes} for layer in layers] == [attributes] * 2


def test_takes_int32_ids_in_a_batch_of_one_with_positions_and_a_mask(tmp_path):
    g = Language("input_ids", (1, "t"), np.int32)
    places, mask = g.input("position_ids", [1, "t"], np.int32), g.input("attention_mask", [1, "t"], np.int64)
    visible = g.And(g.band(99), g.Cast(mask, to=ir.DataType.BOOL))
    source = open_folder(g.save(tmp_path, lambda g, x: g.learned(x, places), masked(lambda g: visible)))

    def feeds(ids):
        positions = np.arange(ids.size, dtype=np.int32)[None]
        return {"input_ids": ids.astype(np.int32), "position_ids": positions, "attention_mask": ids * 0 + 1}

    assert_steps_like(source, original(tmp_path, feeds))


def test_takes_a_window_from_the_operator(tmp_path):
    mix = masked(lambda g: None, is_causal=1, left_window_size=4)
    source = open_folder(Language(opset=25).save(tmp_path, mix=mix))
    assert [layer.window for layer in assert_steps_like(source, original(tmp_path))] == [5, 5]


def test_a_past_is_left_empty(tmp_path):
    g, pasts = Language(), {}

    def cached(g, q, k, v):
        sizes = {f"{kind}{len(pasts)}": size for kind, size in (("keys", HEAD), ("values", VALUE))}
        pasts.update({name: np.zeros((1, KV_HEADS, 0, size), np.float32) for name, size in sizes.items()})
        past = [g.input(name, ["n", KV_HEADS, "past", size]) for name, size in sizes.items()]
        attributes = {"is_causal": 1, "q_num_heads": HEADS, "kv_num_heads": KV_HEADS}
        mixed, *present = g.node("Attention", [q, k, v, None, *past], attributes, outputs=3).outputs
        g.outputs |= {f"new_{name}": value for name, value in zip(sizes, present, strict=True)}
        return mixed

    source = open_folder(g.save(tmp_path, mix=cached))
    assert_steps_like(source, original(tmp_path, lambda ids: {"tokens": ids} | pasts))
    assert any("omits new_keys0" in note for note in source.notes)


@pytest.mark.parametrize(
    ("finish", "early"),
    [
        (
            lambda g, y: g.Mul(
                g.Tanh(g.Add(y, g.constant(normal(1, 1, VOCABULARY), np.float32))), g.scalar(3.0)
            ),
            True,
        ),
        (lambda g, y: g.Mul(y, g.Sigmoid(y)), False),
    ],
)
def test_rows_are_picked_before_the_head_where_that_is_safe(tmp_path, finish, early):
    source = open_folder(Language().save(tmp_path, finish=finish))
    assert_steps_like(source, original(tmp_path))
    graph = source.export().graph
    [head] = [layer for node in graph if linear.matches(node) and (layer := linear.read(node)).name == "head"]
    assert (graph.inputs[2] in head.x.producer().inputs) == early
    assert any("No output head" in note for note in source.notes) != early
    tables = [each.name for node in graph if embedding_bag.matches(node) for each in embedding_bag.read(node)]
    assert sorted(tables) == ["places", "words"]


def alibi(g):
    return g.Mul(g.Cast(g.behind, to=ir.DataType.FLOAT), g.scalar(-0.01))


def sinks(g):
    return g.Or(g.band(30), g.Equal(g.places, g.scalar(0)))


def by_length(g, x):
    return g.Div(x, g.Sqrt(g.Cast(g.length, to=ir.DataType.FLOAT)))


def averaging(g, x):
    return g.MatMul(g.Cast(g.band(3), to=ir.DataType.FLOAT), x)


def segments(g, x):
    return g.Add(x, g.Gather(g.named("kinds", normal(2, WIDTH)), g.input("segments", ["n", "t"], np.int64)))


def unpadded(g):
    return g.And(g.band(99), g.Unsqueeze(g.Greater(g.ids, g.scalar(0)), g.ints(1, 2)))


REFUSED = {
    "no standard `Attention`": {"mix": lambda g, q, k, v: g.Tile(v, g.ints(1, 1, HEADS // KV_HEADS))},
    "is bidirectional": {"mix": masked(lambda g: None)},
    "sees later ones": {"mix": masked(lambda g: g.GreaterOrEqual(g.behind, g.scalar(-1)))},
    "adds a bias": {"mix": masked(alibi, is_causal=1)},
    "neither causal nor one sliding window": {"mix": masked(sinks)},
    "window .* changes with the sequence's length": {
        "mix": masked(lambda g: g.LessOrEqual(g.behind, g.Div(g.length, g.scalar(2))), is_causal=1)
    },
    "depends on the tokens": {"mix": masked(unpadded)},
    "depends on the sequence's length": {"embed": by_length},
    "mixes tokens outside its attention": {"embed": lambda g, x: g.CumSum(x, g.scalar(1))},
    "mixes tokens with a mask or a matrix": {"embed": averaging},
    "takes 'segments' beside the token ids": {"embed": segments},
    "not a row of logits for each token": {"finish": lambda g, y: g.Gather(y, g.ints(-1), axis=1)},
    "none of its outputs is logits": {"finish": lambda g, y: g.Gather(y, g.scalar(-1), axis=1)},
    "fixed at 12": {"shape": ("n", 12)},
    "fixed at 4, and not at 1": {"shape": (4, "t")},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refuses_by_cause(tmp_path, cause):
    parts = dict(REFUSED[cause])
    folder = Language(shape=parts.pop("shape", ("n", "t"))).save(tmp_path, **parts)
    with pytest.raises(RecipeError, match=f"{cause}.*`hf` or `torch` source") as caught:
        open_folder(folder)
    assert caught.value.key == ("passes", "page_kv")


def test_a_recipe_without_page_kv_keeps_the_model(tmp_path):
    source = open_folder(Language().save(tmp_path, passes={}))
    assert source.decoder is None
    assert [value.name for value in source.export().graph.inputs] == ["tokens"]


def test_reads_the_files_beside_the_model(tmp_path):
    Language().save(tmp_path, embed=sinusoids)
    words = {f"w{number}": number for number in range(VOCABULARY)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(tmp_path / "tokenizer.json"))
    for name, settings in {
        "config": {"max_position_embeddings": 300, "eos_token_id": 1, "bos_token_id": None},
        "generation_config": {"eos_token_id": [4, 9]},
        "tokenizer_config": {"bos_token": {"content": "w7"}, "chat_template": "{{ bos_token }}"},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(settings))
    source = open_folder(tmp_path)
    record = source.decoder
    assert (record.context, record.stop_tokens, record.start_token) == (300, [4, 9], 7)
    assert record.special_tokens == {"bos_token": "w7"}
    assert record.text_files == ["tokenizer.json", "chat_template.jinja"]
    assert source.text_files["chat_template.jinja"] == b"{{ bos_token }}"
    assert "generation_config.json" in source.hashes

    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match=r"cannot read .*tokenizer\.json"):
        open_folder(tmp_path)
