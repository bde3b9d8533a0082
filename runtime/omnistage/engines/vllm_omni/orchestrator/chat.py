"""A model that writes, and may speak what it writes."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm_omni.entrypoints.openai import api_server

from omnistage.chunks import Chunk, Text
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.deltas import Deltas
from omnistage.engines.vllm.chat.media import media_io_kwargs
from omnistage.engines.vllm.chat.parsers import Parsers
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.settings import checked_settings, grammar_setting
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.orchestrator.conversation import build_turns
from omnistage.engines.vllm_omni.orchestrator.frontend import Frontend, unless_refused
from omnistage.engines.vllm_omni.orchestrator.results import Results
from omnistage.engines.vllm_omni.orchestrator.runs import Runs
from omnistage.engines.vllm_omni.orchestrator.settings import ANSWER, Settings
from omnistage.sampling import EXPERTS_START

_READS_ITS_TEXT = ("qwen3_omni_moe", "qwen2_5_omni")
"""Their talkers speak each token that the thinker writes."""
_TOOL_CALL_PARSERS = dict.fromkeys(("qwen3_omni_moe", "qwen3_omni_moe_thinker_only"), "hermes")
_FROM_THE_REQUEST = ("structured_outputs", "logprobs", "logit_bias", "skip_special_tokens")


class _Serving(api_server.OmniOpenAIServingChat):  # type: ignore[misc]
    def chat_completion_stream_generator(self, request: Any, results: Any, *_: Any, **__: Any) -> Any:
        """The gateway writes the events."""
        return results


class Chat(Frontend):
    def __init__(self, deployment: Deployment, runs: Runs, args: Mapping[str, Any]) -> None:
        """`args` are the first stage's."""
        super().__init__(deployment, runs)
        async_omni, self._pipeline = self.async_omni, deployment.topology.name
        known = getattr(self.tokenizer, "chat_template", None)
        shared = {
            "request_logger": None,
            "chat_template": None if known else api_server._load_model_chat_template_json(deployment.model),
            "chat_template_content_format": "auto",
        }
        renderer = api_server.OnlineRenderer(
            model_config=async_omni.model_config, renderer=async_omni.renderer, **shared
        )
        renderer.warmup()
        self._serving = _Serving(
            engine_client=async_omni,
            models=self.models(),
            response_role="assistant",
            online_renderer=renderer,
            **shared,
        )
        tools = args.get("tool-call-parser", _TOOL_CALL_PARSERS.get(self._pipeline))
        self._reasons = bool(args.get("reasoning-parser"))
        self._parsers = Parsers(tools, args.get("reasoning-parser"), async_omni.model_config, self.tokenizer)
        self._usual_sampling = ChatCompletionRequest(messages=[]).to_sampling_params(1, {})
        self._speaks = "audio" in deployment.topology.outputs
        self.voices = sorted(self._serving._get_supported_speakers()) if self._speaks else []

    async def answer(self, request: Request, settings: Settings) -> AsyncGenerator[Chunk, None]:
        chunks = [chunk async for chunk in request.input]
        if not request.messages and all(chunk.source == "request" for chunk in chunks):
            message = "this model answers and does not read aloud: ask /v1/chat/completions for audio"
            raise RequestError(message, code="route_not_served")
        prompt = self.as_text({name: value for name, value in settings.prompt.items() if name not in ANSWER})
        self.check_voice(prompt)
        parser, chat = self._shape(settings)
        start = await self._starter(request, chunks, prompt, chat)
        speaks = self._speaks and "audio" in request.wanted
        later = speaks and self._speaks_later(chat, settings)
        outputs = ["text", "audio"] if speaks and not later else ["text"]
        results = Results(
            self.runs.stages_for(*outputs), partial(Deltas, parser, chat), chat.top_logprobs or 0
        )
        results.gives_experts = EXPERTS_START in settings.stages[0]
        said = []
        async with aclosing(
            self.runs.chunks(request, partial(start, outputs), settings, results)
        ) as produced:
            async for chunk in produced:
                said += [chunk.text] if later and isinstance(chunk, Text) else []
                yield chunk
        request.finish(results.finish_reason, results.usage)
        if text := "".join(said).strip():
            async with aclosing(self._speak(request, start, settings, text)) as produced:
                async for chunk in produced:
                    yield chunk

    def _shape(self, settings: Settings) -> tuple[Any, Any]:
        """The parser and the request that it goes by. vLLM-Omni passes none of this on to the first stage."""
        asked = checked_settings({name: settings.prompt.get(name) for name in ANSWER}, ANSWER)
        with blaming(ANSWER, grammar_setting(asked)):
            chat = ChatCompletionRequest(messages=[], stream=True, **deepcopy(asked))
            parser = None
            if self._reasons or (chat.tools and chat.tool_choice != "none"):
                parser, chat = self._parsers.for_request(chat, chat.chat_template_kwargs or {})
            sampling = chat.to_sampling_params(1, {})
        for name in _FROM_THE_REQUEST:
            if (value := getattr(sampling, name)) != getattr(self._usual_sampling, name):
                settings.stages[0][name] = value
        return parser, chat

    def _speaks_later(self, chat: Any, settings: Settings) -> bool:
        """Whether the model may write what is no part of its answer, and must not be heard."""
        causes = {"tools": chat.tools and chat.tool_choice != "none", "stop": settings.stages[0].get("stop")}
        if self._pipeline in _READS_ITS_TEXT:
            return self._reasons or any(causes.values())
        for name in filter(causes.get, causes):
            message = f"this model cannot take `{name}` while it speaks; ask for text alone"
            raise RequestError(message, param=name, code="unsupported_parameter")
        return False

    def _speak(
        self, request: Request, start: Any, settings: Settings, text: str
    ) -> AsyncGenerator[Chunk, None]:
        """The thinker is made to write the answer once more, with nothing else, for the talker."""
        assert self.tokenizer
        ids = [
            *self.tokenizer.encode(self.as_text(text), add_special_tokens=False),
            self.tokenizer.eos_token_id,
        ]
        results = Results(self.runs.stages_for("audio"))
        results.begin_with(ids)
        first = {"max_tokens": len(ids), "min_tokens": 0, "stop": [], "stop_token_ids": []}
        settings = replace(settings, stages=[first, *settings.stages[1:]])
        return self.runs.chunks(request, partial(start, ["text", "audio"]), settings, results)

    async def _starter(
        self, request: Request, chunks: Sequence[Chunk], prompt: dict[str, Any], chat: Any
    ) -> Any:
        processor = prompt.pop("mm_processor_kwargs", {})
        if processor not in ({}, {"use_audio_in_video": True}, {"use_audio_in_video": False}):
            message = "of mm_processor_kwargs, the model takes only use_audio_in_video, true or false"
            raise RequestError(message, param="mm_processor_kwargs", code="unsupported_parameter")
        in_step = any(processor.values())
        turns = await asyncio.to_thread(self._plain_turns, request, chunks, in_step)
        if in_step and not any(part["type"] == "video_url" for turn in turns for part in _parts(turn)):
            processor = {}
        if chat.tools:  # only for the prompt, so that vLLM-Omni looks for no parser
            tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
            prompt |= {"tools": self.as_text(tools), "tool_choice": "none"}

        async def start(outputs: list[str], id_: str) -> Any:
            asked = ChatCompletionRequest(
                messages=[],
                stream=True,
                request_id=id_,
                modalities=outputs,
                media_io_kwargs=media_io_kwargs(chunks),
                mm_processor_kwargs=dict(processor) or None,
                chat_template_kwargs=self.as_text(chat.chat_template_kwargs),
                **prompt,
            )
            asked.messages = deepcopy(turns)
            return unless_refused(await self._serving.create_chat_completion(asked))

        return start

    def _plain_turns(self, request: Request, chunks: Sequence[Chunk], in_step: bool) -> list[dict[str, Any]]:
        turns = build_turns(request.messages, chunks, in_step)
        for turn in turns:
            for part in _parts(turn):
                part |= {"text": self.as_text(part["text"])} if "text" in part else {}
            turn |= self.as_text({key: value for key, value in turn.items() if value is not _parts(turn)})
        return turns


def _parts(turn: Mapping[str, Any]) -> Sequence[dict[str, Any]]:
    return () if isinstance(turn["content"], str) else turn["content"]
