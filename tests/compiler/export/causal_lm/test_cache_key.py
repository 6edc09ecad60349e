import subprocess
import sys

from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.progress import Progress
from tests.decoders import save_decoder

PRINT_KEY = """
import sys
from tensorsmith.compiler.export import open_source
from tensorsmith.compiler.recipe import load_recipe
from tensorsmith.progress import Progress
print(open_source(load_recipe(sys.argv[1]), Progress()).key)
"""


def test_another_process_finds_the_same_export(tmp_path):
    save_decoder(tmp_path / "model", tokenizer=False)
    (recipe := tmp_path / "recipe.yaml").write_text("model: {hf: model}")
    other = subprocess.check_output([sys.executable, "-c", PRINT_KEY, recipe], text=True)
    assert other.strip() == open_source(load_recipe(recipe), Progress()).key
