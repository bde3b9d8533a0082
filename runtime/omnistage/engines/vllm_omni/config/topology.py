"""A model's stages and their default settings, as vLLM-Omni has them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_omni.config.config_factory import StageConfigFactory
from vllm_omni.config.pipeline_registry import OMNI_PIPELINES, resolve_pipeline_config
from vllm_omni.config.resolver import _resolve_generic_diffusion_model_class
from vllm_omni.config.stage_config import (
    _DEEP_MERGE_KEYS,
    _DEPLOY_DIR,
    PIPELINE_WIDE_ENGINE_FIELDS,
    resolve_deploy_yaml,
)
from vllm_omni.diffusion.io_support import get_diffusion_output_type

from omnistage.engines.vllm.faults import SetupError
from omnistage.engines.vllm_omni.config.rules import PERSONAPLEX
from omnistage.engines.vllm_omni.plugins import make_personaplex_importable
from omnistage.spec.faults import suggest

DIFFUSION = "diffusion"
"""The one stage of a diffusion model that has no pipeline of its own."""
SERVED = ("text", "audio", "image", "video")


def _with_our_plugin(pipeline: Any) -> Any:
    make_personaplex_importable()
    talker, *others = pipeline.stages
    return replace(
        pipeline,
        duplex_plugin="omnistage.engines.vllm_omni.orchestrator.personaplex.PersonaPlexPlugin",
        stages=(replace(talker, final_output=True, final_output_type="text"), *others),
    )


OMNI_PIPELINES[PERSONAPLEX] = _with_our_plugin(OMNI_PIPELINES[PERSONAPLEX])


@dataclass(frozen=True)
class Part:
    name: str
    output: str | None
    is_diffusion: bool


@dataclass(frozen=True)
class Topology:
    parts: list[Part]
    """By stage id."""
    pipeline: Any = None
    """vLLM-Omni's `PipelineConfig`, if it has one for the model."""

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def name(self) -> str:
        return str(self.pipeline.model_type) if self.pipeline else DIFFUSION

    @property
    def outputs(self) -> set[str]:
        return {part.output for part in self.parts if part.output}

    @property
    def speakers(self) -> list[int]:
        """The stages that work only for speech, up to the one that gives it."""
        outputs = [part.output for part in self.parts]
        if "audio" not in outputs or any(part.is_diffusion for part in self.parts):
            return []
        return list(range(outputs.index("text") + 1 if "text" in outputs else 0, outputs.index("audio") + 1))

    @property
    def has_sessions(self) -> bool:
        return bool(self.pipeline and self.pipeline.duplex_plugin)

    def defaults(self, file: Path | None = None, platform: str | None = None) -> dict[str, Any]:
        """A deploy file, vLLM-Omni's own by default, with an entry for each stage that holds all its own.

        The platform's section is laid over the entries here. vLLM-Omni would do that last, over the user's.
        """
        if file is None and self.pipeline and self.pipeline.default_deploy_config_name:
            file = _DEPLOY_DIR / self.pipeline.default_deploy_config_name
        deploy: dict[str, Any] = resolve_deploy_yaml(file) if file else {}
        wide = {key: deploy.pop(key) for key in PIPELINE_WIDE_ENGINE_FIELDS if key in deploy}
        if "active_stream_window" in wide:
            deploy["active_stream_window"] = wide.pop("active_stream_window")
        given = {stage["stage_id"]: _flat(stage) for stage in deploy.get("stages") or []}
        for number in (
            given.keys() - range(len(self.parts)) if file and _DEPLOY_DIR not in file.parents else ()
        ):
            raise SetupError(f"{file} has a stage {number}, and the model has only {' -> '.join(self.names)}")
        deploy["stages"] = [{"stage_id": i} | wide | given.get(i, {}) for i in range(len(self.parts))]
        section = (deploy.pop("platforms", None) or {}).get(platform) or {}
        if "model_runner" in section:
            deploy["model_runner"] = section["model_runner"]
        overlays = {stage["stage_id"]: _flat(stage) for stage in section.get("stages") or []}
        for entry in deploy["stages"]:
            for key, value in overlays.get(entry["stage_id"], {}).items():
                joins = key in (*_DEEP_MERGE_KEYS, "env") and isinstance(value, dict)
                entry[key] = (entry.get(key) or {}) | value if joins else value
        return deploy

    def obstacle(self) -> str | None:
        """Why omnistage cannot serve it."""
        outputs = [part.output for part in self.parts if part.output]
        if not any(output in SERVED for output in outputs):
            return f"its output is {' and '.join(outputs) or 'nothing'}, for which the gateway has no route"
        if len(set(self.names)) < len(self.names):
            return "two of its stages have one name"
        return None


def topology_of(model: str, pipeline: str | None, trust_remote_code: bool) -> Topology:
    if pipeline is None:
        config = StageConfigFactory.get_pipeline_config(model=model, trust_remote_code=trust_remote_code)
    elif pipeline in OMNI_PIPELINES:
        config = resolve_pipeline_config(pipeline, StageConfigFactory.get_hf_config(model, trust_remote_code))
    else:
        raise SetupError(f"vLLM-Omni has no pipeline {pipeline!r}; {suggest(pipeline, OMNI_PIPELINES)}")
    if config is not None:
        topology = of_pipeline(config)
    else:
        known, name = _resolve_generic_diffusion_model_class(model, {})
        if not known:
            raise SetupError(
                f"vLLM-Omni has no pipeline for the model {model!r}: see docs/omni-models.md for those that "
                "it has, or serve a plain language model with a `vllm` stage"
                + ("" if trust_remote_code else ". One that brings its own code needs `trust-remote-code`")
            )
        topology = Topology([Part(DIFFUSION, get_diffusion_output_type(name), True)])
    if obstacle := topology.obstacle():
        raise SetupError(f"omnistage cannot serve {model!r}: {obstacle}")
    return topology


def pipeline_in(file: Path) -> str | None:
    """The pipeline that a deploy file asks for, if it names one."""
    content = resolve_deploy_yaml(file)
    if not content.keys() & {"stages", "pipeline", "async_chunk"}:
        raise ValueError("it has no `stages`")
    name: str | None = content.get("pipeline")
    return name


def of_pipeline(config: Any) -> Topology:
    parts = [
        Part(
            stage.model_stage,
            stage.final_output_type if stage.final_output else None,
            stage.execution_type == DIFFUSION,
        )
        for stage in config.stages
    ]
    return Topology(parts, config)


def _flat(stage: dict[str, Any]) -> dict[str, Any]:
    nested = ("runtime", "engine_extras", "engine_args")
    flat = {key: value for key, value in stage.items() if key not in nested}
    for key in nested:
        flat |= stage.get(key) or {}
    return flat
