"""The rules that span fields and stages."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from omnistage.spec.base import REQUEST, RESERVED_NAMES, SINK_OUTPUTS
from omnistage.spec.faults import Fault, Path, suggest
from omnistage.spec.graph import OUTPUT_KIND, ROLES, ROUTE_KINDS, helped_by, is_only_called
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.rules.pods import pod_faults
from omnistage.spec.stage import CALLERS, ENGINES


def _at(index: int, *steps: str | int) -> Path:
    return ("spec", "stages", index, *steps)


def shape_faults(stages: list[Any]) -> Iterator[Fault]:
    """Works on the stages as they were written, so that a bad field elsewhere hides none of these."""
    written = {index: stage for index, stage in enumerate(stages) if isinstance(stage, dict)}
    named: dict[str, int] = {}
    outputs: dict[str, Any] = {}
    for index, stage in written.items():
        name, output = stage.get("name"), stage.get("output")
        if name in RESERVED_NAMES:
            yield Fault(_at(index, "name"), f"{name!r} is reserved; give the stage another name")
        elif isinstance(name, str) and named.setdefault(name, index) != index:
            yield Fault(
                _at(index, "name"), f"duplicate name: stages[{named[name]}] is {name!r} too; rename one"
            )
        engines = [engine for engine in ENGINES if stage.get(engine) is not None]
        if not engines:
            yield Fault(_at(index), f"no engine; set one of {', '.join(ENGINES)}")
        elif len(engines) > 1:
            yield Fault(_at(index, engines[1]), f"a stage has one engine, not {' and '.join(engines)}")
        if isinstance(output, str) and output not in SINK_OUTPUTS:
            if output in outputs:
                message = (
                    f"stage {outputs[output]!r} is already the {output} output; join the two in one stage"
                )
                yield Fault(_at(index, "output"), message)
            outputs.setdefault(output, name)
    if written and not any(stage.get("output") for stage in written.values()):
        yield Fault(_at(max(written)), "no stage has an `output`; set it on those that answer the client")
    yield from _edge_faults(written, named)


def _edge_faults(written: dict[int, dict[str, Any]], named: dict[str, int]) -> Iterator[Fault]:
    edges: dict[str, list[str]] = {name: [] for name in named}
    for index, stage in written.items():
        name = stage.get("name")
        for field, noun, known in (("inputs", "input", {REQUEST, *named}), ("calls", "stage", set(named))):
            listed = stage.get(field)
            for place, source in enumerate(listed if isinstance(listed, list) else []):
                if not isinstance(source, str):
                    continue
                if source not in known:
                    hint = suggest(source, known - {str(name)})
                    yield Fault(_at(index, field, place), f"unknown {noun} {source!r}; {hint}")
                elif source in stage[field][:place]:
                    yield Fault(_at(index, field, place), f"{source!r} is listed twice")
                elif isinstance(name, str) and named.get(name) == index:
                    edges[name].append(source)
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        cycle = error.args[1]
        what = "inputs and calls" if any(written[named[name]].get("calls") for name in cycle) else "inputs"
        field = "inputs" if written[named[cycle[0]]].get("inputs") else "calls"
        yield Fault(_at(named[cycle[0]], field), f"the {what} form a cycle: {' -> '.join(cycle)}")


def type_faults(pipeline: OmniPipeline) -> Iterator[Fault]:
    """What a well-formed graph can still get wrong: stages that could never run or be heard."""
    yield from pod_faults(pipeline)
    yield from (fault for source in ENGINES.values() for fault in source.faults(pipeline))
    faults = [fault for source in ENGINES.values() for fault in source.member_faults(pipeline)]
    if faults := [*faults, *_call_faults(pipeline)]:
        yield from faults
        return
    graph = pipeline.graph
    place = {stage.name: index for index, stage in enumerate(pipeline.stages)}
    ends = [node.name for node in (*graph.outputs.values(), *graph.sinks)]
    # A lone transcriber or voice may have no reader. Its route then tells the client what the file lacks.
    for alike in ([n for n in graph.nodes if n.role == role] for role in ("speech", "transcription")):
        ends += [node.name for node in alike if len(alike) == 1]
    ends += [node.name for node in graph.nodes if node.role == "custom" and node.transcribes]
    for route, (takes, gives) in ROUTE_KINDS.items():
        if not (span := getattr(pipeline.spec.routes, route)):
            continue
        ends.append(span.to)
        path = ("spec", "routes", route)
        unknown = {end: name for end, name in (("from", span.from_), ("to", span.to)) if name not in place}
        for end, name in unknown.items():
            yield Fault((*path, end), f"unknown stage {name!r}; {suggest(name, place)}")
        if unknown:
            continue
        if not graph.between(span):
            yield Fault(path, f"stage {span.to!r} does not read {span.from_!r}, directly or not")
        if takes not in graph.by_name[graph.node_of(span.from_)].accepts:
            yield Fault((*path, "from"), f"stage {span.from_!r} does not accept {takes}")
        if gives not in graph.by_name[graph.node_of(span.to)].produces:
            yield Fault((*path, "to"), f"stage {span.to!r} yields no {gives}")

    heard = {node.name for node in graph.upstream(ends)}
    heard.update(graph.called_by(heard))
    for node in graph.nodes:
        index = place[next(iter(node.members), node.name)]
        if extra := set(node.accepts) - set(ROLES[node.role][1]):
            yield Fault(_at(index, "accepts"), f"this engine cannot take {', '.join(sorted(extra))}")
        for output in node.outputs:
            if output in OUTPUT_KIND and OUTPUT_KIND[output] not in node.produces:
                yields = "text" if "text" in node.produces else node.produces[-1]
                yield Fault(_at(index, "output"), f"this engine yields {yields}, not {output}")
            elif output == "embedding" and node.role not in ("embedding", "custom"):
                yield Fault(_at(index, "output"), "this stage makes no embeddings; set `task: embedding`")
        for name in {*node.adapters} & {*(pipeline.spec.served_model_names or [pipeline.name])}:
            yield Fault(_at(index), f"{name!r} names both the pipeline and an adapter; rename the adapter")
        if node.name not in heard:
            yield Fault(
                _at(index),
                "nothing reads this stage; list it in `inputs`, or give it an `output`, which may be `none`",
            )


def _call_faults(pipeline: OmniPipeline) -> Iterator[Fault]:
    stages = pipeline.spec.stages
    for index, stage in enumerate(stages):
        if stage.calls and not stage.source.can_call:
            yield Fault(_at(index, "calls"), f"only a {CALLERS} stage can call others; use `inputs`")
        parts = helped_by(stage, stages)
        outsiders = [each for each in stages if each not in (*parts, *stage.source.members(stages))]
        is_called = any(stage.name in caller.calls for caller in stages)
        if is_called and stage.is_conductor:
            yield Fault(_at(index), "a conductor cannot be called; call one of its model's stages")
        elif is_called and stage.source.is_helper:
            yield Fault(_at(index), "it only helps a `decode` stage; call that one, and both run")
        elif is_only_called(stage, stages) and any(
            part.output or any(part.name in reader.inputs for reader in outsiders) for part in parts
        ):
            message = "it runs only when it is called, so only its caller can read it; or give it `inputs`"
            yield Fault(_at(index), message)
