"""The rules for vLLM-Omni stages that need no knowledge of the model. A conductor checks the rest."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from omnistage.engines.vllm.args import EXPERTS_FLAG
from omnistage.spec.base import CHAT_OUTPUTS, REQUEST
from omnistage.spec.faults import Fault, Path

if TYPE_CHECKING:
    from omnistage.engines.vllm_omni.descriptor import VllmOmniSource
    from omnistage.spec.stage import Stage

CONDUCTOR = "conductor"
CONDUCTOR_SLOTS = 1024
"""Requests wait for the members there, where it shows as their queue and not as the conductor's."""
PERSONAPLEX = "personaplex"
"""A pipeline, and its first stage."""
NO_TURNS = "PersonaPlex speaks only in sessions: write `session-mode: duplex` in every stage's `args`"
MODEL_WIDE_ARGS: dict[str, tuple[type, str]] = {
    "pipeline": (str, "the name of one of vLLM-Omni's pipelines"),
    "async-chunk": (bool, "true or false"),
    "session-mode": (str, "turn or duplex"),
    "model-runner": (str, "v1 or v2"),
    "active-stream-window": (int, "a number"),
    "connector-extra": (dict, "a map"),
}
"""All stages of a model must agree on these. Each has a type, and its name."""
CONDUCTOR_ARGS = ("tool-call-parser",)
"""Written with the first stage's, as for `vllm serve`. Only the conductor reads them."""
RESERVED_ARGS = {
    "stage-id": "`vllmOmni.stage` says which stage this is",
    "devices": "a pod uses all of its GPUs; set the stage's `gpu`",
    "num-replicas": "set the stage's `replicas`",
    "input-connectors": "omnistage connects the stages; a model's parameters go in `connector-extra`",
    "output-connectors": "omnistage connects the stages; a model's parameters go in `connector-extra`",
    "kv-transfer-config": "omnistage connects the stages itself",
}


def member_faults(stages: list["Stage"], sources: Mapping[str, "VllmOmniSource"]) -> Iterator[Fault]:
    paths: dict[str, Path] = {stage.name: ("spec", "stages", index) for index, stage in enumerate(stages)}
    seen: dict[tuple[str, str], str] = {}
    for stage in stages:
        if not (source := sources.get(stage.name)):
            continue
        at = paths[stage.name]
        if (other := seen.setdefault((source.model, source.stage), stage.name)) != stage.name:
            message = f"stage {other!r} runs {source.stage!r} already; for more of it, set its `replicas`"
            yield Fault((*at, "vllmOmni", "stage"), message)
        elif stage.is_conductor:
            yield from _conductor_faults(stage, source, at, stages)
        else:
            yield from _stage_faults(stage, at, members := source.members(stages), sources)
            if stage is members[0]:
                yield from _session_faults(source, (*at, "vllmOmni", "args", "session-mode"), stages, sources)


def _session_faults(
    source: "VllmOmniSource", at: Path, stages: list["Stage"], sources: Mapping[str, "VllmOmniSource"]
) -> Iterator[Fault]:
    if isinstance(mode := source.args.get("session-mode"), str) and mode not in ("turn", "duplex"):
        yield Fault(at, "must be turn or duplex")
    if not source.is_duplex:
        return
    for stage in stages:
        if stage.name not in sources or sources[stage.name].model != source.model:
            yield Fault(at, f"a session would go round stage {stage.name!r}: remove that, or write `turn`")
            return
    if not {"text", "audio"} <= {stage.output for stage in stages}:
        yield Fault(at, "a session gives the client text and audio, so the stages need both as an `output`")


def _conductor_faults(
    stage: "Stage", source: "VllmOmniSource", at: Path, stages: list["Stage"]
) -> Iterator[Fault]:
    if not source.members(stages):
        yield Fault((*at, "vllmOmni", "model"), "no stage runs this model, so there is nothing to conduct")
    given = {"inputs": stage.inputs != [REQUEST], "output": stage.output, "accepts": stage.accepts}
    for field in filter(given.get, given):
        yield Fault((*at, field), f"a {CONDUCTOR} has no `{field}`; set it on the model's stages")
    if source.args:
        yield Fault((*at, "vllmOmni", "args"), f"a {CONDUCTOR} has no `args`; set them on the model's stages")
    for reader in stages:
        if stage.name in reader.inputs:
            yield Fault(
                (*at, "name"), f"stage {reader.name!r} reads it; list one of the model's stages there"
            )


def _stage_faults(
    stage: "Stage", at: Path, members: list["Stage"], sources: Mapping[str, "VllmOmniSource"]
) -> Iterator[Fault]:
    args, first = sources[stage.name].args, members[0]
    for flag in args.keys() & RESERVED_ARGS:
        yield Fault((*at, "vllmOmni", "args", flag), RESERVED_ARGS[flag])
    for flag, (kind, name) in MODEL_WIDE_ARGS.items():
        if flag in args and not isinstance(args[flag], kind):
            yield Fault((*at, "vllmOmni", "args", flag), f"must be {name}")
        elif args.get(flag) != sources[first.name].args.get(flag):
            message = f"`{flag}` holds for the whole model: give it the same value as in stage {first.name!r}"
            yield Fault((*at, "vllmOmni", "args"), message)
    if stage.output not in (None, *CHAT_OUTPUTS, "video"):
        yield Fault((*at, "output"), "a vLLM-Omni model gives `text`, `audio`, `image` or `video`")
    if sources[stage.name].gives_routed_experts and (stage is not first or stage.output != "text"):
        message = "only a first stage with `output: text` gives its routed experts"
        yield Fault((*at, "vllmOmni", "args", EXPERTS_FLAG), message)
    if stage is not first:
        before = members[members.index(stage) - 1].name
        if stage.inputs != [before]:
            message = f"a model's stages form a line, and only its first reads others: write [{before}]"
            yield Fault((*at, "inputs"), message)
        if stage.accepts:
            yield Fault((*at, "accepts"), f"set it on the model's first stage, {first.name!r}")
