import pytest

from tensorsmith.runtime.kernels import vector_paths


@pytest.fixture(params=["portable", "avx2", "avx_vnni", "avx512", "avx512_vnni"])
def each_path(request, monkeypatch):
    """Runs the test once on each vector path."""
    if request.param not in vector_paths():
        pytest.skip(f"this CPU lacks the {request.param} path")
    monkeypatch.setenv("TENSORSMITH_ISA", request.param)
