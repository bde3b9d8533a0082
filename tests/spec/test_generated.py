"""The CRD, the JSON schema and the field reference."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from omnistage.spec.crd import custom_resource_definition
from scripts.generate import generated

ROOT = Path(__file__).parents[2]


def fields(schema, path=""):
    inner = schema.get("items", schema)
    for name, field in inner.get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


@pytest.mark.parametrize(("name", "content"), generated().items(), ids=generated())
def test_a_generated_file_is_fresh(name, content):
    assert (ROOT / name).read_text(encoding="utf-8") == content, "run `.venv/bin/python scripts/generate.py`"


def test_every_field_of_the_crd_is_described_and_has_no_default():
    found = dict(fields(custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))
    assert ".spec.stages.gpu.count" in found
    assert [path for path, field in found.items() if not field.get("description") or "default" in field] == []


def test_the_crd_leaves_room_in_the_annotation_that_kubectl_apply_writes():
    assert len(json.dumps(custom_resource_definition())) < 128 << 10


def test_the_json_schema_takes_the_example_and_refuses_a_misspelt_field():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas/omnipipeline.json").read_text()))
    example = yaml.safe_load((ROOT / "examples/voice.yaml").read_text())
    validator.validate(example)
    example["spec"]["stages"][0]["replcas"] = 2
    assert not validator.is_valid(example)
