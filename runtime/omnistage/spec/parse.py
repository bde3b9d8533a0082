"""From a decoded object to a pipeline, or to every fault in it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from omnistage.spec.base import MAX_STAGES, NAME_PATTERN
from omnistage.spec.faults import Fault, InvalidPipeline, Path, suggest
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.rules.graph import shape_faults, type_faults

_EXPECTED = {
    "model_type": "a mapping",
    "dict_type": "a mapping",
    "list_type": "a list",
    "string_type": "a string (put it in quotes)",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
}
# These hold the user's own JSON, in which null is a value.
_FREE_FORM = {"args", "options", "params", "podTemplate"}


def parse_pipeline(document: Any) -> OmniPipeline:
    """Raises `InvalidPipeline`."""
    document = _without_nulls(document)
    spec = document.get("spec") if isinstance(document, dict) else None
    stages = spec.get("stages") if isinstance(spec, dict) else None
    stages = stages if isinstance(stages, list) else []
    faults = list(shape_faults(stages)) if len(stages) <= MAX_STAGES else []
    try:
        pipeline = OmniPipeline.model_validate(document)
    except ValidationError as error:
        faults += _field_faults(error)
    else:
        faults = faults or list(type_faults(pipeline))
        if not faults:
            return pipeline
    raise InvalidPipeline([replace(fault, stage=stage_at(fault.path, stages)) for fault in faults])


def _without_nulls(value: Any) -> Any:
    """A field left empty is unset, as it is for the API server."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key in _FREE_FORM else _without_nulls(item) for key, item in kept}
    return value


def _field_faults(error: ValidationError) -> Iterator[Fault]:
    seen: set[Path] = set()
    for detail in error.errors():
        path, message = detail["loc"], _message(detail)
        if len(path) > 3 and path[-3] in ("requests", "limits"):  # one error for each half of the union
            path, message = path[:-1], f"{detail['input']!r} is no quantity, such as 2, 500m or 4Gi"
        elif len(path) > 3 and path[-3] in ("rollout", "disruptionBudget"):
            path, message = path[:-1], "must be a number of pods or a percentage, such as 1 or 25%"
        if path not in seen:
            seen.add(path)
            yield Fault(path, message)


def _message(detail: ErrorDetails) -> str:
    kind, given = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"unknown field; {suggest(str(detail['loc'][-1]), _fields_at(detail['loc'][:-1]))}"
    if kind == "missing":
        return "this field is required"
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind]}, not {given!r:.60}"
    if kind == "string_pattern_mismatch" and detail["loc"][-1] == "class":
        return f"must be module:Class, not {given!r:.60}"
    if kind == "string_pattern_mismatch" and detail["ctx"]["pattern"] == NAME_PATTERN:
        return f"{given!r:.70} is no valid name: use lower-case letters, digits and '-'"
    if kind == "string_pattern_mismatch" and detail["loc"] == ("metadata", "name"):
        return f"{given!r:.70} is no valid name: use lower-case letters, digits, '-' and '.'"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return message if kind == "value_error" else f"{message} (got {given!r:.60})"


def _fields_at(path: Path) -> list[str]:
    model: type[BaseModel] = OmniPipeline
    for step in path:
        for field in model.model_fields.values():
            if field.alias == step:
                model = next(_models_in(field.annotation), model)
                break
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def stage_at(path: Path, stages: list[Any]) -> str | None:
    if path[:2] == ("spec", "stages") and len(path) > 2 and isinstance(path[2], int):
        stage = stages[path[2]]
        if isinstance(stage, dict) and isinstance(name := stage.get("name"), str):
            return name
    return None
