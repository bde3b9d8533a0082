"""From a request to the prompt that the model reads. `prefill` and `decode` stages make the same one."""

import asyncio
import hashlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, cast

import torch
from msgspec import json
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput, tokens_input
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams, TokenizeParams

from omnistage.chunks import Audio, Image, Video
from omnistage.engine import Request, RequestError
from omnistage.engines.conversation import build_conversation, count_pictures, typed_turn
from omnistage.engines.vllm.adapters import Adapters
from omnistage.engines.vllm.chat.embeddings import Embeddings
from omnistage.engines.vllm.chat.images import MOST_PICTURES, from_data_url, from_pixels
from omnistage.engines.vllm.chat.inputs import Inputs, read_inputs
from omnistage.engines.vllm.chat.media import media_io_kwargs, media_part
from omnistage.engines.vllm.chat.special_tokens import SpecialTokens
from omnistage.engines.vllm.faults import blaming, too_long
from omnistage.engines.vllm.settings import CHAT, OWN, checked_settings, grammar_setting
from omnistage.engines.vllm.tokenizer import Tokenizer

try:
    from vllm.renderers.chat_utils import load_chat_template
except ModuleNotFoundError:  # vLLM 0.30
    from vllm.entrypoints.chat_utils import load_chat_template


@dataclass
class Prompt:
    input: EngineInput
    settings: dict[str, Any]
    chat: ChatCompletionRequest
    """The settings, as vLLM types them."""
    template_kwargs: dict[str, Any] | None
    """None for a raw prompt."""
    inputs: Inputs
    adapter: LoRARequest | None

    @property
    def ids(self) -> list[int]:
        return list(self.input["prompt_token_ids"])

    @property
    def picture_hashes(self) -> list[str]:
        return list(self.input.get("mm_hashes", {}).get("image", ()))

    def digest(self) -> str:
        digest = hashlib.sha256(json.encode([self.ids, self.picture_hashes]))
        if self.adapter:
            digest.update(self.adapter.name.encode())
        if (rows := self.input.get("prompt_embeds")) is not None:
            digest.update(rows.view(torch.uint8).numpy())
        return digest.hexdigest()

    def followed_by(self, ids: Sequence[int]) -> EngineInput:
        longer = {**self.input, "prompt_token_ids": [*self.ids, *ids]}
        if (rows := longer.get("prompt_embeds")) is not None:
            longer["prompt_embeds"] = torch.nn.functional.pad(rows, (0, 0, 0, len(ids)))
            longer["is_token_ids"] = [*longer["is_token_ids"], *[True] * len(ids)]
        return longer


