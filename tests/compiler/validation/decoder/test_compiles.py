import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

import tensorsmith
from tensorsmith.compiler.data.windows import generating
from tensorsmith.compiler.validation.again import validate_again
from tensorsmith.compiler.validation.decoder.exam import DecoderExam
from tensorsmith.passes.fuse import Fuse
from tensorsmith.progress import Progress
from tensorsmith.runtime.decoding import Decoder
from tests.decoders import TEXT, VOCABULARY, save_decoder, source_logits
from tests.towers import read_json, tower_batch, write_tower

INT4 = {"quantize": {"weights": "int4"}}
IDS = np.random.default_rng(3).integers(0, VOCABULARY, (5, 45))
DATA = {"validation": "ids.npz"}
DECODED = "logits (decode)"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder") / "model"
    return folder, save_decoder(folder, "mistral", num_hidden_layers=1, max_position_embeddings=48)


@pytest.fixture(scope="module")
def build(saved):
    def build(folder, **recipe):
        np.savez(folder / "ids.npz", input_ids=IDS)
        (folder / "recipe.yaml").write_text(yaml.safe_dump({"model": {"hf": str(saved[0])}, **recipe}))
        return tensorsmith.compile(folder / "recipe.yaml", folder / "out")

    return build


@pytest.fixture(scope="module")
def quantized(build, tmp_path_factory):
    passes = INT4 | {"page_kv": {"dtype": "int8", "block_size": 5}}
    return build(tmp_path_factory.mktemp("int4"), data=DATA, passes=passes)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Only `quantized`, which is built before this acts, has its timings read."""
    monkeypatch.setattr(DecoderExam, "time", lambda *given, **options: {})


def record_of(out):
    return read_json(out / "validation.json")["targets"]["cpu"]


def spoil_decode(monkeypatch):
    """Each step after prefill answers for the token before it, if there is a pool to read."""
    logits = Decoder.logits

    def stale(self, token_ids, *, prefill=None, **options):
        rows = logits(self, token_ids, prefill=prefill, **options)
        if prefill and self.record.pool:
            rows[prefill:] = rows[prefill - 1 : -1].copy()
        return rows

    monkeypatch.setattr(Decoder, "logits", stale)


def test_figures_equal_a_direct_computation(saved, quantized):
    a = torch.tensor(np.stack([source_logits(saved[1], ids) for ids in IDS])).double()
    figures = record_of(quantized)["figures"]
    for path, prefill in (("logits", None), (DECODED, 1)):
        with tensorsmith.load(quantized) as engine:
            b = torch.tensor(np.stack([engine.logits(ids.tolist(), prefill=prefill) for ids in IDS])).double()
        p, q = a.log_softmax(-1), b.log_softmax(-1)
        source, ours = (
            torch.nn.functional.cross_entropy(each[:, :-1].mT, torch.tensor(IDS[:, 1:])).exp()
            for each in (a, b)
        )
        direct = {
            "kl": (p.exp() * (p - q)).sum(-1).mean(),
            "top1_agreement": (a.argmax(-1) == b.argmax(-1)).double().mean(),
            "cosine": torch.cosine_similarity(a.flatten(), b.flatten(), 0),
            "source_perplexity": source,
            "perplexity": ours,
        }
        for name, value in direct.items():
            low, high = figures[path][name]["interval"]
            assert low <= figures[path][name]["value"] <= high
            assert figures[path][name]["value"] == pytest.approx(float(value), rel=0.02 if prefill else 1e-4)
        assert figures[path]["metric_drop"]["value"] == pytest.approx(
            float(ours - source), abs=0.002 * float(source)
        )
    assert figures["logits"]["kl"]["value"] > 1e-3


def test_the_record_and_the_report_describe_a_decoder(quantized):
    record = record_of(quantized)
    assert {(gate["gate"], gate["output"]) for gate in record["gates"]} == {
        (gate, path) for gate in ("max_kl", "min_top1_agreement") for path in ("logits", DECODED)
    }
    assert [(each["batch"], each["sequence"]) for each in record["shapes"]] == [(1, 1), (4, 48), (1, 48)]
    assert record["generation"]["first_token"] == record["latency"]
    report = (quantized / "report.html").read_text()
    for words in ("Perplexity (decode)", "First token p99", "tokens/s", "48 tokens", "tokens in int8"):
        assert words in report


def test_the_sample_needs_no_torch_and_fails_a_wrong_engine(quantized, tmp_path, monkeypatch):
    moved = shutil.copytree(quantized, tmp_path / "moved")
    script = (
        "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('tensorsmith', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "validate", moved, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["targets"]["cpu"]["status"] == "passed"

    spoil_decode(monkeypatch)
    failures = validate_again(moved, None, None, None, Progress())[1]["targets"]["cpu"]["failures"]
    assert failures
    assert all(DECODED in failure for failure in failures)


def test_a_private_lossless_artifact_is_validated_on_new_text(build, tmp_path):
    out = build(tmp_path, validate={"keep_sample": False}, passes={"page_kv": {"blocks": 2}})
    data = record_of(out)["data"]
    assert data["synthetic"]
    assert "synthetic" in data["description"]
    assert max(each["sequence"] for each in record_of(out)["shapes"]) == 32
    assert not list(out.rglob("*.npz"))
    (tmp_path / "new.txt").write_text(TEXT)
    record = validate_again(out, tmp_path / "new.txt", None, None, Progress())[1]["targets"]["cpu"]
    assert record["status"] == "passed"
    assert "new.txt" in record["data"]["description"]
    assert abs(record["figures"][DECODED]["metric_drop"]["value"]) < 0.01


def test_a_fault_in_decode_alone_fails_and_is_laid_to_paging(build, tmp_path, monkeypatch):
    spoil_decode(monkeypatch)
    with pytest.raises(tensorsmith.GateError, match="page_kv did the harm") as failure:
        build(tmp_path, data=DATA)
    failures = re.findall("  - (.*)", str(failure.value))
    assert any("max_abs_error" in line for line in failures)
    assert all("decode" in line for line in failures)


def test_a_narrow_cache_is_blamed(build, tmp_path):
    with pytest.raises(tensorsmith.GateError, match=r"keys and values in fp8.*dtype: fp16"):
        build(tmp_path, data=DATA, passes={"page_kv": {"dtype": "fp8"}}, validate={"max_kl": 1e-7})


def test_the_harmful_layer_is_named_or_its_range_when_time_is_up(build, tmp_path, monkeypatch):
    passes = {"quantize": {"weights": "fp16", "layers": {"*.down_proj": "int4", "*.o_proj": "int4"}}}
    with pytest.raises(tensorsmith.GateError, match=r"worst first(, '\S*\.(down|o)_proj' .int4.){2}"):
        build(tmp_path, data=DATA, passes=passes, validate={"max_kl": 1e-4})
    monkeypatch.setattr(DecoderExam, "search_seconds", 0)
    # Unfused, the layers are too many to be tried one by one.
    with pytest.raises(tensorsmith.GateError, match=r"quantize did the harm.*ran out of time"):
        build(tmp_path, data=DATA, passes=passes | {"fuse": False}, validate={"max_kl": 1e-4})


def test_a_small_fault_of_fusion_is_found_under_quantization(build, tmp_path, monkeypatch):
    rewrite = Fuse.rewrite

    def widen_the_window(self, model):
        rewrite(self, model)
        for node in model.graph:
            if window := node.attributes.get("window"):
                node.attributes["window"] = type(window)("window", window.type, window.value + 1)

    monkeypatch.setattr(Fuse, "rewrite", widen_the_window)
    with pytest.raises(tensorsmith.GateError, match=r"(?s)at batch=1, sequence=48.*fuse did the harm"):
        build(tmp_path, data=DATA, passes=INT4, validate={"max_kl": 5})


def test_generated_text_is_seeded_cached_and_apart_from_validation(build, tmp_path, monkeypatch):
    written, write = [], generating._write
    monkeypatch.setattr(generating, "_write", lambda *given: written.append(write(*given)) or written[-1])
    recipe = {"data": {"calibration": "generated", "samples": 6}}
    out = build(tmp_path, passes=INT4, **recipe)
    assert "288 tokens in 6 windows that the model wrote itself" in (out / "report.html").read_text()
    assert "the model wrote" in record_of(out)["data"]["description"]
    validation, calibration = ({ids.tobytes() for ids in each} for each in written)
    assert len(calibration) == 6
    assert not validation & calibration

    monkeypatch.setattr(Decoder, "generate", lambda *given, **options: pytest.fail("not cached"))
    out = build(tmp_path, passes={"quantize": {"weights": "int4", "method": "rtn"}}, **recipe)
    assert "The calibration data was not used" in (out / "report.html").read_text()
    assert len(written) == 3
    np.testing.assert_array_equal(written[2], written[0])


def test_keys_for_the_other_kind_of_model_are_refused(build, tmp_path):
    with pytest.raises(tensorsmith.RecipeError, match=r"recipe.yaml:\d+: metric accuracy .* Use perplexity"):
        build(tmp_path, data=DATA, validate={"metric": "accuracy"})
    with pytest.raises(tensorsmith.RecipeError, match="only a decoder can write"):
        tensorsmith.compile(write_tower(tmp_path, data={"calibration": "generated"}), tmp_path / "out")
    np.savez(tmp_path / "rows.npz", **tower_batch(4))
    recipe = write_tower(tmp_path, data={"validation": "rows.npz"}, validate={"metric": "perplexity"})
    with pytest.raises(tensorsmith.RecipeError, match="perplexity is for decoders"):
        tensorsmith.compile(recipe, tmp_path / "out")
