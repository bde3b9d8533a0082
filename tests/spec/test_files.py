"""Files as people write them."""

import pytest

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.files import read_pipelines

HEAD = "apiVersion: omnistage.io/v1alpha1\nkind: OmniPipeline\nmetadata: {name: one}\n"
ONE = HEAD + "spec:\n  stages:\n    - {name: speak, output: audio, piper: {voice: amélie}}\n"
OTHER_KIND = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: code}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def only_fault(content):
    with pytest.raises(InvalidPipeline) as raised:
        read_pipelines(content)
    (fault,) = raised.value.faults
    return fault


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_change_neither_content_nor_lines(encoding, newline):
    (pipeline,) = read_pipelines(ONE.replace("\n", newline).encode(encoding))
    assert pipeline.stages[0].piper.voice == "amélie"
    assert only_fault(f"{ONE}  gatway: {{}}\n".replace("\n", newline).encode(encoding)).line == 7


def test_other_kinds_and_empty_documents_are_passed_over():
    text = f"---\n{OTHER_KIND}---\n# nothing\n---\n{ONE}---\n{ONE.replace('one', 'two')}"
    assert [pipeline.name for pipeline in read_pipelines(text)] == ["one", "two"]


def test_lines_count_from_the_top_of_the_file():
    assert only_fault(f"{OTHER_KIND}---\n{ONE.replace('name: speak', 'name: _')}").line == 10


def test_a_list_from_kubectl_is_read():
    items = "".join(f"  {line}\n" for line in ONE.splitlines())
    assert read_pipelines(f"kind: List\nitems:\n-\n{items}")[0].name == "one"


def test_anchors_and_merge_keys():
    stages = """\
    - &first {name: a, replicas: 3, python: {class: "m:C"}}
    - {<<: *first, name: b, inputs: [a], output: text}
"""
    (pipeline,) = read_pipelines(f"{HEAD}spec:\n  stages:\n{stages}")
    assert [(stage.name, stage.replicas) for stage in pipeline.stages] == [("a", 3), ("b", 3)]


@pytest.mark.parametrize(
    ("written", "value"),
    [("1e-3", 0.001), ("1.5E3", 1500), ("'1e-3'", "1e-3"), ("2024-01-02", "2024-01-02"), ("null", None)],
)
def test_values_mean_what_they_mean_to_kubectl(written, value):
    (pipeline,) = read_pipelines(ONE.replace("output:", f"params: {{value: {written}}}, output:"))
    assert pipeline.stages[0].params == {"value": value}


def test_a_field_left_empty_is_unset():
    (pipeline,) = read_pipelines(f"{ONE}  gateway:\n")
    assert pipeline.spec.gateway.replicas == 1


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", 1, "no document has"),
        (OTHER_KIND, 1, "no document has"),
        (ONE.replace("OmniPipeline", "OmniPipline"), 2, "OmniPipeline"),
        (ONE.replace("v1alpha1", "v1"), 1, "omnistage.io/v1alpha1"),
        (f"{ONE}---\n{ONE}", 10, "two pipelines named 'one'"),
        (f"{ONE}spec: {{}}\n", 7, "set twice"),
        (f"{ONE}\tgateway: {{}}\n", 7, "not valid YAML"),
        (f"{ONE}  gateway: !!python/name:os.getcwd ''\n", 7, "not valid YAML"),
        (b"\x80\x81", 1, "not UTF-8"),
        ("[" * 5000, 1, "too deep"),
        ("&loop [*loop]", 1, "too deep"),
        ("&loop {<<: *loop}", 1, "too deep"),
        ("kind: List\nitems: 3\n", 1, "no document has"),
        (b"#" * (9 << 20), 1, "larger than 8 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_broken_file_gets_a_fault_and_no_traceback(content, line, words):
    fault = only_fault(content)
    assert fault.line == line
    assert words in fault.message


def test_anchors_that_multiply_are_refused():
    assert "anchors expanded" in only_fault(BOMB).message
