"""schemathesis against the description of a server that can generate."""

import subprocess
import sys

import pytest

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,"
    "negative_data_rejection"
)


@pytest.mark.heavy
@pytest.mark.slow
def test_generated_requests_find_no_fault(server, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += [
        "--header",
        "Authorization: Bearer secret",
        "--checks",
        CHECKS,
        "--include-path-regex",
        "^/v1",
    ]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "40", "--seed", "0"]
    command += ["--generation-database", "none", "--suppress-health-check", "all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for route in ("completions", "chat"):
        assert server.metric("tensorsmith_requests_total", route=route, status="200")
