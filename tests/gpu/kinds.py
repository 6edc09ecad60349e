"""A small model of each kind, with its recipe and the source's own answers."""

import runpy
from dataclasses import dataclass, field

import numpy as np
import onnx.reference
import yaml

import tensorsmith
from tests.onnx_files import normal, parse
from tests.tiered_towers import large_weights, skewed_batch, write_tiered
from tests.towers import tower_batch, tower_logits, write_recipe, write_tower

TOKENS = np.random.default_rng(0).integers(3, 331, 37).tolist()
ENCODER = """
encoder (int64[batch, sequence] ids, bool[batch, sequence] seen) => (float[batch, sequence, 48] hidden) {
    x = Gather(words, ids)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    axes = Constant<value = int64[2] {1, 2}>()
    keys = Unsqueeze(seen, axes)
    length = Shape<start = 1>(ids)
    one = Constant<value = int64[1] {1}>()
    square = Concat<axis = 0>(one, one, length, length)
    mask = Expand(keys, square)
    mixed = Attention<q_num_heads = 3, kv_num_heads = 3>(q, k, v, mask)
    joined = Add(mixed, x)
    normed = LayerNormalization(joined, scale, shift)
    product = MatMul(normed, up)
    biased = Add(product, bias)
    active = Gelu(biased)
    back = MatMul(active, down)
    again = Add(back, normed)
    hidden = LayerNormalization(again, shift, scale)
}
"""
PICTURES = """
pictures (float[batch, 3, 13, 11] pixels) => (float[batch, 5] logits) {
    features = Conv<pads = [1, 1, 1, 1]>(pixels, filters)
    active = Elu(features)
    pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(active)
    mean = GlobalAveragePool(pooled)
    flat = Flatten(mean)
    normed = RMSNormalization(flat, scale)
    logits = Gemm<transB = 1>(normed, head)
}
"""
RANKER = {
    "inputs": {"ids": ("int64", "ids"), "starts": ("int64", "batch"), "x": ("float32", "batch", 10)},
    "init": """
        self.bag = nn.EmbeddingBag(23, 10, mode="mean", padding_idx=2)
        self.first, self.head = nn.Linear(20, 37), nn.Linear(37, 3)
    """,
    "forward": "return self.head(F.silu(self.first(torch.cat([self.bag(ids, starts), x], 1))))",
}
ROUTER = """
import torch

class Router(torch.nn.Module):
    def forward(self, x):
        return x[:, :2]

def build():
    return Router()
"""


@dataclass
class Case:
    recipe: object
    error: float
    """What the recipe's own rounding may cost, relative to the largest answer."""
    batches: list = field(default_factory=list)
    """Each with the adapters to ask for, and the first output."""
    sources: dict = field(default_factory=dict)
    """For a decoder, the model with each adapter."""

    def compile(self, targets):
        keys = yaml.safe_load(self.recipe.read_text()) | {"targets": targets}
        self.recipe.write_text(yaml.safe_dump(keys, sort_keys=False))
        return tensorsmith.compile(self.recipe, self.recipe.with_name("artifact"))

    def check(self, engine, compute):
        from tests.decoders import source_logits

        def close(found, expected):
            error = max(self.error, 2e-2 if compute == "fp16" else 1e-4)
            np.testing.assert_allclose(found, expected, atol=error * np.abs(expected).max())

        for batch, adapters, expected in self.batches:
            close(next(iter(engine.run(batch, adapters).values())), expected)
        for name, model in self.sources.items():
            if name and name not in engine.list_adapters():
                engine.load_adapter(name, self.recipe.with_name(name))
            close(engine.logits(TOKENS, name, prefill=9), source_logits(model, TOKENS))
        names = [*self.sources, *self.sources]
        prompts = [TOKENS[: 3 + 5 * row] for row in range(len(names))]
        done = engine.generate(prompts, 12, names if any(names) else None, ignore_eos=True) if names else ()
        for name, prompt, each in zip(names, prompts, done, strict=True):
            # Each chosen token is the source's best, or as near to it as the precision allows.
            logits = source_logits(self.sources[name], prompt + each.token_ids)[len(prompt) - 1 : -1]
            close(logits[np.arange(12), each.token_ids], logits.max(1))


def tower(folder):
    passes = {"quantize": {"weights": "int8", "block_size": 16}, "quantize_tables": {"default": "int8"}}
    batches = [tower_batch(rows, items) for rows, items in ((1, 1), (37, 5), (3, 2))]
    return Case(
        write_tower(folder, passes=passes), 0.04, [(each, None, tower_logits(each)) for each in batches]
    )


def tiered_tower(folder):
    batches = [skewed_batch(rows, items) for rows, items in ((1, 1), (37, 5), (3, 2))]
    answers = [(each, None, tower_logits(each, large_weights())) for each in batches]
    return Case(write_tiered(folder), 0.0, answers)


def _from_onnx(folder, model, batches, error=0.0, **sections):
    source = onnx.reference.ReferenceEvaluator(model)
    answers = [(batch, None, source.run(None, batch)[0]) for batch in batches]
    return Case(write_recipe(folder, model, **sections), error, answers)


def encoder(folder, error=0.0, **sections):
    rng = np.random.default_rng(0)
    shapes = {"wq": (48, 48), "wk": (48, 48), "wv": (48, 48), "up": (48, 70), "down": (70, 48)}
    weights = {name: (rng.normal(size=shape) / 7).astype(np.float32) for name, shape in shapes.items()}
    weights |= {
        "words": normal(31, 48),
        "scale": normal(48),
        "shift": normal(1, 48)[0] / 2,
        "bias": normal(70),
    }
    batches = [
        {
            "ids": rng.integers(0, 31, (rows, length)),
            "seen": np.arange(length) <= np.arange(rows)[:, None] * 3,
        }
        for rows, length in ((1, 1), (3, 11))
    ]
    axes = {"batch": {"min": 1, "opt": 2, "max": 4}, "sequence": {"min": 1, "opt": 7, "max": 16}}
    return _from_onnx(folder, parse(ENCODER, **weights), batches, error, axes=axes, **sections)


