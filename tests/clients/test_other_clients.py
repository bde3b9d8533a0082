"""Other people's clients, unchanged, against the voice pipeline with its real models: `make clients`."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.gateway.realtime.talking import silence, speech
from tests.models.speech import assert_heard, despite_mishearing
from tests.running import up

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

HERE = Path(__file__).parent
UV = Path(sys.executable).with_name("uv")
PIPECAT = "pipecat-ai[openai]==1.14.0"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """OMNISTAGE_URL names a gateway that serves examples/voice.yaml already."""
    given = os.environ.get("OMNISTAGE_URL")
    document = yaml.safe_load((HERE.parents[1] / "examples" / "voice.yaml").read_text())
    think = next(stage for stage in document["spec"]["stages"] if stage["name"] == "think")
    think["params"] = think.get("params", {}) | {"temperature": 0}  # sampled, so small a model can miss Paris
    (example := tmp_path_factory.mktemp("voice") / "voice.yaml").write_text(yaml.safe_dump(document))
    with nullcontext(SimpleNamespace(url=given)) if given else up(example, timeout=900) as running:
        yield running.url


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def run_with(package, script, *arguments):
    isolated = [UV, "run", "--no-project", "--isolated", "--python", sys.executable, "--with", package]
    return json.loads(output_of(*isolated, HERE / script, *arguments).splitlines()[-1])


@pytest.mark.parametrize(
    ("package", "script"),
    [
        ("openai-agents[realtime]==0.30.0", "agents_sdk.py"),
        ("livekit-agents[openai]==1.8.9", "livekit_agent.py"),
        (PIPECAT, "pipecat_realtime.py"),
    ],
)
def test_a_voice_agent_s_spoken_question_gets_a_spoken_answer(url, tmp_path, package, script):
    (file := tmp_path / "question.pcm").write_bytes(speech() + silence(2))
    turn = run_with(package, script, f"{url}/v1", "voice", file)
    question, *answers = *turn["said"], *turn.get("typed", ())
    assert "capital of france" in question.lower()
    assert {"paris" in answer.lower() for answer in answers} == {True}, turn
    assert turn["seconds"] > 1


@despite_mishearing
def test_a_pipecat_bot_hears_thinks_and_speaks(url):
    turn = run_with(PIPECAT, "pipecat_bot.py", f"{url}/v1")
    assert_heard("capital" in turn["question"].lower(), turn)
    assert_heard("paris" in turn["answer"].lower(), turn)
    assert_heard("capital" in turn["spoken"].lower(), turn)


@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")]
)
def test_vllm_bench_serve_gets_every_token(url, tmp_path, backend, path):
    output_of(
        *(
            sys.executable,
            HERE / "vllm_bench_serve.py",
            f"--base-url={url}",
            f"--backend={backend}",
            f"--endpoint={path}",
        ),
        *(
            "--model=voice",
            f"--tokenizer={TOKENIZER}",
            "--dataset-name=random",
            "--num-prompts=8",
            "--ignore-eos",
        ),
        *("--random-input-len=32", "--random-output-len=8", "--save-result", f"--result-dir={tmp_path}"),
    )
    (file,) = tmp_path.glob("*.json")
    result = json.loads(file.read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (8, 0, 64)
