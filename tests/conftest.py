import shutil

import pytest
from hypothesis import settings

import tensorsmith
from tests.towers import write_tower

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")


def pytest_collection_modifyitems(config, items):
    # Files of nothing but slow tests start first, so that the processes finish together.
    quick = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path in quick)
    for item in items:
        if item.get_closest_marker("heavy") and not config.getoption("--heavy"):
            item.add_marker(pytest.mark.skip(reason="a long test or a wide sweep: `make test-all` runs it"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("mpi"):
        from tests.ranks import require_mpi

        require_mpi()
    if item.get_closest_marker("redis"):
        from tests.redis_servers import require_redis

        require_redis()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def compiled_tower(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("tower")
    tensorsmith.compile(write_tower(folder, targets=["cpu", "onnx"]), folder / "artifact")
    return folder


@pytest.fixture
def artifact(compiled_tower, tmp_path):
    """A lossless artifact with both targets, in a copy of its recipe's folder that the test may change."""
    return shutil.copytree(compiled_tower, tmp_path / "tower") / "artifact"


@pytest.fixture(scope="session")
def compiled_decoder(tmp_path_factory, private_cache):
    """A small llama and its lossless artifact, with both targets and a pool of 160 tokens. Tests leave it as it is."""
    from tests.decoders import save_decoder

    folder = tmp_path_factory.mktemp("decoder")
    model = save_decoder(folder / "model")
    (folder / "recipe.yaml").write_text(
        "{name: tiny, model: {hf: model}, passes: {page_kv: {block_size: 8, blocks: 20}}, targets: [cpu, onnx]}"
    )
    return model, tensorsmith.compile(folder / "recipe.yaml", folder / "artifact")


@pytest.fixture(scope="session")
def routed_tower(tmp_path_factory, private_cache):
    """An artifact, and the merged weights of each head. The largest of the first dense features picks the head."""
    from tests.traffic import compile_routed

    return compile_routed(tmp_path_factory.mktemp("routed"))
