import runpy

import pytest
import torch
import yaml

from tests.sources import write_model

INIT = """
self.table = nn.Embedding(23, 10)
self.first = nn.Linear(10, 37)
self.second = nn.Linear(37, 37)
self.norm = nn.LayerNorm(37)
self.head = nn.Linear(37, 3)
"""
FORWARD = """
hidden = F.gelu(self.first(self.table(ids) + x[:, None]))
return self.head(self.norm(hidden + self.second(hidden)).mean(1))
"""
INPUTS = {"ids": ("int64", "batch", "items"), "x": ("float32", "batch", 10)}


class Project:
    """A small model in a folder, as `model`, with a recipe that a test adds keys to."""

    def __init__(self, folder, inputs=INPUTS, init=INIT, forward=FORWARD):
        self.folder = write_model(folder, inputs, init, forward)
        self.keys = yaml.safe_load((folder / "recipe.yaml").read_text())
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.model = runpy.run_path(str(folder / "model.py"))["build"]().eval()

    def recipe(self, **keys):
        (self.folder / "recipe.yaml").write_text(yaml.safe_dump(self.keys | keys, sort_keys=False))
        return self.folder / "recipe.yaml"

    @staticmethod
    def answer(model, batch):
        with torch.no_grad():
            return model(**{name: torch.from_numpy(each) for name, each in batch.items()}).numpy()


@pytest.fixture(scope="session")
def make_project():
    return Project


@pytest.fixture
def net(tmp_path):
    return Project(tmp_path)
