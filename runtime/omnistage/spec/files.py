"""Reads pipelines from YAML, keeping the line of every field."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import yaml

from omnistage.spec.base import API_VERSION, GROUP, KIND
from omnistage.spec.faults import Fault, InvalidPipeline, Path
from omnistage.spec.parse import parse_pipeline, stage_at
from omnistage.spec.pipeline import OmniPipeline

MAX_FILE_BYTES = 8 << 20
_MAX_VALUES = 200_000  # once anchors are expanded
_MAX_DEPTH = 64
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as kubectl does. PyYAML alone wants a dot and a signed exponent."""


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}$"), list("-+.0123456789")
)


def read_pipelines(content: bytes | str) -> list[OmniPipeline]:
    """Every OmniPipeline in a file; other kinds are passed over. Raises `InvalidPipeline`, with lines."""
    pipelines: list[OmniPipeline] = []
    faults: list[Fault] = []
    for document, lines in _documents(content):
        if not _is_ours(document):
            continue
        try:
            pipeline = parse_pipeline(document)
        except InvalidPipeline as error:
            faults += [replace(fault, line=_line_of(fault.path, lines)) for fault in error.faults]
            continue
        if any(
            (p.name, p.metadata.namespace) == (pipeline.name, pipeline.metadata.namespace) for p in pipelines
        ):
            path = ("metadata", "name")
            faults.append(
                Fault(path, f"the file has two pipelines named {pipeline.name!r}", line=lines[path])
            )
        pipelines.append(pipeline)
    if not pipelines and not faults:
        faults.append(Fault((), f"no document has `apiVersion: {API_VERSION}` and `kind: {KIND}`", line=1))
    if faults:
        raise InvalidPipeline(sorted(faults, key=lambda fault: fault.line or 0))
    return pipelines


def locate(content: bytes | str, pipeline: OmniPipeline, faults: Iterable[Fault]) -> list[Fault]:
    """With their stages and lines, and in the file's order."""
    wanted = {"name": pipeline.name, "namespace": pipeline.metadata.namespace}
    document, lines = next(
        (document, lines)
        for document, lines in _documents(content)
        if _is_ours(document) and {key: document["metadata"].get(key) for key in wanted} == wanted
    )
    stages = document["spec"]["stages"]
    located = (replace(f, stage=stage_at(f.path, stages), line=_line_of(f.path, lines)) for f in faults)
    return sorted(dict.fromkeys(located), key=lambda fault: fault.line or 0)


def objects_in(content: bytes | str, kind: str, namespace: str | None) -> dict[str, Any]:
    """By name, those that the operator would find in this namespace."""
    found = {}
    for document, _ in _documents(content):
        match document:
            case {"metadata": {"name": str(name), **rest}} if document.get("kind") == kind:
                if namespace is None or rest.get("namespace") in (None, namespace):
                    found[name] = document
    return found


def _is_ours(document: Any) -> bool:
    """Either field is enough, so that a slip in the other is reported and not passed over."""
    if not isinstance(document, dict):
        return False
    return document.get("kind") == KIND or str(document.get("apiVersion")).startswith(f"{GROUP}/")


def _line_of(path: Path, lines: dict[Path, int]) -> int:
    while path not in lines:
        spelt = (*path[:-1], str(path[-1]).replace("-", "_"))  # a flag, as it may be written
        path = spelt if spelt in lines else path[:-1]
    return lines[path]


def _documents(content: bytes | str) -> Iterator[tuple[Any, dict[Path, int]]]:
    if len(content) > MAX_FILE_BYTES:
        raise InvalidPipeline([Fault((), f"the file is larger than {MAX_FILE_BYTES >> 20} MiB", line=1)])
    try:
        for node in yaml.compose_all(content, Loader=_Loader):
            reader = _Reader()
            document = reader.read(node, (), node)
            is_list = isinstance(document, dict) and document.get("kind") == "List"
            if is_list and isinstance(document.get("items"), list):
                for index, item in enumerate(document["items"]):
                    yield item, {p[2:]: line for p, line in reader.lines.items() if p[:2] == ("items", index)}
            else:
                yield document, reader.lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidPipeline([Fault((), f"not valid YAML: {error.problem}", line=line)]) from None
    except yaml.YAMLError as error:
        message = f"not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}"
        raise InvalidPipeline([Fault((), message, line=1)]) from None
    except RecursionError:
        raise InvalidPipeline([Fault((), "the file is nested too deeply", line=1)]) from None


class _Reader:
    """Turns YAML's nodes into the JSON that kubectl would send."""

    def __init__(self) -> None:
        self.lines: dict[Path, int] = {}
        self._scalars = yaml.constructor.SafeConstructor()

    def read(self, node: yaml.Node, path: Path, start: yaml.Node) -> Any:
        self.lines[path] = start.start_mark.line + 1
        if len(self.lines) > _MAX_VALUES or len(path) > _MAX_DEPTH:
            raise _fault(node, "the document is too large or too deep, with its anchors expanded")
        if isinstance(node, yaml.MappingNode):
            fields = self._fields(node)
            return {name: self.read(value, (*path, name), key) for name, (key, value) in fields.items()}
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*path, index), item) for index, item in enumerate(node.value)]
        if node.tag in (f"{_TAG}timestamp", f"{_TAG}binary", f"{_TAG}value"):  # JSON has no such types
            return node.value
        try:
            return self._scalars.construct_object(node)
        except (ValueError, KeyError):
            raise _fault(node, f"{node.value!r:.60} is not what its tag says") from None

    def _fields(self, node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _fault(key, "`<<` takes a mapping or a list of mappings")
                    merged = self._fields(source) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be a plain name")
            elif key.value in own:
                raise _fault(key, f"the field {key.value!r} is set twice; keep one")
            else:
                own[key.value] = (key, value)
        # Settle the node, so that an anchor merged many times over is expanded once.
        fields = merged | own
        node.value = list(fields.values())
        return fields


def _fault(node: yaml.Node, message: str) -> InvalidPipeline:
    return InvalidPipeline([Fault((), message, line=node.start_mark.line + 1)])
