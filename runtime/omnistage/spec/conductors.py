"""To the gateway, a vLLM-Omni model is one node: its conductor, which places work on the model's stages."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from omnistage.spec.omni import CONDUCTOR
from omnistage.spec.stage import Stage

_INHERITED = ("env", "podTemplate", "drainSeconds")
"""The conductor reads the model's files too, so it needs the same token and volumes. It gets no GPU."""


def members_of(model: str, stages: Sequence[Stage]) -> list[Stage]:
    """Each after the one that it reads."""
    members = [s for s in stages if s.vllm_omni and s.vllm_omni.model == model and not s.is_conductor]
    ordered: list[Stage] = []
    while members:
        waiting = {stage.name for stage in members}
        ordered.append(next((stage for stage in members if not waiting & set(stage.inputs)), members[0]))
        members.remove(ordered[-1])
    return ordered


def with_conductors(stages: list[Stage], defaults: dict[str, Any]) -> list[Stage]:
    """A user who wants to size a conductor writes it out, as a stage with `vllmOmni.stage: conductor`."""
    stages = stages.copy()
    for model in dict.fromkeys(stage.vllm_omni.model for stage in stages if stage.vllm_omni):
        members = members_of(model, stages)
        if not members or any(s.is_conductor and s.vllm_omni and s.vllm_omni.model == model for s in stages):
            continue
        names = (CONDUCTOR if number == 1 else f"{CONDUCTOR}-{number}" for number in count(1))
        name = next(name for name in names if all(stage.name != name for stage in stages))
        fields = {key: value for key, value in defaults.items() if key in _INHERITED}
        source = {"model": model, "stage": CONDUCTOR}
        stages.append(Stage.model_validate(fields | {"name": name, "vllmOmni": source}))
    return stages
