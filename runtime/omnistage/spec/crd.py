"""The CustomResourceDefinition, derived from the pydantic models."""

from typing import Any

from omnistage.spec.base import GROUP, KIND, PLURAL, REQUEST, RESERVED_NAMES, SINK_OUTPUTS, VERSION
from omnistage.spec.fields.status import PipelineStatus
from omnistage.spec.pipeline import OmniPipeline, PipelineSpec
from omnistage.spec.stage import ENGINES

Schema = dict[str, Any]

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_KEPT = {"type", "description", "enum", "format", "pattern", "required", "minimum", "maximum"}
_KEPT |= {"minLength", "maxLength", "minItems", "maxItems"}
_ONE_COUNT = {
    "rule": "!has(self.replicas) || !has(self.autoscaling)",
    "message": "set `replicas` or `autoscaling`, not both",
}
_ORDERED_BOUNDS = {
    "rule": "!has(self.minReplicas) || self.minReplicas <= self.maxReplicas",
    "message": "maxReplicas is below minReplicas",
}


def custom_resource_definition() -> dict[str, Any]:
    spec, status = (inline(model.model_json_schema()) for model in (PipelineSpec, PipelineStatus))
    spec, status = _structural(spec), _structural(status)
    stages = spec["properties"]["stages"]
    stages |= _keyed_by("name") | {"x-kubernetes-validations": _graph_rules()}
    stages["items"]["x-kubernetes-validations"] = _stage_rules()
    for fields in (stages["items"], spec["properties"]["stageDefaults"], spec["properties"]["gateway"]):
        fields.setdefault("x-kubernetes-validations", []).append(_ONE_COUNT)
        fields["properties"]["autoscaling"]["x-kubernetes-validations"] = [_ORDERED_BOUNDS]
    status["properties"]["conditions"] |= _keyed_by("type")
    schema = {
        "type": "object",
        "description": OmniPipeline.__doc__,
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": _columns(),
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["omni"]},
            "versions": [version],
        },
    }


def inline(schema: Schema, definitions: Schema | None = None) -> Schema:
    """Pydantic's schema with every `$ref` filled in, and `X | None` read as an optional X."""
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    own = {key: value for key, value in schema.items() if key not in ("$defs", "$ref")}
    if "$ref" in schema:
        return inline(definitions[schema["$ref"].rpartition("/")[2]], definitions) | own
    choices = [choice for choice in own.get("anyOf", []) if choice != {"type": "null"}]
    if len(choices) == 1:
        del own["anyOf"]
        return inline(choices[0], definitions) | own
    for key in ("items", "additionalProperties"):
        if isinstance(own.get(key), dict):
            own[key] = inline(own[key], definitions)
    if "properties" in own:
        own["properties"] = {name: inline(field, definitions) for name, field in own["properties"].items()}
    return own


def _structural(schema: Schema) -> Schema:
    """The subset that a CRD allows. Defaults stay out: stored in a stage, they would hide `stageDefaults`."""
    result = {key: value for key, value in sorted(schema.items()) if key in _KEPT}
    if "exclusiveMinimum" in schema:
        result |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    if "items" in schema:
        result["items"] = _structural(schema["items"])
    values = schema.get("additionalProperties")
    if "properties" in schema:
        result["properties"] = {name: _structural(field) for name, field in schema["properties"].items()}
    elif isinstance(values, dict):
        result["additionalProperties"] = _structural(values)
    elif values is True or "anyOf" in schema:  # a quantity: int-or-string would refuse `cpu: 0.5`
        result |= _ANYTHING
    return result


def _keyed_by(key: str) -> Schema:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def _rule(rule: str, message: str, *arguments: str, field: str | None = None) -> Schema:
    # The API server cannot bound the cost of `+` on a computed string, and refuses it. It can for `format`.
    result = {"rule": rule, "messageExpression": f'"{message}".format([{", ".join(arguments)}])'}
    return result | ({"fieldPath": f".{field}"} if field else {})


def _stage_rules() -> list[Schema]:
    engines = " + ".join(f"(has(self.{engine}) ? 1 : 0)" for engine in ENGINES)
    names = ", ".join(ENGINES)
    return [
        _rule(f"{engines} >= 1", f"stage '%s' has no engine; set one of {names}", "self.name"),
        _rule(f"{engines} <= 1", f"stage '%s' has more than one engine; keep one of {names}", "self.name"),
        _rule(
            f"!(self.name in {list(RESERVED_NAMES)})",
            "'%s' is reserved; give the stage another name",
            "self.name",
            field="name",
        ),
        _rule(
            "!has(self.inputs) || !(self.name in self.inputs)",
            "stage '%s' reads itself: its inputs form a cycle",
            "self.name",
            field="inputs",
        ),
    ]


def _graph_rules() -> list[Schema]:
    """CEL has no recursion, so longer cycles are the operator's to report."""
    unknown = f"i != '{REQUEST}' && !self.exists(t, t.name == i)"
    strays = f"has(s.inputs) && s.inputs.exists(i, {unknown})"
    rivals = "self.exists(t, t.name != s.name && has(t.output) && t.output == s.output)"
    rivals = f"has(s.output) && !(s.output in {list(SINK_OUTPUTS)}) && {rivals}"
    return [
        {
            "rule": "self.exists(s, has(s.output))",
            "message": "no stage has an `output`; set it on those that answer the client",
        },
        _rule(
            f"!self.exists(s, {strays})",
            f"stage '%s', inputs: unknown input '%s'; use a stage's name or '{REQUEST}'",
            f"self.filter(s, {strays})[0].name",
            f"self.map(s, {strays}, s.inputs.filter(i, {unknown})[0])[0]",
        ),
        _rule(
            f"!self.exists(s, {rivals})",
            "stage '%s', output: another stage has the same output; join the two in one stage",
            f"self.filter(s, {rivals})[0].name",
        ),
    ]


def _columns() -> list[Schema]:
    def condition(kind: str, field: str) -> str:
        return f'.status.conditions[?(@.type=="{kind}")].{field}'

    return [
        {"name": "Ready", "type": "string", "jsonPath": condition("Ready", "status")},
        {"name": "Stages", "type": "string", "jsonPath": ".status.readyStages"},
        {"name": "Reason", "type": "string", "jsonPath": condition("Ready", "reason")},
        {"name": "Degraded", "type": "string", "jsonPath": condition("Degraded", "status")},
        {"name": "URL", "type": "string", "jsonPath": ".status.url", "priority": 1},
        {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    ]
