"""What `omnistage validate` can know of a `vllmOmni` stage, from the pinned version's pipelines."""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from omnistage.engines.vllm_omni.config.rules import CONDUCTOR_ARGS, MODEL_WIDE_ARGS, NO_TURNS, PERSONAPLEX
from omnistage.engines.vllm_omni.descriptor import VllmOmniSource
from omnistage.spec.faults import Fault, suggest
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.preflight.surroundings import Surroundings
from omnistage.spec.stage import Stage

_DIFFUSION: dict[str, Any] = {"stages": ["diffusion"], "obstacle": None}
"""A diffusion model with no pipeline of its own."""


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(files(__package__).joinpath("pipelines.json").read_bytes())
    return table


def faults(
    source: VllmOmniSource, stage: Stage, pipeline: OmniPipeline, surroundings: Surroundings
) -> Iterator[Fault]:
    if source.is_conductor:
        return
    members = source.members(pipeline.stages)
    sources = [each for each in map(VllmOmniSource.of, members) if each]
    known = _table()["settings"]
    for flag in source.args.keys() - {*MODEL_WIDE_ARGS, *CONDUCTOR_ARGS, *known}:
        hint = suggest(flag, known, "see its deploy files")
        yield Fault(
            ("vllmOmni", "args", flag), f"vLLM-Omni {_table()['version']} has no such setting; {hint}"
        )
    if (revision := source.args.get("revision")) and any(
        each.args.get("revision") != revision for each in sources
    ):
        yield Fault(("vllmOmni", "args", "revision"), "all of a model's stages must name the same")
    if source.stage == PERSONAPLEX and not source.is_duplex:
        yield Fault(("vllmOmni", "stage"), NO_TURNS)
    pipelines, named = _table()["pipelines"], source.args.get("pipeline")
    if named is not None and named not in pipelines:
        yield Fault(
            ("vllmOmni", "args", "pipeline"),
            f"unknown pipeline; {suggest(named, pipelines, 'see docs/omni-models.md')}",
        )
        return
    family = [pipelines[named]] if named else _family_of(source.model)
    candidates = family or [*pipelines.values(), _DIFFUSION]
    names = {name for each in candidates for name in each["stages"]}
    given = [each.stage for each in sources]
    if source.stage not in names:
        yield Fault(("vllmOmni", "stage"), f"the model has no such stage; {suggest(source.stage, names)}")
    elif stage is members[-1] and names.issuperset(given):
        yield from _line_faults(given, candidates)
    if stage is members[0]:
        what = (
            "can be had, and fits in memory" if family else "can be had, has these stages and fits in memory"
        )
        yield Fault(("vllmOmni", "model"), f"that {source.model!r} {what}", is_doubt=True)


def _family_of(model: str) -> list[dict[str, Any]]:
    """The pipelines that a checkpoint's name points to. Only its files say for certain."""

    def plain(name: str) -> str:
        return re.sub("[^a-z0-9]", "", name.lower())

    pipelines, name = _table()["pipelines"], plain(model.rpartition("/")[2] if model[0] != "/" else model)
    stems = {key: plain(re.sub("(_moe|_thinker_only|_single_stage|_think)+$", "", key)) for key in pipelines}
    stem = max((stem for stem in stems.values() if stem in name), key=len, default="")
    return [pipelines[key] for key in pipelines if stems[key].startswith(stem)] if len(stem) >= 5 else []


def _line_faults(given: list[str], candidates: list[dict[str, Any]]) -> Iterator[Fault]:
    at = ("vllmOmni", "stage")
    if fitting := [each for each in candidates if each["stages"] == given]:
        if all(each["obstacle"] for each in fitting):
            yield Fault(at, f"omnistage cannot serve this model: {fitting[0]['obstacle']}")
        return
    names = max(
        (each["stages"] for each in candidates), key=lambda names: (len({*names} & {*given}), -len(names))
    )
    missing = [name for name in names if name not in given]
    fault = f"no stage runs {' or '.join(missing)}" if missing else "the `inputs` are out of order"
    yield Fault(at, f"{fault}: the model's stages are {' -> '.join(names)}; `omnistage init` writes them all")