def int8_encoder(folder):
    rng = np.random.default_rng(1)
    np.savez(folder / "data.npz", ids=rng.integers(0, 31, (64, 9)), seen=np.ones((64, 9), bool))
    passes = {"quantize": {"weights": "int8", "activations": "int8"}}
    return encoder(folder, 0.08, passes=passes, data={"calibration": "data.npz"})


def distilbert(folder):
    import torch
    import transformers

    sizes = {"dim": 48, "hidden_dim": 70, "n_heads": 3, "n_layers": 2, "max_position_embeddings": 32}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.DistilBertConfig(vocab_size=31, initializer_range=0.1, **sizes)
        model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained(folder / "model")
    (folder / "recipe.yaml").write_text("{name: bert, model: {hf: model}}")
    mask = (np.arange(11) <= np.array([[2], [10], [6]])).astype(np.int64)
    batch = {"input_ids": np.random.default_rng(0).integers(0, 31, (3, 11)), "attention_mask": mask}
    expected = model(**{name: torch.from_numpy(each) for name, each in batch.items()}).logits.detach().numpy()
    return Case(folder / "recipe.yaml", 0.0, [(batch, None, expected)])


def pictures(folder):
    model = parse(PICTURES, filters=normal(7, 3, 3, 3) / 5, scale=normal(7), head=normal(5, 7))
    axes = {"batch": {"min": 1, "opt": 2, "max": 4}}
    return _from_onnx(folder, model, [{"pixels": normal(3, 3, 13, 11)}], axes=axes)


def routed_ranker(folder, rows=23, **sections):
    import torch

    from tests.lora import save_adapter, with_adapter
    from tests.sources import floats, ids, write_model

    adapters = {"lora": {"a": "a", "b": "b"}, "max_rank": 4, "router": {"torch": "router.py:build"}}
    axes = {"batch": {"min": 1, "opt": 4, "max": 9}, "ids": {"min": 1, "opt": 9, "max": 40}}
    source = RANKER | {"init": RANKER["init"].replace("(23,", f"({rows},")}
    write_model(folder, **source, adapters=adapters, axes=axes, **sections)
    (folder / "router.py").write_text(ROUTER)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
    heads = [with_adapter(model, save_adapter(model, folder / name, seed)) for seed, name in enumerate("ab")]
    batch = {"ids": ids(rows, 19), "starts": np.array([0, 0, 3, 11, 12, 19]), "x": floats(6, 10)}
    with torch.no_grad():
        tensors = {name: torch.from_numpy(each) for name, each in batch.items()}
        a, b, base = (each(**tensors).numpy() for each in (*heads, model))
    routed = np.where(batch["x"][:, :1] >= batch["x"][:, 1:2], a, b)
    named = np.stack([b[0], base[1], a[2], a[3], base[4], b[5]])
    return Case(
        folder / "recipe.yaml", 0.0, [(batch, None, routed), (batch, ["b", None, "a", "a", None, "b"], named)]
    )


def tiered_routed_ranker(folder):
    return routed_ranker(folder, 20_011, passes={"place_tables": {"memory": "128KiB"}})


def _decoder(folder, family, error, passes, adapters=(), **config):
    from tests.decoders import save_decoder
    from tests.lora import save_adapter, with_adapter

    model = save_decoder(folder / "model", family, **config)
    sources = {None: model}
    for seed, name in enumerate(adapters):
        sources[name] = with_adapter(model, save_adapter(model, folder / name, seed, r=2 + seed))
    recipe = {
        "name": "tiny",
        "model": {"hf": "model"},
        "passes": {"page_kv": {"block_size": 8, "blocks": 20}} | passes,
    }
    if adapters:
        # The others are loaded later, and take turns in the slots.
        recipe["adapters"] = {"lora": {adapters[0]: adapters[0]}, "resident": 2, "max_rank": 4}
    if error:
        recipe["validate"] = {"min_cosine": 0.9}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return Case(folder / "recipe.yaml", error, sources=sources)


def adapted_decoder(folder):
    return _decoder(
        folder, "llama", 0.0, {"page_kv": {"block_size": 8, "blocks": 20, "dtype": "fp32"}}, "abc"
    )


def int4_decoder(folder):
    passes = {"quantize": {"weights": "int4"}, "page_kv": {"block_size": 8, "blocks": 20, "dtype": "int8"}}
    return _decoder(folder, "llama", 0.5, passes, tie_word_embeddings=True)


def capped_decoder(folder):
    return _decoder(folder, "gemma2", 0.01, {"page_kv": {"block_size": 8, "blocks": 20, "dtype": "fp16"}})


def unpaged_decoder(folder):
    return _decoder(folder, "llama", 0.0, {"page_kv": False}, "a")


def mixture(folder):
    return _decoder(folder, "mixtral", 0.25, {"quantize": {"weights": "int8"}})


QUICK = (
    (tower, "fp16"),
    (tiered_tower, "fp16"),
    (encoder, "fp32"),
    (int8_encoder, "fp16"),
    (pictures, "fp16"),
    (adapted_decoder, "fp32"),
)
REST = tuple(
    (kind, "fp16")
    for kind in (
        distilbert,
        routed_ranker,
        tiered_routed_ranker,
        int4_decoder,
        capped_decoder,
        unpaged_decoder,
        mixture,
    )
)
KINDS = tuple(kind for kind, _ in (*QUICK, *REST))
