import openai
import pytest

import tensorsmith
from tests.decoders import save_decoder
from tests.lora import save_adapter
from tests.servers import serve


@pytest.fixture(scope="session")
def adapted(tmp_path_factory, private_cache):
    """A small llama with the adapter `legal` and a pool of 160 tokens, and its artifact."""
    folder = tmp_path_factory.mktemp("adapted")
    model = save_decoder(folder / "model")
    save_adapter(model, folder / "legal")
    # 5 is the length that an export takes by default, so other tests' export of this model is reused.
    (folder / "recipe.yaml").write_text(
        "{name: tiny, model: {hf: model}, adapters: {lora: {legal: ./legal}, max_rank: 4}, "
        "passes: {page_kv: {block_size: 8, blocks: 20}}, axes: {sequence: {opt: 5, max: 20}}}"
    )
    return model, tensorsmith.compile(folder / "recipe.yaml", folder / "artifact")


@pytest.fixture(scope="module")
def server(adapted):
    with serve(adapted[1], {"limits": {"rows": 12, "tokens": 1000}}, key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    """It checks each answer against the package's own types."""
    options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", **options) as opened:
        yield opened


@pytest.fixture(scope="module")
def engine(adapted):
    with tensorsmith.load(adapted[1], threads=1) as opened:
        yield opened
