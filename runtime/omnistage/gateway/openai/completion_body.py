"""The fields of a plain completion's request."""

from typing import Annotated, Any, cast

from msgspec import Meta

from omnistage.gateway.openai.fields import MAX_CHOICES, Alternatives, Generation
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.sampling import Count, Natural

Prompt = str | list[int]
_Tokens = Annotated[list[Natural], Meta(min_length=1)]
Prompts = str | Annotated[list[str | Natural | _Tokens], Meta(min_length=1)]


def as_list(given: Prompts, param: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    if len(types := set(map(type, given))) > 1:
        raise invalid(param, "must be a string or a list of token ids, or a list of either")
    return cast(list[Prompt], [given] if types == {int} else given)


class CompletionBody(Generation, kw_only=True):
    prompt: Prompts
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "only the same number as `n` is supported")

    def prompts(self) -> list[Prompt]:
        prompts = as_list(self.prompt, "prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"with `n`, these make more than {MAX_CHOICES} choices")
        if self.echo:
            self.check_echo(sum(map(len, prompts)))
        return prompts

    @property
    def stage_echoes(self) -> bool:
        """Only the stage can score a prompt, or spell out its token ids."""
        is_text = isinstance(self.prompt, str) or isinstance(self.prompt[0], str)
        return self.echo and (self.logprobs is not None or not is_text)

    def prompt_settings(self) -> dict[str, Any]:
        settings = super().prompt_settings()
        if self.stage_echoes:
            settings["return_token_ids"] = True
            if self.logprobs is not None:
                settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return settings
