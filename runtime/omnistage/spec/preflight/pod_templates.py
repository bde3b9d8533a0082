"""A `podTemplate`, and an `env`'s sources, against the fields of Kubernetes' own types."""

import json
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from omnistage.spec.faults import Fault, Path, suggest
from omnistage.spec.fields.pods import PodFields

_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "a string (put it in quotes)"),
    "int": ((int,), "a whole number"),
    "bool": ((bool,), "true or false"),
}


@cache
def _types() -> dict[str, dict[str, str]]:
    """A field has a scalar's name, a type's or `any`, after `[]` for a list of it or `{}` for a map."""
    types: dict[str, dict[str, str]] = json.loads(files(__package__).joinpath("pod_fields.json").read_bytes())
    return types


def template_faults(
    fields: PodFields, at: Path, ours: str, defaults: PodFields | None = None
) -> Iterator[Fault]:
    for place, variable in enumerate(getattr(fields, "env", ())):
        yield from _faults(variable.value_from, "EnvVarSource", (*at, "env", place, "valueFrom"))
    at = (*at, "podTemplate")
    if faults := list(_faults(fields.pod_template, "PodTemplateSpec", at)):
        yield from faults
        return
    known = [ours, *(each.get("name") for each in _containers(defaults) if each)]
    for place, container in enumerate(_containers(fields)):
        if not container or (container.get("name") not in known and not container.get("image")):
            message = f"ours is named {ours!r}, and any other container needs an `image`"
            yield Fault((*at, "spec", "containers", place), message)


def _containers(fields: PodFields | None) -> list[Any]:
    spec = ((fields and fields.pod_template) or {}).get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    return [each for each in containers if isinstance(each, dict)] if isinstance(containers, list) else []


def _faults(value: Any, type_: str, at: Path) -> Iterator[Fault]:
    if value is None or type_ == "any":
        return
    kinds, name = _SCALARS.get(type_) or (
        ((list,), "a list") if type_[:2] == "[]" else ((dict,), "a mapping")
    )
    if type(value) not in kinds:
        yield Fault(at, f"must be {name}, not {value!r:.60}")
    elif type_[:2] in ("[]", "{}"):
        for step, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _faults(item, type_[2:], (*at, step))
    elif known := _types().get(type_):
        for key, item in value.items():
            if key in known:
                yield from _faults(item, known[key], (*at, key))
            else:
                yield Fault((*at, key), f"a {type_} has no such field; {suggest(key, known)}")
