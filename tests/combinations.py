"""Tiny sources with two adapters each, and seeded recipes that combine passes, adapters and targets for them."""

import random
import runpy
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from tests.decoders import VOCABULARY, save_decoder
from tests.lora import save_adapter, with_adapter
from tests.sources import floats, ids, write_model

DECODERS = {"llama": {"tie_word_embeddings": True}, "gemma2": {}, "granitemoe": {}}
KINDS = ("ranker", "ranker", "encoder", *DECODERS)
RANKER = {
    "inputs": {
        "user": ("int64", "batch"),
        "ids": ("int64", "ids"),
        "starts": ("int64", "batch"),
        "x": ("float32", "batch", 10),
    },
    "init": """
        self.user, self.bag = nn.Embedding(3001, 12), nn.EmbeddingBag(4003, 20, mode="mean", padding_idx=2)
        self.up, self.down, self.head = nn.Linear(42, 70), nn.Linear(70, 37), nn.Linear(37, 3)
    """,
    "forward": """
        x = torch.cat([self.user(user), self.bag(ids, starts), x], 1)
        return self.head(F.relu(self.down(F.silu(self.up(x)))))
    """,
}
ROUNDING = {"fp16": 0.01, "int8": 0.05, "fp8": 0.15, "int4": 0.4, "fp16+int8": 0.001, "by_use": 0.6}
"""What a format may add to a tiny random model's error, as a share of its answers' root mean square."""


@dataclass
class Source:
    keys: dict
    """Those of the recipe that describe the model."""
    models: dict
    """PyTorch's by the name of its adapter, with None for the base."""
    batch: dict


def write_source(folder, kind, all_experts):
    keys, layers = {"model": {"hf": "model"}}, "all-linear"
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if kind == "ranker":
            write_model(folder, **RANKER)
            model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
            torch.save(model.state_dict(), folder / "weights.pt")
            inputs = {
                name: {"dtype": dtype, "shape": shape} for name, (dtype, *shape) in RANKER["inputs"].items()
            }
            keys = {"model": {"torch": "model.py:build", "weights": "weights.pt"}, "inputs": inputs}
            keys["axes"] = {"batch": {"max": 9, "opt": 4}, "ids": {"max": 40, "opt": 9}}
            starts = np.array([0, 0, 3, 11, 12, 19])
            batch = {"user": ids(3001, 6), "ids": ids(4003, 19), "starts": starts, "x": floats(6, 10)}
            data = {
                "user": ids(60, 200),
                "ids": ids(90, 600),
                "starts": 3 * np.arange(200),
                "x": floats(200, 10),
            }
        else:
            if kind == "encoder":
                sizes = {
                    "dim": 48,
                    "hidden_dim": 70,
                    "n_heads": 4,
                    "n_layers": 2,
                    "max_position_embeddings": 32,
                }
                config = transformers.DistilBertConfig(vocab_size=VOCABULARY, initializer_range=0.1, **sizes)
                model = transformers.DistilBertForSequenceClassification(config).eval()
                model.save_pretrained(folder / "model")
            else:
                experts = {"num_local_experts": 4, "num_experts_per_tok": 4} if all_experts else {}
                model = save_decoder(folder / "model", kind, **DECODERS[kind], **experts)
                layers = ["q_proj", "v_proj", "o_proj"] if kind == "granitemoe" else layers
            keys["axes"] = {"batch": {"max": 6, "opt": 2}, "sequence": {"max": 24, "opt": 9}}
            mask = np.arange(19) < np.array([[19], [1], [7], [16], [19], [10]])
            batch = {"input_ids": ids(VOCABULARY, 6, 19), "attention_mask": mask.astype(np.int64)}
            data = {"input_ids": ids(VOCABULARY, 24, 20), "attention_mask": np.ones((24, 20), np.int64)}
    np.savez(folder / "data.npz", **data)
    models = {None: model}
    for seed, name in enumerate("ab"):
        save_adapter(model, folder / name, seed, r=3 + seed, target_modules=layers)
        models[name] = with_adapter(model, folder / name)
    return Source(keys, models, batch)


@dataclass
class Draw:
    kind: str
    target: str
    keys: dict
    """The rest of the recipe."""
    allowance: float


def draw(seed):
    """Mostly what suits the kind of model, and now and then what does not."""
    chance = random.Random(seed)
    kind, target = chance.choice(KINDS), chance.choice(["cpu", "cpu", "cpu", "onnx", "cuda", "tensorrt"])
    decodes, ranks = kind in DECODERS, kind == "ranker"
    keys, passes, formats, options = {}, {}, [], {"gpus": []} if target == "tensorrt" else {}

    def sometimes(share):
        return chance.random() < share

    def narrow(*choices):
        formats.append(chance.choice(choices))
        return formats[-1]

    if target in ("cuda", "tensorrt"):
        options["compute"] = narrow("fp16", "fp32")
    if sometimes(0.2):
        passes["fuse"] = False
    if sometimes(0.6):
        passes["quantize"] = asked = {"weights": narrow("fp16", "int8", "int8", "int4", "fp8")}
        if asked["weights"] in ("int8", "int4") and sometimes(0.7):
            asked["block_size"] = chance.choice([16, 32, 64])
            asked["method"] = chance.choice(["rtn", "search", "smooth", "awq", "gptq"])
            asked["activations"] = chance.choice(["auto", "auto", "float", "int8"])
            formats.append("int8")
            keys["data"] = {"calibration": "data.npz"}
    if sometimes(0.6 if ranks else 0.2):
        passes["quantize_tables"] = {"default": narrow("fp16", "fp16+int8", "int8", "int4", "by_use")}
    if sometimes(0.4 if ranks else 0.05) or "by_use" in formats:
        passes["place_tables"] = {"access_log": "data.npz"} | ({"memory": "256KiB"} if sometimes(0.5) else {})
    if sometimes(0.85 if decodes else 0.03):
        dtype = narrow("fp32", "fp16", "int8", "fp8")
        passes["page_kv"] = {"block_size": chance.choice([3, 8, 16]), "blocks": 48, "dtype": dtype}
    elif decodes:
        passes["page_kv"] = False
    if sometimes(0.3):
        own = {"ranker": "tables", "granitemoe": "expert"}.get(kind, "tensor")
        passes["split"] = dict.fromkeys(chance.sample(["tensor", "pipeline", own], chance.randint(1, 2)), 2)
    if mode := chance.choice([None, "merge", "switch", "switch"]):
        keys["adapters"] = {"mode": mode, "lora": {"a": "a"}} | ({"max_rank": 4} if mode == "switch" else {})
    if allowance := sum(ROUNDING.get(each, 0) for each in formats):
        # The test has its own measure, which suits the formats.
        keys["validate"] = {"min_cosine": 0.5}
    return Draw(kind, target, keys | {"passes": passes, "targets": {target: options}}, allowance + 2e-4)
