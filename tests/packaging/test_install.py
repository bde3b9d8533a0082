"""omnistage as a user installs it: into a fresh environment, far from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.running import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")

PIPELINE = """
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata: {name: mine}
spec:
  stages:
    - {name: only, %s}
"""
SOURCE = """
import omnistage

class Where(omnistage.Engine):
    async def generate(self, request):
        yield omnistage.Text(omnistage.__file__)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, timeout=500, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that a file that git ignores is missed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("operator", "runtime"):
        shutil.copytree(CHECKOUT / name, folder / name)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run("git", *author, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        run(UV, "build", "--quiet", "--out-dir", folder, repository)  # by way of the sdist
        [source] = folder.glob("*.whl")
    run(UV, "venv", "--quiet", "--python", sys.executable, folder / "env")
    install(folder / "env", source)
    yield folder / "env"
    shutil.rmtree(folder)


def install(environment, requirement):
    lock = CHECKOUT / "locks" / "dev.txt"
    run(UV, "pip", "install", "--quiet", "--python", environment, "--constraints", lock, requirement)


def start(environment, folder, *arguments, stage=""):
    """Returns the process, whose output goes to `log` in the folder."""
    (folder / "pipeline.yaml").write_text(PIPELINE % stage)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with (folder / "log").open("w") as log:
        command = [environment / "bin" / "omnistage", *arguments]
        return subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)


def test_up_serves_a_pipeline_and_the_playground(environment, tmp_path):
    def address():
        log = (tmp_path / "log").read_text()
        assert process.poll() is None, log
        return [line.split()[-1] for line in log.splitlines() if line.startswith("Ready:")]

    (tmp_path / "where.py").write_text(SOURCE)
    stage = 'output: text, python: {class: "where:Where"}'
    with start(environment, tmp_path, "up", "-f", "pipeline.yaml", "--port=0", stage=stage) as process:
        try:
            [url] = wait_for(address, 120)
            question = {"model": "mine", "messages": [{"role": "user", "content": "Where are you?"}]}
            answer = httpx.post(f"{url}/chat/completions", json=question, timeout=60).json()
            assert Path(answer["choices"][0]["message"]["content"]).is_relative_to(environment)
            page = httpx.get(url.removesuffix("v1"), timeout=60)
            assert (page.status_code, "<html" in page.text) == (200, True)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("extra", "arguments", "stage"),
    [
        ("piper", "up -f pipeline.yaml --port=0", "output: audio, piper: {voice: en_US-ljspeech-medium}"),
        ("vllm", "up -f pipeline.yaml --port=0", "output: text, vllm: {model: some/model}"),
        ("operator", "operator", ""),
    ],
    ids=["piper", "vllm", "operator"],
)
def test_a_missing_extra_gives_the_command_that_installs_it(environment, tmp_path, extra, arguments, stage):
    assert start(environment, tmp_path, *arguments.split(), stage=stage).wait(120) == 1
    [message] = (tmp_path / "log").read_text().splitlines()
    pip, verb, requirement = shlex.split(message.split("`")[-2])
    assert (pip, verb) == ("pip", "install")
    assert requirement.startswith(f"omnistage[{extra}] @ ")
    if extra == "operator":  # the lightest
        install(environment, requirement)
        run(environment / "bin" / "python", "-c", "import kopf, kubernetes")


def test_the_base_install_has_no_torch_and_every_command_has_its_help(environment, tmp_path):
    assert not list(environment.glob("lib/*/site-packages/torch"))
    assert start(environment, tmp_path, "--help").wait(120) == 0
