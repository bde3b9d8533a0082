"""`task: chat`: a conversation in, a stream of text out."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.chat_utils import load_chat_template
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.parser import ParserManager
from vllm.renderers import ChatParams, TokenizeParams
from vllm.sampling_params import SamplingParams

from omnistage.chunks import Chunk, Text
from omnistage.engine import Request, RequestError, Usage
from omnistage.engines.vllm.conversation import build_conversation
from omnistage.engines.vllm.deltas import Deltas
from omnistage.engines.vllm.faults import SetupError, blaming
from omnistage.engines.vllm.settings import CHAT, checked_settings
from omnistage.engines.vllm.special_tokens import SpecialTokens
from omnistage.engines.vllm.tokens import stream_tokens


class Chat:
    def __init__(self, client: EngineClient, flags: Namespace) -> None:
        self._client, self._flags = client, flags
        model = client.model_config
        self._context: int = model.max_model_len
        self._tokenizer = client.renderer.get_tokenizer()
        self._most_characters: int = self._context * self._tokenizer.max_chars_per_token
        self._special_tokens = SpecialTokens.of(self._tokenizer)
        self._template = load_chat_template(flags.chat_template)
        self._parser = ParserManager.get_parser(
            reasoning_parser_name=flags.reasoning_parser, model_name=model.model
        )
        # As in `vllm serve`: the model's own generation config gives defaults, the stage's also a ceiling.
        self._defaults = model.get_diff_sampling_param()
        self._ceiling = (
            model.override_generation_config.get("max_new_tokens")
            if model.generation_config in ("auto", "vllm")
            else self._defaults.get("max_tokens")
        )

    async def warm_up(self) -> None:
        try:
            async for _ in self._answer(None, [{"role": "user", "content": "Hello"}], {"max_tokens": 2}):
                pass
        except RequestError as error:
            raise SetupError(
                f"{self._flags.model!r} cannot chat: {error} Name an instruction-tuned model, "
                "or set the `chat-template` flag"
            ) from None

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        settings = checked_settings(request.params, CHAT)
        conversation = build_conversation(request.messages, await self._read(request))
        async with aclosing(self._answer(request, conversation, settings)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _read(self, request: Request) -> list[Text]:
        chunks, characters = [], 0
        async for chunk in request.input:
            if isinstance(chunk, Text) and chunk.text:
                chunks.append(chunk)
                if (characters := characters + len(chunk.text)) > self._most_characters:
                    raise self._too_long()
        return chunks

    async def _answer(
        self, request: Request | None, conversation: list[dict[str, Any]], settings: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        with blaming(CHAT):
            chat = ChatCompletionRequest(messages=[], stream=True, **settings)
        chat.chat_template_kwargs = self._special_tokens.as_text(chat.chat_template_kwargs)
        template = chat.build_chat_params(self._template, self._flags.chat_template_content_format)
        template = template.with_defaults(self._flags.default_chat_template_kwargs)
        prompt = await self._render(conversation, template)
        prompt_ids = prompt["prompt_token_ids"]
        parser, options = None, {}
        if self._parser is not None:
            kwargs = {"chat_template_kwargs": template.chat_template_kwargs}
            parser = self._parser(self._tokenizer, None, model_config=self._client.model_config, **kwargs)
            chat = parser.adjust_request(request=chat)
            options = {
                "reasoning_ended": parser.is_reasoning_end(prompt_ids),
                "reasoning_parser_kwargs": kwargs,
            }
        sampling = self._sampling(chat, len(prompt_ids))
        deltas, generated = Deltas(parser, chat, prompt_ids), 0
        name = request.id if request else "warm-up"
        async with aclosing(stream_tokens(self._client, prompt, sampling, name, **options)) as results:
            async for result in results:
                output = result.outputs[0]
                generated += len(output.token_ids)
                if result.finished and request:
                    usage = Usage(len(prompt_ids), generated, result.num_cached_tokens or 0)
                    request.finish("length" if output.finish_reason == "length" else "stop", usage)
                for chunk in deltas.chunks(output.text, output.token_ids, finished=result.finished):
                    yield chunk

    async def _render(self, conversation: list[dict[str, Any]], template: ChatParams) -> EngineInput:
        if sum(len(message["content"]) for message in conversation) > self._most_characters:
            raise self._too_long()
        plain = await asyncio.to_thread(self._special_tokens.as_text, conversation)
        limits = TokenizeParams(max_total_tokens=self._context, max_output_tokens=1, add_special_tokens=False)
        with blaming((), "messages"):
            try:
                _, (prompt,) = await self._client.renderer.render_chat_async([plain], template, limits)
            except VLLMValidationError as error:
                if error.parameter in ("input_text", "input_tokens"):
                    raise self._too_long() from None
                raise
        return prompt

    def _sampling(self, chat: ChatCompletionRequest, prompt_tokens: int) -> SamplingParams:
        with blaming(CHAT):
            wanted = chat.model_dump(include={"max_tokens"})["max_tokens"]  # The attribute warns: deprecated.
            most = get_max_tokens(self._context, wanted, prompt_tokens, self._defaults, self._ceiling)
            return chat.to_sampling_params(most, self._defaults)

    def _too_long(self) -> RequestError:
        return RequestError(
            f"the messages leave no room for an answer in the model's context of {self._context} tokens: "
            "shorten them",
            param="messages",
            code="context_length_exceeded",
        )
