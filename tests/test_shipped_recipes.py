"""Each recipe in `recipes/` compiles as it stands, and its engine agrees with PyTorch on inputs of the test's own."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorsmith
from tests.lora import with_adapter
from tests.towers import read_json

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parent.parent / "recipes"


def train(folder):
    """Runs the folder's `train.py` in this process, which has its libraries loaded, and undoes what that changes."""
    script, threads = str(folder / "train.py"), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng([]):
        patch.syspath_prepend(folder)
        patch.setattr(sys, "argv", [script])
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            torch.set_num_threads(threads)
            for sibling in folder.parent.glob("*/*.py"):
                sys.modules.pop(sibling.stem, None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A copy of `recipes/` with both rankers, trained."""
    copy = tmp_path_factory.mktemp("recipes")
    for name in ("ranker", "routed-ranker"):
        shutil.copytree(RECIPES / name, copy / name, ignore=shutil.ignore_patterns("generated"))
        train(copy / name)
    return copy


def ranker_in_torch(folder):
    """The held-out inputs, their labels, and PyTorch's scores."""
    model = runpy.run_path(str(folder / "model.py"))["build"]().eval()
    model.load_state_dict(load_file(folder / "generated/weights.safetensors"))
    batch = dict(np.load(folder / "generated/held_out.npz"))
    liked = batch.pop("label") == 1
    return (
        batch,
        liked,
        model(**{name: torch.from_numpy(each) for name, each in batch.items()}).detach().numpy(),
    )


def auc(scores, liked):
    return np.mean(scores[liked, None] > scores[~liked])


def test_ranker(trained, tmp_path):
    folder = trained / "ranker"
    out = tensorsmith.compile(folder / "recipe.yaml", tmp_path / "out")
    assert read_json(out / "validation.json")["targets"]["cpu"]["figures"]["output"]["auc"]["value"] > 0.74
    tables = next(
        log["stored"]
        for log in read_json(out / "manifest.json")["passes"]
        if log["name"] == "quantize_tables"
    )
    assert sum(table["bytes_before"] for table in tables) > 4 * sum(table["bytes_after"] for table in tables)

    batch, _, expected = ranker_in_torch(folder)
    assert np.corrcoef(tensorsmith.load(out).run(batch)["output"], expected)[0, 1] > 0.998


def test_ranker_by_use(trained, tmp_path):
    folder = trained / "ranker"
    out = tensorsmith.compile(folder / "by-use.yaml", tmp_path / "out")
    weights = load_file(folder / "generated/weights.safetensors")
    whole = sum(weights[f"{name}.weight"].nbytes for name in ("user", "film", "genres", "history"))
    files = list(out.glob("cpu/*.table"))
    assert len(files) == 4
    assert whole >= 8 * sum(path.stat().st_size for path in files)

    batch, liked, expected = ranker_in_torch(folder)
    assert abs(auc(tensorsmith.load(out).run(batch)["output"], liked) - auc(expected, liked)) < 0.001


def test_routed_ranker(trained, tmp_path):
    generated = trained / "routed-ranker/generated"
    engine = tensorsmith.load(tensorsmith.compile(trained / "routed-ranker/recipe.yaml", tmp_path / "out"))
    batch = dict(np.load(generated / "held_out.npz"))
    liked = batch.pop("label") == 1
    found = engine.run(batch)

    model = runpy.run_path(str(trained / "ranker/model.py"))["build"]().eval()
    model.load_state_dict(weights := load_file(trained / "ranker/generated/weights.safetensors"))
    router = runpy.run_path(str(trained / "routed-ranker/router.py"))["build"]()
    router.load_state_dict(load_file(generated / "router.safetensors"))
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    heads = sorted(generated.glob("head_*"))
    with torch.no_grad():
        chosen, base = router(tensors["dense"]).argmax(1).numpy(), model(**tensors).numpy()
        expected = np.choose(chosen, [with_adapter(model, head)(**tensors).numpy() for head in heads])
    assert np.mean(found["adapter"] == chosen) > 0.999
    assert np.bincount(found["adapter"], minlength=len(heads)).min() > 0.05 * len(liked)
    assert np.corrcoef(found["output"], expected)[0, 1] > 0.998

    ours, pytorch, unrouted = (auc(scores, liked) for scores in (found["output"], expected, base))
    assert abs(ours - pytorch) < 0.001
    assert ours > unrouted
    for head in heads:
        size = sum(each.numel() for each in load_file(head / "adapter_model.safetensors").values())
        assert size < 0.01 * sum(each.numel() for each in weights.values())


@pytest.mark.heavy
def test_distilbert_with_padding_on_either_side(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    engine = tensorsmith.load(tensorsmith.compile(RECIPES / "distilbert/recipe.yaml", tmp_path / "out"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    texts = ["A joy.", "It drags, and the ending undoes what little came before it.", "Worth a look, just."]
    for side in ("right", "left"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
        found = engine.run({key: tensor.numpy() for key, tensor in tokens.items()})["logits"]
        np.testing.assert_allclose(found, model(**tokens).logits.detach(), atol=0.15)


@pytest.mark.heavy
def test_resnet(tmp_path):
    out = tensorsmith.compile(RECIPES / "resnet/recipe.yaml", tmp_path / "out")
    assert (out / "cpu/model.onnx.data").stat().st_size < 29e6
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    coarse = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(coarse, 224, mode="bilinear")
    found = tensorsmith.load(out).run({"pixel_values": pixels.numpy()})["logits"]
    assert np.corrcoef(found.ravel(), model(pixels).logits.detach().flatten())[0, 1] > 0.99
