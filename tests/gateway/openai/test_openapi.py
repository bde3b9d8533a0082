import subprocess
import sys

import httpx
import jsonschema
import pytest

from tests.gateway.media.files import audio_part, tone

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "unsupported_method",
]


def check(document, name, value):
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})


def test_the_document_describes_what_a_fuzzer_cannot_come_up_with(toy):
    document = httpx.get(f"{toy.url}/openapi.json").json()
    body = {"messages": [{"role": "user", "content": [audio_part(tone())]}], "logprobs": True}
    for do in ("call", "talk"):
        body |= {"modalities": ["text", "audio"], "metadata": {"do": do}}
        check(document, "ChatBody", body)
        check(document, "ChatCompletion", httpx.post(f"{toy.url}/v1/chat/completions", json=body).json())
    form = {"files": {"file": tone()}, "data": {"response_format": "verbose_json"}}
    check(document, "Transcription", httpx.post(f"{toy.url}/v1/audio/transcriptions", **form).json())


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_fault(toy, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{toy.url}/openapi.json"]
    command += [f"--checks={','.join(CHECKS)}", "--phases=coverage,fuzzing", "--max-examples=60"]
    command += [
        "--generation-deterministic",
        "--suppress-health-check=all",
        "--request-timeout=120",
        "--no-color",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    assert "Tested: 24" in result.stdout
