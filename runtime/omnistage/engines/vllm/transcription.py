"""`task: transcription`: speech in, a stream of text out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.engine.protocol import EngineClient
from vllm.inputs import EngineInput
from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import RequestOutputKind, SamplingParams

from omnistage.chunks import Audio, Chunk, Data, Text
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.clips import Clips, Samples
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.segments import split_segments
from omnistage.engines.vllm.settings import SAMPLING, TRANSCRIPTION, checked_settings
from omnistage.engines.vllm.special_tokens import SpecialTokens
from omnistage.engines.vllm.tokens import stream_tokens

SILENCE = 1e-4
"""A clip that never gets louder than this is not shown to the model, which would make words up."""
LONGEST_CLIP_SECONDS = 600
"""The window of a model that states none."""
NO_TIMESTAMPS, FIRST_TIMESTAMP = "<|notimestamps|>", "<|0.00|>"

Piece = tuple[str, float, float]
"""Text, and the seconds into its clip between which it was said."""


class Transcription:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._model = get_model_cls(client.model_config)
        self._speech = self._model.get_speech_to_text_config(client.model_config, "transcribe")
        self._tokenizer = client.renderer.get_tokenizer()
        self._special_tokens = SpecialTokens.of(self._tokenizer)
        self._context: int = client.model_config.max_model_len
        self._defaults = {**client.model_config.get_diff_sampling_param(), "temperature": 0}

    async def warm_up(self) -> None:
        clip = np.zeros(int(self._speech.sample_rate), np.float32)
        language = await self._detect_language(clip, "warm-up")
        async for _ in self._transcribe(clip, language, "", self._sampling({"max_tokens": 2}), "warm-up"):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        settings = checked_settings(request.params, TRANSCRIPTION)
        sampling, language, hint = self._sampling(settings), self._language(settings), self._hint(settings)
        gap = ""
        timed, end, told = settings.get("timestamps", False), 0.0, False
        async with aclosing(self._clips(request)) as clips:
            async for clip in clips:
                start, end = end, end + len(clip) / self._speech.sample_rate
                if np.abs(clip).max() < SILENCE:
                    continue
                language = language or await self._detect_language(clip, request.id)
                if timed and language and not told:
                    told = True
                    yield Data({"language": language})
                begun = False
                listen = self._segments if timed else self._transcribe
                async with aclosing(listen(clip, language, hint, sampling, request.id)) as pieces:
                    async for text, since, until in pieces:
                        if text := text if begun else text.lstrip():
                            yield Text(text if begun else gap + text)
                            begun = True
                        if timed and text.strip():
                            times = {"start": round(start + since, 3), "end": round(start + until, 3)}
                            yield Data({"segment": times | {"text": text.strip()}})
                if begun and language not in self._model.no_space_languages:
                    gap = " "

    async def _clips(self, request: Request) -> AsyncGenerator[Samples, None]:
        clips = Clips(int(self._speech.sample_rate), self._speech.max_audio_clip_s or LONGEST_CLIP_SECONDS)
        async for chunk in request.input:
            if isinstance(chunk, Audio):
                for clip in await asyncio.to_thread(clips.feed, chunk):
                    yield clip
        for clip in clips.finish():
            yield clip

    def _sampling(self, settings: dict[str, Any]) -> SamplingParams:
        chosen = {"max_tokens": self._context, **self._defaults}
        chosen |= {name: value for name, value in settings.items() if name in SAMPLING}
        for name in ("max_tokens", "seed", "top_k"):
            if not isinstance(chosen.get(name, 0), int):
                raise RequestError(f"{name} must be a whole number", param=name)
        with blaming(SAMPLING):
            return SamplingParams(output_kind=RequestOutputKind.DELTA, **chosen)

    def _language(self, settings: dict[str, Any]) -> str | None:
        with blaming((), "language"):
            language: str | None = self._model.validate_language(str(settings.get("language", "")) or None)
        return language

    def _hint(self, settings: dict[str, Any]) -> str:
        """The end of `prompt`, which may take half of the context as it does in OpenAI's API."""
        prompt = settings.get("prompt", "")
        if not isinstance(prompt, str):
            raise RequestError("prompt must be a string", param="prompt")
        if not prompt:
            return ""
        most = self._context // 2
        hint: str = self._special_tokens.as_text(prompt[-most * self._tokenizer.max_chars_per_token :])
        ids = self._tokenizer.encode(hint, add_special_tokens=False)
        return hint if len(ids) <= most else str(self._tokenizer.decode(ids[-most:]))

    async def _detect_language(self, clip: Samples, name: str) -> str | None:
        if not self._model.supports_explicit_language_detection:
            return None
        prompt = await self._render(self._model.get_language_detection_prompt(clip, self._speech))
        languages = self._model.get_language_token_ids(self._tokenizer)
        sampling = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=languages)
        results = [result async for result in stream_tokens(self._client, prompt, sampling, name)]
        ids = list(results[-1].outputs[0].token_ids)
        language: str | None = self._model.parse_language_detection_output(ids, self._tokenizer)
        return language

    async def _transcribe(
        self, clip: Samples, language: str | None, hint: str, sampling: SamplingParams, name: str
    ) -> AsyncGenerator[Piece, None]:
        prompt = await self._render(self._prompt(clip, language, hint))
        cleaner = self._model.get_streaming_post_processor_cls()()
        async with aclosing(stream_tokens(self._client, prompt, sampling, name)) as results:
            async for result in results:
                text = cleaner.process_delta(result.outputs[0].text, result.finished)
                yield text, 0, len(clip) / self._speech.sample_rate

    async def _segments(
        self, clip: Samples, language: str | None, hint: str, sampling: SamplingParams, name: str
    ) -> AsyncGenerator[Piece, None]:
        """A model without Whisper's timestamp tokens gives one segment a clip."""
        seconds, prompt = len(clip) / self._speech.sample_rate, self._prompt(clip, language, hint)
        decoder = prompt.get("decoder_prompt")
        if not (isinstance(decoder, dict) and decoder.get("prompt", "").endswith(NO_TIMESTAMPS)):
            pieces = [text async for text, _, _ in self._transcribe(clip, language, hint, sampling, name)]
            yield "".join(pieces), 0, seconds
            return
        decoder["prompt"] = decoder["prompt"].removesuffix(NO_TIMESTAMPS) + FIRST_TIMESTAMP
        results = stream_tokens(self._client, await self._render(prompt), sampling, name)
        ids = [token async for result in results for token in result.outputs[0].token_ids]
        zero = self._tokenizer.convert_tokens_to_ids(FIRST_TIMESTAMP)
        for start, end, words in split_segments(ids, zero, seconds):
            yield self._tokenizer.decode(words, skip_special_tokens=True), start, end

    def _prompt(self, clip: Samples, language: str | None, hint: str) -> Any:
        wanted = SpeechToTextParams(
            clip, self._speech, self._client.model_config, language=language, request_prompt=hint
        )
        return _mend_whisper_hint(self._model.get_generation_prompt(wanted))

    async def _render(self, prompt: Any) -> EngineInput:
        parsed = parse_model_prompt(self._client.model_config, prompt)
        (rendered,) = await self._client.renderer.render_cmpl_async([parsed])
        return rendered


def _mend_whisper_hint(prompt: Any) -> Any:
    # vLLM 0.30 opens the hint with a token that Whisper does not have, and the model answers with noise.
    decoder = prompt.get("decoder_prompt")
    if isinstance(decoder, dict) and decoder.get("prompt", "").startswith("<|prev|>"):
        decoder["prompt"] = "<|startofprev|> " + decoder["prompt"].removeprefix("<|prev|>").lstrip()
    return prompt
