"""`omnistage validate` as a gate: what would stop a stage at start."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from omnistage.cli.validate import validate

ROOT = Path(__file__).parents[2]
OMNI, VOICE, SHOUT, SPLIT = "omni/qwen3-omni.yaml", "voice.yaml", "shout.yaml", "prefill-decode.yaml"
SEQS, SPEAK = "max-num-seqs: 16", "      output: audio\n"


def checked(tmp_path, example, old="", new="", *options):
    text = re.sub(r", configMapRef: {.*?}", "", (ROOT / "examples" / example).read_text())
    assert re.search(old, text, re.S)
    (tmp_path / "shout.py").write_text((ROOT / "examples/shout.py").read_text())
    (file := tmp_path / "p.yaml").write_text(text := re.sub(old, new, text, count=1, flags=re.S))
    return CliRunner().invoke(validate, ["-f", str(file), *options]), text.splitlines()


@pytest.mark.parametrize(
    ("example", "old", "new", "line", "words"),
    [
        (OMNI, "stage: talker", "stage: takler", "takler", "did you mean 'talker'?"),
        (OMNI, "stage: thinker", "stage: personaplex", "personaplex", "speaks only in sessions"),
        (OMNI, "    - name: code2wav.*", "", "stage: talker", "no stage runs code2wav"),
        (OMNI, "max-num-seqs", "max_num_seq", "max_num_seq", "did you mean 'max-num-seqs'?"),
        (OMNI, "  args:\n", "  args:\n          revision: v2\n", "v2", "all of a model's stages"),
        (VOICE, SEQS, "max-num-seq: 16", "max-num-seq:", "did you mean 'max-num-seqs'?"),
        (VOICE, SEQS, "port: 80", "port", "HTTP server"),
        (VOICE, SEQS, "lora-modules: [a=b]", "lora", "use `vllm.adapters`"),
        (VOICE, SEQS, "max-num-seqs: many", "many", "must be a whole number"),
        (VOICE, "dtype: float32", "dtype: flaot32", "flaot", "did you mean 'float32'?"),
        (VOICE, "eager: true", "eager: 'yes'", "'yes'", "true or false"),
        (VOICE, "max_tokens", "max_token", "max_token", "did you mean 'max_tokens'?"),
        (VOICE, "en_US-ljspeech-medium", "ljspeech", "ljspeech", "must be a name like"),
        (
            VOICE,
            SPEAK,
            SPEAK + "      podTemplate:\n        spec:\n          priorityClasName: high\n",
            "priorityClasName",
            "did you mean 'priorityClassName'?",
        ),
        (VOICE, SPEAK, SPEAK + "      podTemplate: {spec: {nodeSelector: {a: 1}}}\n", "podT", "in quotes"),
        (
            VOICE,
            SPEAK,
            SPEAK + "      podTemplate: {spec: {containers: [{name: main}]}}\n",
            "podT",
            "'worker'",
        ),
        (VOICE, SPEAK, SPEAK + "      env: [{name: A, valueFrom: {secretRef: {}}}]\n", "env", "secretKeyRef"),
        (SPLIT, "args:[^\n]*\n", r"\g<0>          kv-offloading-size: 4\n", "offloading", "with a `role`"),
        (SHOUT, "shout:Shout", "shout:Shuot", "Shuot", "did you mean 'Shout'?"),
        (SHOUT, "shout:Shout", "shuot:Shout", "shuot", "did you mean 'shout'?"),
        (SHOUT, "suffix", "sufix", "sufix", "did you mean 'suffix'?"),
        (SHOUT, r"metadata:.*?shout\}?", "metadata: {name: shout, namespace: a}", "python", "configMapRef"),
    ],
)
def test_it_names_the_line_and_the_cure(tmp_path, example, old, new, line, words):
    result, lines = checked(tmp_path, example, old, new)
    assert (result.exit_code, result.stdout) == (1, "")
    number, message = re.search(r"p\.yaml:(\d+): (.*)", result.stderr).groups()
    assert line in lines[int(number) - 1]
    assert words in message


def test_code_in_the_file_s_config_map_is_read_and_never_run(tmp_path):
    def with_code(code):
        config_map = f"---\nkind: ConfigMap\nmetadata: {{name: c}}\ndata: {{shout.py: '{code}'}}\n"
        engine = "python: {class: 'shout:Shout', configMapRef: {name: c}}\n"
        return checked(tmp_path, SHOUT, r"python:.*", engine + config_map)[0]

    assert with_code("1 / 0; from mine import Shout").exit_code == 0
    assert "no class 'Shout'" in with_code("class Loud: pass").stderr
    assert "not valid Python" in with_code("class").stderr


def test_it_says_what_it_could_not_check(tmp_path):
    result, _ = checked(
        tmp_path, VOICE, f"(      vllm:.*?){SEQS}", r"      image: mine:1\n\1max-num-seqs: 16"
    )
    assert result.exit_code == 0
    assert "not checked: that 'openai/whisper-tiny' can be had" in result.stderr
    result, _ = checked(
        tmp_path, VOICE, "(      vllm:.*?)max-num-seqs: 8", r"      image: mine:1\n\1brand-new: 1"
    )
    assert (result.exit_code, "not checked: that this image's vLLM has the flag" in result.stderr) == (
        0,
        True,
    )
    assert "--cluster" in checked(tmp_path, SHOUT)[0].stderr
    assert checked(tmp_path, SHOUT, "", "", "--cluster")[0].exit_code == 1


def test_every_example_passes_with_no_engine_imported():
    files = [file for file in (ROOT / "examples").rglob("*.yaml") if "kind: OmniPipeline" in file.read_text()]
    program = """
import sys
from omnistage.cli.validate import validate
for file in sys.argv[1:]:
    try:
        validate(["-f", file])
    except SystemExit as end:
        assert not end.code, file
assert not {"torch", "vllm", "vllm_omni", "kubernetes"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program, *files], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(": valid")) == (0, len(files)), result.stderr


@pytest.mark.slow
def test_the_tables_are_those_of_the_pinned_versions():
    subprocess.run([sys.executable, "-m", "scripts.preflight_tables", "--check"], cwd=ROOT, check=True)
