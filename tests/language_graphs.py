"""Small language models as hand-built ONNX files, and a check of the decoder that `page_kv` makes of a source."""

import numpy as np
import onnx_ir as ir
import yaml

from tensorsmith.dialect import DOMAIN, causal_attention
from tests.graphs import Sketch, run_standard
from tests.onnx_files import normal

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD, VALUE, ROWS = 53, 20, 6, 2, 8, 5, 45


class Language(Sketch):
    """Its methods are the parts of a decoder. `save` takes those to use in place of the plain ones."""

    def __init__(self, name="tokens", shape=("n", "t"), dtype=np.int64, opset=23):
        super().__init__(opset)
        self.ids = self.input(name, list(shape), dtype)
        self.length = self.Shape(self.ids, start=1)
        self.places = self.Range(self.scalar(0), self.Squeeze(self.length), self.scalar(1))
        self.behind = self.Sub(self.Unsqueeze(self.places, self.ints(1)), self.places)
        self.outputs = {}
        self.random = np.random.default_rng(0)

    def scalar(self, number):
        return self.constant(number, np.float32 if isinstance(number, float) else np.int64)

    def project(self, x, name, rows, columns):
        weight = self.random.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)
        return self.MatMul(x, self.named(name, weight))

    def band(self, window):
        return self.And(
            self.GreaterOrEqual(self.behind, self.scalar(0)), self.Less(self.behind, self.scalar(window))
        )

    def split(self, x, heads):
        return self.Transpose(self.Reshape(x, self.ints(0, 0, heads, -1)), perm=[0, 2, 1, 3])

    def join(self, x):
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), self.ints(0, 0, -1))

    def attend(self, q, k, v, mask=None, **attributes):
        return self.Attention(q, k, v, mask, q_num_heads=HEADS, kv_num_heads=KV_HEADS, **attributes)

    def learned(self, x, places=None):
        return self.Add(x, self.Gather(self.named("places", normal(ROWS, WIDTH)), places or self.places))

    def causal(self, q, k, v):
        return self.attend(q, k, v, is_causal=1)

    def save(self, folder, embed=learned, mix=causal, finish=lambda g, logits: logits, **recipe):
        x = embed(self, self.Gather(self.named("words", normal(VOCABULARY, WIDTH)), self.ids))
        for layer in range(2):
            widths = {"q": HEADS * HEAD, "k": KV_HEADS * HEAD, "v": KV_HEADS * VALUE}
            operands = [self.project(x, f"{name}{layer}", WIDTH, width) for name, width in widths.items()]
            x = self.Add(x, self.Tanh(self.project(mix(self, *operands), f"o{layer}", HEADS * VALUE, WIDTH)))
        model = self.finish(scores=finish(self, self.project(x, "head", WIDTH, VOCABULARY)), **self.outputs)
        del model.opset_imports[DOMAIN]
        ir.save(model, folder / "model.onnx")
        recipe = {"model": {"onnx": "model.onnx"}, "passes": {"page_kv": True}} | recipe
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return folder


def assert_steps_like(source, original, lengths=(3, 1, 29, 11)):
    """`original` gives the logits of `[1, sequence]` ids. Returns the attributes of each attention."""
    random = np.random.default_rng(2)
    sequences = [random.integers(0, source.decoder.vocabulary, length) for length in lengths]
    expected = np.concatenate([original(ids[None])[0] for ids in sequences])
    model = source.export()
    feeds = {
        "input_ids": np.concatenate(sequences),
        "position_ids": np.concatenate([np.arange(length) for length in lengths]),
    }
    for rows in (np.arange(len(expected)), np.array([4, 2]), np.zeros(0, np.int64)):
        found = run_standard(model, feeds | {"logit_rows": rows})
        assert list(found) == ["logits"]
        np.testing.assert_allclose(found["logits"], expected[rows], 1e-4, 1e-4, strict=True)
    pair = np.stack([sequences[0], sequences[0][::-1]])
    np.testing.assert_allclose(
        source.run({"input_ids": pair})["logits"][1], original(pair[1:])[0], 1e-5, 1e-5
    )
    return [causal_attention.read(node).shape for node in model.graph if causal_attention.matches(node)]
