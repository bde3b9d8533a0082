"""vLLM's parsers, which tell a model's reasoning and tool calls from its answer."""

from typing import Any

from vllm.parser import ParserManager

from omnistage.engine import RequestError
from omnistage.engines.vllm.faults import SetupError, blaming, one_line
from omnistage.engines.vllm.settings import CHAT


class Parsers:
    def __init__(self, tools: str | None, reasoning: str | None, model: Any, tokenizer: Any) -> None:
        """Takes the flags `tool-call-parser` and `reasoning-parser`, and the model's configuration."""
        self._calls_tools, self._model, self._tokenizer = bool(tools), model, tokenizer
        try:
            self._parser = ParserManager.get_parser(
                tool_parser_name=tools,
                reasoning_parser_name=reasoning,
                enable_auto_tools=self._calls_tools,
                model_name=model.model,
            )
        except TypeError as error:
            raise SetupError(f"args: {one_line(error.__cause__ or error)}") from None

    def for_request(self, chat: Any, template_kwargs: Any, detokenize: bool = True) -> tuple[Any, Any]:
        """A parser or None, and the request, to which it may add a grammar. A raw prompt has no kwargs."""
        raw = template_kwargs is None
        if chat.tools and chat.tool_choice != "none" and (raw or not self._calls_tools):
            obstacle = "a raw prompt takes none" if raw else "this stage lacks the flag `tool-call-parser`"
            raise RequestError(
                f"tools cannot be called: {obstacle}", param="tools", code="unsupported_parameter"
            )
        if raw or self._parser is None or not detokenize:
            return None, chat
        with blaming(CHAT, "tools"):
            parser = self._parser(
                self._tokenizer, chat.tools, model_config=self._model, chat_template_kwargs=template_kwargs
            )
            if parser.reasoning_parser is not None or chat.tool_choice != "none":
                chat = parser.adjust_request(request=chat)
        return parser, chat
