"""A request's settings, shared out among a model's stages."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from omnistage.engine import RequestError
from omnistage.engines.vllm_omni.messages import FORCED_TOKENS
from omnistage.sampling import (
    CHAT_SETTINGS,
    Count,
    Natural,
    Penalty,
    RepetitionPenalty,
    Seed,
    Share,
    Temperature,
    TopK,
    for_vllm,
)
from omnistage.spec.faults import suggest
from omnistage.spec.stage import Stage

MAX_PIXELS = 4096 * 4096
_Side = Annotated[int, Meta(ge=16, le=16_384)]
_Scale = Annotated[float, Meta(ge=0, le=1000)]


class Sampling(Struct, forbid_unknown_fields=True):
    """For any stage that samples tokens. Only the first checks them itself, and a bad one ends an engine."""

    temperature: Temperature = 0
    top_p: Share = 1
    top_k: TopK = 0
    min_p: Share = 0
    seed: Seed = 0
    max_tokens: Count = 1
    min_tokens: Natural = 0
    ignore_eos: bool = False
    repetition_penalty: RepetitionPenalty = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    stop_token_ids: list[Natural] = []
    detokenize: bool = True
    """vLLM-Omni's clients send it. The model's pipeline decides it."""


class Writing(Sampling, forbid_unknown_fields=True):
    """For the stage that writes text."""

    stop: str | list[str] = ""
    routed_experts_prompt_start: Natural = 0


class Diffusion(Struct, forbid_unknown_fields=True):
    seed: Seed = 0
    height: _Side = 16
    width: _Side = 16
    num_outputs_per_prompt: Annotated[int, Meta(ge=1, le=10)] = 1
    num_inference_steps: Annotated[int, Meta(ge=1, le=1000)] = 1
    guidance_scale: _Scale = 0
    true_cfg_scale: _Scale = 0
    guidance_scale_2: _Scale = 0
    strength: Share = 0
    num_frames: Annotated[int, Meta(ge=1, le=10_000)] = 1


VOICE = ("voice", "speed", "instructions", "language")
SPEECH = (
    *("task_type", "ref_audio", "ref_text", "x_vector_only_mode", "speaker_embedding"),
    *("max_new_tokens", "initial_codec_chunk_frames", "non_streaming_mode"),
)
"""What a speech model takes besides."""
ANSWER = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"),
    *("logprobs", "top_logprobs", "logit_bias", "skip_special_tokens", "chat_template_kwargs"),
)
"""Those of a chat that shape what the model writes."""
Route = Literal["text", "speech", "sound", "image", "video", "session"]
_FOR_PROMPT: Mapping[Route, tuple[str, ...]] = {
    "text": (*VOICE, *ANSWER, "mm_processor_kwargs"),
    "speech": (*VOICE, *SPEECH),
    "sound": ("negative_prompt", "audio_length", "audio_start", "speed"),
    "image": ("negative_prompt",),
    "video": ("negative_prompt", "seconds", "fps", "boundary_ratio", "flow_shift", "generate_sound"),
    "session": (),
}
_FOR_ANY_PROMPT = {name for names in _FOR_PROMPT.values() for name in names}
ALL_SETTINGS = {*_FOR_ANY_PROMPT, *Writing.__struct_fields__, *Diffusion.__struct_fields__}


@dataclass
class Settings:
    stages: list[dict[str, Any]]
    """Sampling, by stage id."""
    prompt: dict[str, Any]
    """Those that go into the prompt, such as the voice."""
    forced: Sequence[list[int]] = ()
    """By stage id: the tokens that it begins with."""

    def tune(self, chosen: list[Any]) -> list[Any]:
        """`chosen` is vLLM-Omni's sampling parameters for each stage."""
        tuned = [copy.deepcopy(each) for each in chosen]
        for params, settings, forced in zip_longest(tuned, self.stages, self.forced):
            if forced:
                params.extra_args = (params.extra_args or {}) | {FORCED_TOKENS: forced}
            for name, value in settings.items():
                setattr(params, name, value)
            if settings and isinstance(params, Struct):
                vars(params).pop("sampling_type", None)
                params.__post_init__()  # type: ignore[attr-defined]
        return tuned


