"""`task: transcription`: speech in, a stream of text out."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import numpy as np
from vllm.config.speech_to_text import SpeechToTextParams
from vllm.engine.protocol import EngineClient
from vllm.inputs import EngineInput
from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import RequestOutputKind, SamplingParams

from omnistage.chunks import Chunk, Data, Text
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.special_tokens import SpecialTokens
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.settings import SAMPLING, TRANSCRIPTION, checked_settings
from omnistage.engines.vllm.tokens import stream_tokens
from omnistage.engines.vllm.transcription.alignment import aligned
from omnistage.engines.vllm.transcription.clips import Clip, Clips, resampled
from omnistage.engines.vllm.transcription.languages import Languages, WrongGuess, check_guess
from omnistage.engines.vllm.transcription.segments import TICKS_A_SECOND, Segment, Segments
from omnistage.engines.vllm.transcription.voice_activity import Samples

LONGEST_CLIP_SECONDS = 600
"""The window of a model that states none."""
ENGLISH_ONLY_VOCABULARY = 51864
"""The size by which Whisper's own code knows its `.en` models."""
NO_TIMESTAMPS, FIRST_TIMESTAMP = "<|notimestamps|>", "<|0.00|>"


class Transcription:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._model = get_model_cls(client.model_config)
        self._speech = self._model.get_speech_to_text_config(client.model_config, "transcribe")
        self._rate = int(self._speech.sample_rate)
        self._tokenizer = client.renderer.get_tokenizer()
        self._special_tokens = SpecialTokens.of(self._tokenizer)
        self._context: int = client.model_config.max_model_len
        self._languages = Languages()
        self._can_check_guess = self._model.__name__ == "WhisperForConditionalGeneration"
        self._defaults = {**client.model_config.get_diff_sampling_param(), "temperature": 0}

    async def warm_up(self) -> None:
        clip = Clip(np.zeros(self._rate, np.float32), start=0, seconds=1, speech=[])
        language = await self._detect_language(clip.samples, "warm-up")
        prompt = self._prompt(clip.samples, language, "", "transcribe")
        async for _ in self._listen(clip, prompt, self._sampling({"max_tokens": 2}), "warm-up"):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        settings = checked_settings(request.params, TRANSCRIPTION)
        sampling, language, hint = self._sampling(settings), self._language(settings), self._hint(settings)
        task = settings.get("task", "transcribe")
        if task == "translate" and self._client.model_config.get_vocab_size() == ENGLISH_ONLY_VOCABULARY:
            raise RequestError("this model knows only English, and cannot translate", param="task")
        timed, told, gap = settings.get("timestamps", False), False, ""

        async def listen(clip: Clip) -> AsyncGenerator[str | Segment, None]:
            nonlocal language
            if not (language or hint) and self._can_check_guess:
                language, scored = self._languages.guess(request.affinity), sampling.clone()
                scored.prompt_logprobs = 0
                with suppress(WrongGuess):
                    prompt = self._prompt(clip.samples, language, hint, task)
                    async with aclosing(self._listen(clip, prompt, scored, request.id)) as pieces:
                        async for piece in pieces:
                            yield piece
                    self._languages.remember(request.affinity, language)
                    return
                language = None
            if not language and (language := await self._detect_language(clip.samples, request.id)):
                self._languages.remember(request.affinity, language)
            prompt = self._prompt(clip.samples, language, hint, task)
            async with aclosing(self._listen(clip, prompt, sampling, request.id)) as pieces:
                async for piece in pieces:
                    yield piece

        async with aclosing(resampled(request.input, self._rate)) as samples:
            clips = Clips(samples, self._rate, self._speech.max_audio_clip_s or LONGEST_CLIP_SECONDS)
            while clip := await clips.next():
                begun, read = False, 0.0
                async with aclosing(listen(clip)) as heard:
                    async for piece in heard:
                        if timed and language and not told:
                            told = True
                            yield Data({"language": language})
                        if isinstance(piece, Segment):
                            read = piece.end
                            for start, end, text in aligned(piece, clip.speech) if timed else ():
                                times = {
                                    "start": round(clip.start + start, 3),
                                    "end": round(clip.start + end, 3),
                                }
                                yield Data({"segment": times | {"text": text}})
                        elif text := piece if begun else piece.lstrip():
                            yield Text(text if begun else gap + text)
                            begun = True
                clips.advance(read)
                if begun and (task == "translate" or language not in self._model.no_space_languages):
                    gap = " "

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
        prompt = self._model.get_language_detection_prompt(clip, self._speech)
        ids = await self._choose(prompt, self._model.get_language_token_ids(self._tokenizer), name)
        language: str | None = self._model.parse_language_detection_output(ids, self._tokenizer)
        return language

    def _listen(
        self, clip: Clip, prompt: Any, sampling: SamplingParams, name: str
    ) -> AsyncGenerator[str | Segment, None]:
        """Text, and the segments that it makes up. What follows the last segment is still unread."""
        decoder = prompt.get("decoder_prompt")
        if not (isinstance(decoder, dict) and decoder.get("prompt", "").endswith(NO_TIMESTAMPS)):
            return self._without_timestamps(clip, prompt, sampling, name)
        decoder["prompt"] = decoder["prompt"].removesuffix(NO_TIMESTAMPS) + FIRST_TIMESTAMP
        return self._with_timestamps(clip, prompt, sampling, name)

    async def _without_timestamps(
        self, clip: Clip, prompt: Any, sampling: SamplingParams, name: str
    ) -> AsyncGenerator[str | Segment, None]:
        cleaner, text = self._model.get_streaming_post_processor_cls()(), ""
        async with aclosing(
            stream_tokens(self._client, await self._render(prompt), sampling, name)
        ) as results:
            async for result in results:
                text += (delta := cleaner.process_delta(result.outputs[0].text, result.finished))
                yield delta
        yield Segment(0, clip.seconds, text)

    async def _with_timestamps(
        self, clip: Clip, prompt: Any, sampling: SamplingParams, name: str
    ) -> AsyncGenerator[str | Segment, None]:
        zero = self._tokenizer.convert_tokens_to_ids(FIRST_TIMESTAMP)
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        segments, count = Segments(clip.seconds, clip.speech, zero, decode), 0
        async with aclosing(
            stream_tokens(self._client, await self._render(prompt), sampling, name)
        ) as results:
            async for result in results:
                if sampling.prompt_logprobs is not None and not count:
                    check_guess(result)
                count += len(ids := result.outputs[0].token_ids)
                for piece in segments.add(token for token in ids if token != self._tokenizer.eos_token_id):
                    yield piece
                if segments.done:
                    return
        spent = count >= sampling.max_tokens
        if segments.needs_timestamp and not spent:
            ends = range(zero, zero + round(clip.seconds * TICKS_A_SECOND) + 1, 2)
            for piece in segments.add(await self._next_token(prompt, segments.words, ends, name)):
                yield piece
        for piece in segments.finish(whole=spent):
            yield piece

    async def _next_token(self, prompt: Any, words: list[int], among: Iterable[int], name: str) -> list[int]:
        opening = self._tokenizer.encode(prompt["decoder_prompt"]["prompt"], add_special_tokens=False)
        # Room for the answer, and for the start token that vLLM puts before a hint.
        decoder = {"prompt_token_ids": [*opening, *words][: self._context - 2]}
        return await self._choose(prompt | {"decoder_prompt": decoder}, list(among), name)

    async def _choose(self, prompt: Any, among: list[int], name: str) -> list[int]:
        sampling = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=among)
        results = stream_tokens(self._client, await self._render(prompt), sampling, name)
        return list([result async for result in results][-1].outputs[0].token_ids)

    def _prompt(self, clip: Samples, language: str | None, hint: str, task: str) -> Any:
        wanted = SpeechToTextParams(
            clip,
            self._speech,
            self._client.model_config,
            language=language,
            task_type=task,
            request_prompt=hint,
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
