"""`serve.yaml`: its defaults, the ways in which people write it, and its page."""

from pathlib import Path

import pytest

from tensorsmith import RecipeError
from tensorsmith.serving.config import Config, ConfigFile
from tensorsmith.settings.section import Section


def read(tmp_path, text, **flags):
    (tmp_path / "serve.yaml").write_bytes(text.encode())
    return ConfigFile(tmp_path / "serve.yaml", **flags).config


def test_defaults_units_and_flags(tmp_path):
    for config in (ConfigFile().config, read(tmp_path, "# nothing\n")):
        assert (config.load_shedding.max_concurrent, config.load_shedding.queue_size) == (500, 1000)
        assert (config.admin, config.allow_unvalidated) == (None, False)
    text = "\ufefftarget: ONNX\r\nthreads: 3\r\nlimits: {body: 2 MiB, rows: 1e3, timeout: 250ms}\r\nwatch: No\r\n"
    config = read(tmp_path, text, threads=1, target=None)
    assert (config.target, config.threads, config.watch) == ("onnx", 1, False)
    assert (config.limits.body, config.limits.rows, config.limits.timeout) == (2 << 20, 1000, 0.25)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("load_shedding:\n  queue_sise: 3", r"serve.yaml:2.*queue_size"),
        ("load_shedding: {max_concurrent: 0}", "max_concurrent"),
        ("limits: {timeout: soon}", "not a time"),
        ("replicas: many", "Write auto"),
        ("admin: {folder: absent}", "not a folder"),
        ("- watch", "not a mapping"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(RecipeError, match=cause):
        read(tmp_path, text)


def test_the_page_names_every_key():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    for key, value in Config():
        inner = [f"{key}.{name}" for name, _ in value] if isinstance(value, Section) else [key]
        assert [name for name in inner if f"`{name}" not in page] == []
