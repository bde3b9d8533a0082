"""A field that we lack is refused if OpenAI or vLLM defines it, since its sender counts on it.

Any other is a chat front end's own, and is ignored and named in a header.
"""

from collections.abc import Collection
from functools import cache
from typing import Any, get_args
from urllib.parse import quote

from aiohttp import web
from msgspec import Struct, structs

from omnistage.gateway.pipeline import PIPELINE
from omnistage.gateway.server.bodies import Body, parse

HEADER = "x-ignored-parameters"
IGNORED = web.RequestKey("ignored", str)
_MOST_NAMED, _LONGEST_NAME = 16, 64

_VLLM = """add_special_tokens allowed_token_ids ec_transfer_params kv_transfer_params length_penalty
    logprob_token_ids media_io_kwargs repetition_detection
    return_token_offsets return_tokens_as_token_ids thinking_token_budget
    truncation_side use_beam_search vllm_xargs watermarking"""
# tests/gateway/openai/test_unknown_fields.py holds these against the installed packages.
REFUSED = {
    body: frozenset(names.split())
    for body, names in {
        "ChatBody": f"""{_VLLM} best_of chat_template documents function_call functions moderation prediction
            return_assistant_tokens_mask return_prompt_text verbosity web_search_options""",
        "CompletionBody": f"{_VLLM} prompt_embeds suffix",
        "ResponseBody": """access_programs background_options context_management conversation
            ec_transfer_params enable_response_messages image kv_transfer_params max_tool_calls
            media_io_kwargs moderation previous_input_messages previous_response_id prompt storage_routing
            vllm_xargs watermarking""",
        "EmbeddingBody": """cache_salt embed_dtype endianness messages mm_processor_kwargs padding request_id
            truncation_side use_activation""",
        "TokenizeBody": "chat_template media_io_kwargs mm_processor_kwargs",
        "SpeechBody": "ambient_sound duration_seconds ref_audio_2 word_timestamps",
        **dict.fromkeys(("SpeechBatchBody", "SpeechConfig"), "ambient_sound duration_seconds ref_audio_2"),
        "ImageBody": """bot_task complexity extra_params flow_shift frame_count frame_duration_ms
            generator_device layers lora partial_images return_stage_metrics style svg system_prompt
            use_system_prompt vae_use_slicing vae_use_tiling""",
        "ImageEditBody": """bot_task generator_device input_fidelity layers lora mask mask_image
            partial_images reference_image resolution return_stage_metrics sys_type system_prompt""",
        "VideoBody": """aspect_ratio audio_reference enable_frame_interpolation extra_params
            frame_interpolation_exp frame_interpolation_model_path frame_interpolation_scale image_reference
            input_reference lora num_outputs_per_prompt quality return_stage_metrics short_edge sound_duration
            start_time_seconds video_params video_reference""",
        "TranscriptionBody": """hotwords include include_stop_str_in_output keywords known_speaker_names
            known_speaker_references languages length_penalty n to_language use_beam_search vllm_xargs""",
    }.items()
}


def parse_body(
    request: web.Request, fields: dict[str, Any], shape: type[Body], *, from_form: bool = False
) -> Body:
    ignored: list[str] = []
    if not request.app[PIPELINE].config.strict_parameters:
        fields = _known(fields, shape, REFUSED.get(shape.__name__, ()), "", ignored)
    if ignored:
        names = [quote(name[:_LONGEST_NAME], safe="") for name in ignored[:_MOST_NAMED]]
        request[IGNORED] = ", ".join(names + ["..."] * (len(ignored) > _MOST_NAMED))
    return parse(fields, shape, from_form=from_form)


def _known(
    fields: dict[str, Any], shape: type[Struct], refused: Collection[str], path: str, ignored: list[str]
) -> dict[str, Any]:
    known, ours = {}, _fields_of(shape)
    for name, value in fields.items():
        if (inner := ours.get(name)) and isinstance(value, dict):
            known[name] = _known(value, inner, (), f"{path}{name}.", ignored)
        elif name in ours or name.partition("[")[0] in refused:  # a form spells an object as `name[key]`
            known[name] = value
        elif value is not None:
            ignored.append(path + name)
    return known


@cache
def _fields_of(shape: type[Struct]) -> dict[str, type[Struct] | None]:
    """Each with its own shape, if it has one."""
    return {
        field.encode_name: next(
            (each for each in (field.type, *get_args(field.type)) if hasattr(each, "__struct_fields__")), None
        )
        for field in structs.fields(shape)
    }
