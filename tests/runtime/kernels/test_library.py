"""The library is found, and a vector path is chosen, or the error says why not."""

import numpy as np
import pytest

from tensorsmith.dialect import embedding_bag
from tensorsmith.errors import TensorsmithError
from tensorsmith.runtime.kernels import library_path, vector_path, vector_paths
from tests.graphs import Sketch
from tests.runtime.kernels.native import open_native


def test_the_best_path_is_used_unless_another_is_forced(monkeypatch):
    monkeypatch.delenv("TENSORSMITH_ISA", raising=False)
    assert vector_paths()[0] == "portable"
    assert vector_path() == vector_paths()[-1]
    monkeypatch.setenv("TENSORSMITH_ISA", "portable")
    assert vector_path() == "portable"


@pytest.mark.parametrize("name", ["sse9", "avx_vnni", "avx512_vnni"])
def test_a_path_that_the_cpu_lacks_is_an_error(name, monkeypatch):
    if name in vector_paths():
        pytest.skip(f"this CPU has the {name} path")
    monkeypatch.setenv("TENSORSMITH_ISA", name)
    g = Sketch()
    table = g.named("t", np.ones((2, 3), np.float32))
    lookup = embedding_bag.Lookup("t", table, g.input("ids", [1], np.int64), 3)
    model = g.finish(y=embedding_bag.write(g, [lookup])[0])
    message = f"TENSORSMITH_ISA is '{name}'.*use one of: portable"
    with pytest.raises(TensorsmithError, match=message):
        vector_path()
    with pytest.raises(Exception, match=message):
        open_native(model)


def test_a_missing_or_broken_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_KERNELS", str(tmp_path / "other.so"))
    with pytest.raises(TensorsmithError, match=r"other\.so, which is not a file"):
        library_path()
    (tmp_path / "other.so").write_text("not a library")
    with pytest.raises(TensorsmithError, match=r"other\.so cannot be loaded"):
        vector_paths()