def share_out(
    params: Mapping[str, Any],
    members: Sequence[Stage],
    takes: Sequence[type[Struct]],
    route: Route,
    chat: bool,
) -> Settings:
    """`takes` is each member's kind of settings."""
    general = {name: value for name, value in params.items() if value is not None}
    listed, named = general.pop("sampling_params_list", []), general.pop("stage_params", {})
    names = [member.name for member in members]
    if not isinstance(listed, list) or len(listed) > len(names):
        message = f"sampling_params_list has an object for each of the stages {', '.join(names)}"
        raise RequestError(message, param="sampling_params_list")
    if not isinstance(named, dict) or not all(isinstance(each, dict) for each in named.values()):
        raise RequestError("stage_params has an object for each stage that it names", param="stage_params")
    for name in named.keys() - set(names):
        raise RequestError(f"unknown stage {name!r:.70}; {suggest(name[:70], names)}", param="stage_params")
    for_prompt = _FOR_PROMPT[route]
    settings = Settings([], {})
    main = 0 if route in ("text", "speech", "session") else takes.index(Diffusion)
    if route == "speech" and chat:  # these are for the language model whose answer it speaks
        general = {name: value for name, value in general.items() if name not in CHAT_SETTINGS}
    shared = {name: general.pop(name) for name in for_prompt if name in general}
    asked: dict[str, Any] = {}
    for place, (member, kind) in enumerate(zip(members, takes, strict=True)):
        own = listed[place] if place < len(listed) else {}
        if not isinstance(own, dict):
            raise RequestError("sampling_params_list holds objects", param="sampling_params_list")
        own = own | named.get(member.name, {})
        settings.prompt |= {name: member.params[name] for name in for_prompt if name in member.params}
        asked |= {name: own.pop(name) for name in for_prompt if name in own}
        defaults = {k: v for k, v in member.params.items() if k not in _FOR_ANY_PROMPT}
        layers = (defaults, general if place == main else {}, own)
        merged = {name: value for layer in layers for name, value in _spelled_out(layer, kind).items()}
        settings.stages.append(_checked(merged, kind, member.name))
    settings.prompt |= shared | asked
    return settings


def _spelled_out(layer: Mapping[str, Any], kind: type[Struct]) -> dict[str, Any]:
    settings = {name: value for name, value in layer.items() if value is not None}
    if kind is Diffusion:
        if "n" in settings:
            settings["num_outputs_per_prompt"] = settings.pop("n")
        if (size := settings.pop("size", "auto")) != "auto":
            width, _, height = str(size).partition("x")
            if not (width.isdecimal() and height.isdecimal() and len(width + height) < 12):
                raise RequestError("size is WIDTHxHEIGHT, such as 1024x1024", param="size")
            settings |= {"width": int(width), "height": int(height)}
    return settings


def _checked(settings: dict[str, Any], kind: type[Struct], stage: str) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        if name not in kind.__struct_fields__:
            known = ", ".join(sorted(kind.__struct_fields__))
            message = f"{name:.70} is not a setting of stage {stage!r}, which takes {known}"
            raise RequestError(message, param=name[:70], code="unsupported_parameter")
        try:
            checked[name] = getattr(msgspec.convert({name: value}, kind), name)
        except msgspec.ValidationError as error:
            raise RequestError(f"stage {stage!r}: {error}", param=name) from None
    if checked.get("width", 1) * checked.get("height", 1) > MAX_PIXELS:
        raise RequestError(f"an image has at most {MAX_PIXELS} pixels", param="size")
    checked.pop("detokenize", None)
    return for_vllm(checked)
