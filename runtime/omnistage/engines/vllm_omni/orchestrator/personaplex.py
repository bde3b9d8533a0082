"""PersonaPlex's sessions. vLLM-Omni 0.30 has the model's stages, and no plugin that joins them to a session.

The model works in lockstep: each frame of 80 ms that it hears gives one text token and one frame of speech.
"""

import asyncio
from base64 import b64decode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from sentencepiece import SentencePieceProcessor
from vllm.sampling_params import RequestOutputKind
from vllm_omni.engine.duplex import plugin
from vllm_omni.engine.duplex.config import DuplexCapabilities
from vllm_omni.engine.duplex.contracts import DuplexAppendPlan
from vllm_omni.engine.duplex.intermediate import build_duplex_append_prompt
from vllm_omni.model_executor.models.personaplex.duplex import config, data_plane, policy, stage0
from vllm_omni.model_executor.models.personaplex.duplex.input import PersonaPlexPcmAppendBuffer
from vllm_omni.protocol.duplex import convert_input_audio_with_rate

from omnistage.engines.vllm_omni.orchestrator.duplex import CONTEXT_FULL

_VOICE, _PERSONA = "personaplex_voice_prompt", "personaplex_persona"
"""The first stage reads these."""
_MAX_PERSONA_CHARACTERS = 100_000


@dataclass
class _Transcript:
    tokens: list[int] = field(default_factory=list)
    sent: int = 0


class _Frames(PersonaPlexPcmAppendBuffer):  # type: ignore[misc]
    def _decode_payload(self, payload: Any) -> bytes:
        """A far louder sample would leave NaN in an encoder, which the next session gets."""
        return np.frombuffer(super()._decode_payload(payload), "<f4").clip(-1, 1).tobytes()

    def prepare_commit(self, **options: Any) -> Any:
        """There are no turns, so a commit changes nothing, and part of a frame waits for its rest."""
        return PersonaPlexPcmAppendBuffer().prepare_commit(**options)


class _Outputs(data_plane.PersonaPlexDataPlaneSession, plugin.DuplexDataPlane):  # type: ignore[misc]
    tokenizer: Any

    def __init__(self, encode_audio: Any) -> None:
        super().__init__(encode_audio)
        self._transcripts: dict[str, _Transcript] = {}

    def project(self, result: Any, *, context: Any = None) -> Iterator[dict[str, Any]]:
        self._transcripts = {id_: each for id_, each in self._transcripts.items() if id_ in self._requests}
        for output in result.get("data_plane_outputs", ()):
            if output.stage_id:
                # It takes each waveform for all so far, and ours are only what is new.
                self._requests[output.request_id].audio_samples = 0
                yield from super().project({"data_plane_outputs": [output]}, context=context)
            elif text := self._new_text(output):
                yield {"data_plane_request_id": output.request_id, "text": text}

    def _new_text(self, output: Any) -> str:
        transcript = self._transcripts.setdefault(output.request_id, _Transcript())
        transcript.tokens += [
            id_ for id_ in output.outputs[0].token_ids if id_ not in policy.NON_TEXT_TOKEN_IDS
        ]
        text: str = self.tokenizer.decode(transcript.tokens).rstrip("\ufffd")  # which is half a character
        new, transcript.sent = text[transcript.sent :], len(text)
        return new


