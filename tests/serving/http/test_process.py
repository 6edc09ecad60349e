"""`tensorsmith serve` as a process: what stops it from starting, its signals, and its ranks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensorsmith
from tensorsmith import cli
from tensorsmith.runtime.ranks import mpiexec
from tensorsmith.serving.http import process
from tensorsmith.serving.http.keys import VARIABLE
from tests.infer_requests import INFER, body_of, output_of
from tests.ranks import ROWS, Mixer, running
from tests.servers import PATIENCE, serve_process, until
from tests.towers import tower_batch, tower_logits, tower_weights, write_tower


def test_what_stops_it_before_the_port_listens(compiled_tower, tmp_path, monkeypatch, capsys):
    def refusal(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorsmith", "serve", "--port", "0", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == 2
        return capsys.readouterr().err

    monkeypatch.delenv(VARIABLE, raising=False)
    # These are the test run's own.
    monkeypatch.setattr(process, "write_logs", lambda stream: None)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    artifact, config = compiled_tower / "artifact", tmp_path / "serve.yaml"
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "not built for target 'cuda'" in refusal(artifact, "--target", "cuda")
    assert "threads must be" in refusal(artifact, "--threads", 0)
    assert "has not passed validation" in refusal(Mixer(tmp_path / "split", 1, [0]).path)
    config.write_text("watch: no\nload_sheding: {}")
    assert "serve.yaml:2" in refusal(artifact, "--config", config)
    config.write_text("admin: {folder: .}")
    assert f"Set {VARIABLE}" in refusal(artifact, "--config", config)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(artifact, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvloop", None)
    assert "pip install '.[serve]'" in refusal(artifact)


def test_sighup_reloads_and_sigterm_drains(artifact, tmp_path):
    batch, weights = tower_batch(2), tower_weights(1)
    newer = tensorsmith.compile(write_tower(tmp_path / "newer", weights), tmp_path / "out")
    with serve_process(artifact, {"watch": False}, key="key") as client, client.connect() as line:
        shutil.rmtree(artifact)
        newer.rename(artifact)
        np.testing.assert_allclose(
            output_of(client.post(INFER, body_of(batch))), tower_logits(batch), atol=1e-5
        )
        client.process.send_signal(signal.SIGHUP)
        expected = tower_logits(batch, weights)
        until(lambda: np.allclose(output_of(client.post(INFER, body_of(batch))), expected, atol=1e-5))

        text = json.dumps(body_of(batch)).encode()
        head = f"POST {INFER} HTTP/1.1\r\nauthorization: Bearer key\r\ncontent-length: {len(text)}\r\n"
        line.sendall(f"{head}expect: 100-continue\r\n\r\n".encode())
        assert line.recv(100).startswith(b"HTTP/1.1 100")
        client.process.send_signal(signal.SIGTERM)
        until(lambda: client.get("/v2/health/ready").status == 503)
        time.sleep(0.1)
        line.sendall(text)
        assert line.recv(100).startswith(b"HTTP/1.1 200")
        assert client.process.wait(PATIENCE) == 0
        assert [each["event"] for each in client.events()][-2:] == ["draining", "stopped"]


@pytest.mark.mpi
@pytest.mark.parametrize("launched", [False, pytest.param(True, marks=[pytest.mark.heavy, pytest.mark.slow])])
def test_a_split_artifact_is_served_and_its_ranks_end(tmp_path, launched):
    mixer, launcher = Mixer(tmp_path / "split", 2, [0]), []
    if launched:
        is_open = b"open-mpi" in subprocess.check_output([mpiexec.find(), "--version"])
        launcher = [mpiexec.find(), *["--allow-run-as-root", "--oversubscribe"] * is_open, "-n", "2"]
    with serve_process(mixer.path, None, "--allow-unvalidated", launcher=launcher) as client:
        batch, path = mixer.batch(5), "/v2/models/split/infer"
        assert client.post(path, body_of(batch | {"ids": np.full(5, ROWS)})).status == 400
        np.testing.assert_allclose(
            output_of(client.post(path, body_of(batch))), mixer.answer(batch), atol=2e-4
        )
        assert client.metric("tensorsmith_ranks_serving") == 1
        assert client.metric("tensorsmith_rank_peak_memory_bytes", rank="1") > 0
        family = descendants(client.process.pid)
        assert len(family) >= 2
        os.kill(next(each["pid"] for each in client.events() if "pid" in each), signal.SIGINT)
        assert client.process.wait(PATIENCE) == 0
        until(lambda: not any(map(running, family)))


def descendants(pid):
    children = [
        child
        for child in (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        if parent_of(child) == pid
    ]
    return children + [each for child in children for each in descendants(child)]


def parent_of(pid):
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