class Prompts:
    def __init__(self, client: EngineClient, flags: Namespace, adapters: Adapters) -> None:
        self._adapters, self._ids = adapters, Tokenizer(client)
        self._renderer, self._model, self._flags = client.renderer, client.model_config, flags
        self._context: int = self._model.max_model_len
        self._tokenizer = client.renderer.get_tokenizer()
        self._most_characters: int = self._context * self._tokenizer.max_chars_per_token
        self._special_tokens = SpecialTokens.of(self._tokenizer)
        self._template = load_chat_template(flags.chat_template)

    async def read(self, request: Request) -> Prompt:
        settings = checked_settings(request.params, CHAT)
        chat, adapter = _typed(settings), self._adapters.named(settings.get("adapter"))
        inputs = await read_inputs(request, self._context, self._most_characters)
        if "prompt" in settings:
            rendered = await self._raw(settings["prompt"], self._kept_tokens(settings))
            prompt = Prompt(rendered, settings, chat, None, inputs, adapter)
        else:
            template = self._template_for(chat)
            rendered = await self._render(request.messages, inputs, template, self._kept_tokens(settings))
            prompt = Prompt(rendered, settings, chat, template.chat_template_kwargs, inputs, adapter)
        if chat.cache_salt:
            prompt.input["cache_salt"] = chat.cache_salt
        param = "prompt" if "prompt" in settings else "messages"
        if not prompt.ids:
            raise RequestError("the prompt is empty", param=param)
        if len(prompt.ids) >= self._context:
            raise too_long(self._context, param)
        return prompt

    async def tokens_of(
        self, messages: list[Any], params: dict[str, Any], add_special_tokens: bool
    ) -> list[int]:
        """Of a conversation in text, however long."""
        template = self._template_for(_typed(checked_settings(params, CHAT)))
        conversation = build_conversation(messages, typed_turn(messages), from_pixels, from_data_url)
        conversation = self._special_tokens.as_text(conversation)
        limits = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
        with blaming((), "messages"):
            _, (prompt,) = await self._renderer.render_chat_async([conversation], template, limits)
        return list(prompt["prompt_token_ids"])

    def _kept_tokens(self, settings: Mapping[str, Any]) -> int | None:
        """Of the prompt's end. -1 keeps as many as leave room for the answer."""
        kept = settings.get("truncate_prompt_tokens")
        if kept == -1:
            kept = self._context - settings.get("max_tokens", 1)
        if kept is not None and not 0 < kept < self._context:
            message = f"truncate_prompt_tokens must leave from 1 to {self._context - 1} tokens"
            raise RequestError(message, param="truncate_prompt_tokens")
        return cast(int | None, kept)

    async def _raw(self, prompt: str | list[int], kept: int | None) -> EngineInput:
        prompt = prompt[-kept:] if kept and isinstance(prompt, list) else prompt
        if len(prompt) > (self._most_characters if isinstance(prompt, str) else self._context):
            raise too_long(self._context, "prompt")
        if isinstance(prompt, str):
            limits = TokenizeParams(
                max_total_tokens=None,
                add_special_tokens=True,
                truncate_prompt_tokens=kept,
                truncation_side="left",
            )
            with blaming((), "prompt"):
                (rendered,) = await self._renderer.render_cmpl_async([{"prompt": prompt}], limits)
            return rendered
        return tokens_input(self._ids.checked(prompt, "prompt"))

    def _template_for(self, chat: ChatCompletionRequest) -> ChatParams:
        chat.chat_template_kwargs = self._special_tokens.as_text(chat.chat_template_kwargs)
        template = chat.build_chat_params(self._template, self._flags.chat_template_content_format)
        defaults = dict(self._flags.default_chat_template_kwargs or {})
        if chat.tools:
            tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
            defaults["tools"] = self._special_tokens.as_text(tools)
        return template.with_defaults(defaults)

    async def _render(
        self, messages: Sequence[Mapping[str, Any]], inputs: Inputs, template: ChatParams, kept: int | None
    ) -> EngineInput:
        pictures = count_pictures(messages) + sum(isinstance(chunk, Image) for chunk in inputs.turn)
        if pictures and not self._model.is_multimodal_model:
            raise RequestError(f"{self._flags.model!r} cannot see pictures", param="messages")
        if pictures > MOST_PICTURES:
            raise RequestError(f"a request can hold {MOST_PICTURES} pictures at most", param="messages")
        media = pictures or any(isinstance(chunk, Audio | Video) for chunk in inputs.turn)
        if media and inputs.embeddings:
            raise RequestError("a prompt cannot hold both pictures and embeddings", param="messages")
        if kept and (media or inputs.embeddings):
            message = "a prompt with pictures or embeddings cannot be truncated"
            raise RequestError(message, param="truncate_prompt_tokens", code="unsupported_parameter")
        embeddings = Embeddings(inputs.embeddings, self._model) if inputs.embeddings else None

        def write() -> Any:
            turn = [*inputs.turn, *(embeddings.markers if embeddings else ())]
            conversation = build_conversation(messages, turn, from_pixels, from_data_url, media_part)
            if sum(len(message["content"]) for message in conversation) > self._most_characters:
                raise too_long(self._context, "messages")
            return self._special_tokens.as_text(conversation)

        conversation = await asyncio.to_thread(write)
        template = template.with_defaults(default_media_io_kwargs=media_io_kwargs(inputs.turn))
        if embeddings:
            template = template.with_defaults({"tokenize": False})
        limits = TokenizeParams(
            max_total_tokens=self._context,
            max_output_tokens=1,
            add_special_tokens=False,
            truncate_prompt_tokens=kept,
            truncation_side="left",
        )
        with blaming((), "messages"):
            try:
                _, (prompt,) = await self._renderer.render_chat_async([conversation], template, limits)
            except VLLMValidationError as error:
                if error.parameter in ("input_text", "input_tokens"):
                    raise too_long(self._context, "messages") from None
                raise
        if embeddings:
            return await asyncio.to_thread(embeddings.splice, prompt.get("prompt"), self._tokenizer)
        return prompt


def _typed(settings: Mapping[str, Any]) -> ChatCompletionRequest:
    theirs = {name: value for name, value in settings.items() if name not in OWN}
    with blaming(CHAT, grammar_setting(settings)):
        return ChatCompletionRequest(messages=[], stream=True, **deepcopy(theirs))