class PersonaPlexPlugin(plugin.DuplexModelPlugin):  # type: ignore[misc]
    plugin_id = "personaplex"
    projects_intermediate_outputs = True
    refused_events = ("conversation.item.create",)

    def __init__(self, encode_audio: Any) -> None:
        self.data_plane = _Outputs(encode_audio)
        convert_input_audio_with_rate.__kwdefaults__["target_sample_rate_hz"] = config.SAMPLE_RATE

    def capabilities(self, *, max_sessions: int) -> Any:
        return DuplexCapabilities(
            chunk_period_ms=round(1000 / config.FRAME_RATE),
            optional_input_modalities=frozenset(),
            signal_sources=["model_native"],
            target_barge_in_latency_ms=None,
            **{
                f"supports_{name}": True
                for name in (
                    "core_resumable_request",
                    "independent_io_streams",
                    "input_append",
                    "model_native_turn_policy",
                    "multi_session",
                    "realtime_endpoint",
                )
            },
            **{
                f"supports_{name}": False
                for name in (
                    "barge_in",
                    "client_commit",
                    "external_turn_signal",
                    "reencode_context",
                    "replace_latest_chunk",
                    "turn_commit_only",
                )
            },
        )

    def create_session_state(self) -> Any:
        return plugin.DefaultDuplexModelSessionState(audio_buffer=_Frames())

    def validate_client_extra_body(self, extra_body: Any) -> None:
        if isinstance(extra_body, dict) and extra_body.setdefault("auto_response", True) is not True:
            raise plugin.DuplexRuntimeConfigError("this model has no turns: leave `auto_response` on")

    async def prepare_runtime_config(self, session: Any, *, model_config: Any) -> dict[str, Any]:
        voice, persona = (character := _character_in(session)).values()
        room = min(model_config.max_model_len, model_config.hf_text_config.max_position_embeddings) - 1
        if len(persona) <= _MAX_PERSONA_CHARACTERS:
            slots = await asyncio.to_thread(self._prefill_slots, model_config.model, voice, persona)
            if slots < room:
                return character | {"prefill_slots": slots, "frames": room - slots}
        raise plugin.DuplexRuntimeConfigError(
            "`instructions` leave the model no room to listen: shorten them", code="context_length_exceeded"
        )

    def runtime_config_for_update(self, session: Any, current: Mapping[str, Any]) -> dict[str, Any]:
        self.validate_client_extra_body(session.extra_body)
        if not _character_in(session).items() <= current.items():
            raise plugin.DuplexRuntimeConfigError("`voice` and `instructions` hold for the whole session")
        return dict(current)

    def configure_sampling_params(self, *, runtime_config: Any, defaults: Any) -> tuple[Any, ...]:
        talker, code2wav = (params.clone() for params in defaults)
        talker.max_tokens, talker.ignore_eos = 1, True
        talker.output_kind = code2wav.output_kind = RequestOutputKind.DELTA
        return talker, code2wav

    def plan_append(
        self,
        *,
        fence: Any,
        seq: int,
        runtime_config: Any,
        session_config: Any,
        sampling_params: Any,
        **rest: Any,
    ) -> Any:
        if (
            len(b64decode(rest["payload"].get("audio", ""))) != 4 * config.FRAME_SIZE
        ):  # it would end the engine
            raise plugin.DuplexRuntimeConfigError("this model takes only input_audio_buffer.append")
        if seq > (frames := runtime_config["frames"]):
            message = (
                f"the model's context is full after {frames / config.FRAME_RATE:.0f} s: open a new session"
            )
            raise plugin.DuplexRuntimeConfigError(message, code=CONTEXT_FULL)
        prompt = build_duplex_append_prompt(
            fence=fence,
            seq=seq,
            session_config={},
            runtime_config=runtime_config if seq == 1 else {},
            prompt_token_ids=[0] * (1 + runtime_config["prefill_slots"] * (seq == 1)),
            model_fields={"incarnation": fence.epoch},
            **rest,
        )
        return DuplexAppendPlan(prompt=prompt)

    def decide_output(self, **_: Any) -> None:
        """Every frame goes on to code2wav."""

    def data_plane_context(self, **settings: Any) -> Any:
        return data_plane.PersonaPlexDataPlaneContext(**settings)

    def _prefill_slots(self, folder: str, voice: str, persona: str) -> int:
        self.data_plane.tokenizer = SentencePieceProcessor(str(stage0._tokenizer_path(folder)))
        try:
            if Path(voice).name == voice:
                return int(stage0.personaplex_prefill_slots(folder, voice, persona))
        except OSError:
            pass
        message = (
            f"there is no voice {voice!r:.70}; name one in the checkpoint's voices.tgz, such as NATF2.pt"
        )
        raise plugin.DuplexRuntimeConfigError(message, code="invalid_voice")


def _character_in(session: Any) -> dict[str, Any]:
    voice = (session.voice or config.PersonaPlexConfig.voice_prompt).removesuffix(".pt")
    return {_VOICE: f"{voice}.pt", _PERSONA: session.instructions or config.DEFAULT_PERSONA}
