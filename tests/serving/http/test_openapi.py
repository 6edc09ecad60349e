"""schemathesis against the server's own description."""

import subprocess
import sys

import pytest

from tests.infer_requests import INFER
from tests.servers import serve

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,"
    "negative_data_rejection,unsupported_method,ignored_auth"
)
# A `timeout` of a few microseconds is rightly shed.
SETTINGS = '[checks]\nnot_a_server_error.expected-statuses = ["2xx", "4xx", "503", "504"]\n'


@pytest.mark.parametrize(
    ("examples", "phases"),
    [
        (4, "examples,fuzzing"),
        pytest.param(150, "examples,coverage,fuzzing", marks=[pytest.mark.heavy, pytest.mark.slow]),
    ],
)
def test_generated_requests_find_no_fault(compiled_tower, tmp_path, examples, phases):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    with serve(compiled_tower / "artifact", {"admin": {"folder": tmp_path}}, key="key") as client:
        described = client.get("/openapi.json").json()["paths"]["/v2/models/{model}/infer"]["post"]
        (example,) = described["requestBody"]["content"]["application/json"]["schema"]["examples"]
        assert client.post(INFER, example).status == 200
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.url}/openapi.json"]
        command += ["--header", "Authorization: Bearer key", "--checks", CHECKS, "--phases", phases]
        command += ["--max-examples", str(examples), "--seed", "0", "--generation-database", "none"]
        command += ["--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        assert client.metric("tensorsmith_requests_total", route="infer") > examples
        assert client.metric("tensorsmith_requests_total", status="500") == 0
