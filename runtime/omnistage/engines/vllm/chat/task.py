"""`task: chat`: a conversation or a raw prompt in, a stream of text out."""

from argparse import Namespace
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.sampling_params import SamplingParams

from omnistage.chunks import Chunk, Data
from omnistage.engine import Request, RequestError, Usage
from omnistage.engines.vllm.chat.deltas import Deltas
from omnistage.engines.vllm.chat.parsers import Parsers
from omnistage.engines.vllm.chat.prompts import Prompt, Prompts
from omnistage.engines.vllm.chat.resume import Resumption
from omnistage.engines.vllm.disaggregation.handover import Handover
from omnistage.engines.vllm.disaggregation.transfer_config import TransferConfig
from omnistage.engines.vllm.faults import blaming
from omnistage.engines.vllm.settings import CHAT, grammar_setting
from omnistage.engines.vllm.steps import Step, logprob_items, routed_experts
from omnistage.engines.vllm.tokens import keep_routed_experts, stream_tokens
from omnistage.engines.vllm.warm_up import warm_up
from omnistage.sampling import EXPERTS_START


class Chat:
    def __init__(
        self, client: EngineClient, flags: Namespace, prompts: Prompts, transfer_config: TransferConfig | None
    ) -> None:
        self._client, self._transfer_config = client, transfer_config
        self._prompts = prompts
        self._model = model = client.model_config
        if model.enable_return_routed_experts:
            keep_routed_experts()
        self._tokenizer = client.renderer.get_tokenizer()
        self._parsers = Parsers(flags.tool_call_parser, flags.reasoning_parser, model, self._tokenizer)
        self._generation_config = model.try_get_generation_config()
        # As in `vllm serve`: the model's own generation config gives defaults, the stage's also a ceiling.
        self._defaults = model.get_diff_sampling_param()
        self._ceiling = (
            model.override_generation_config.get("max_new_tokens")
            if model.generation_config in ("auto", "vllm")
            else self._defaults.get("max_tokens")
        )

    async def warm_up(self) -> None:
        await warm_up(self.generate)

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        prompt = await self._prompts.read(request)
        prompt_ids = prompt.ids
        parser, options = self._parser_for(prompt)
        options["suspect"] = grammar_setting(prompt.settings)
        options["lora_request"] = prompt.adapter
        sampling = self._sampling(prompt)
        tells = prompt.settings.keys() & {"prompt_logprobs", "return_token_ids"} and not request.resumed
        if tells:
            sampling.prompt_logprobs = prompt.settings.get("prompt_logprobs")
        deltas = Deltas(parser, prompt.chat, prompt_ids, eager=not sampling.detokenize)
        rendered, generated, resumption = prompt.input, 0, None

        def finish(reason: str, cached: int) -> None:
            usage = Usage(len(prompt_ids), generated, min(cached, len(prompt_ids)))
            request.finish(deltas.finish_reason(reason), usage)

        async with Handover(self._transfer_config, prompt) as handover:
            if sent := [chunk for chunk in request.resumed if not isinstance(chunk, Data)]:
                resumption = Resumption(sent, prompt_ids, self._with_ends(sampling), self._tokenizer)
                generated = len(resumption.ids)
                for token in resumption.ids:
                    step = resumption.read(Step("", [token]))
                    for chunk in resumption.unsent(deltas.skip(step)):
                        yield chunk
                    if step.finish_reason:
                        finish(step.finish_reason, 0)
                        return
                rendered, sampling = prompt.followed_by(resumption.ids), resumption.remaining()
            sampling.extra_args = handover.begin()
            async with aclosing(
                stream_tokens(self._client, rendered, sampling, request.id, **options)
            ) as results:
                async for result in results:
                    cached = handover.settle(result.num_cached_tokens or 0)
                    if tells:
                        tells = False
                        yield self._details(prompt, result.prompt_logprobs)
                    output = result.outputs[0]
                    logprobs = logprob_items(output.token_ids, output.logprobs, prompt.chat.top_logprobs or 0)
                    step = Step(output.text, output.token_ids, output.finish_reason, logprobs)
                    step = resumption.read(step) if resumption else step
                    generated += len(step.token_ids)
                    chunks = deltas.chunks(step)
                    if step.finish_reason:
                        finish(step.finish_reason, cached)
                    for chunk in resumption.unsent(chunks) if resumption else chunks:
                        yield chunk
                    if step.finish_reason:
                        if EXPERTS_START in prompt.settings:
                            yield routed_experts(output)
                        return

    def _details(self, prompt: Prompt, scores: Any) -> Data:
        ids, decode = prompt.ids, self._tokenizer.decode
        details = {"prompt_token_ids": ids, "prompt_text": decode(ids), "first_token": decode(ids[:1])}
        if (top := prompt.settings.get("prompt_logprobs")) is not None:
            details["prompt_logprobs"] = logprob_items(ids[1:], scores[1:], top, ranked=True)
        return Data(details)

    def _parser_for(self, prompt: Prompt) -> tuple[Any, dict[str, Any]]:
        """The parser, which may add a grammar to the request, and what the engine must know of it."""
        detokenize = prompt.settings.get("detokenize", True)
        parser, prompt.chat = self._parsers.for_request(prompt.chat, prompt.template_kwargs, detokenize)
        if parser is None:
            return None, {"reasoning_ended": True}
        if parser.reasoning_parser is None:
            return parser, {}
        kwargs = {"chat_template_kwargs": prompt.template_kwargs}
        ended = prompt.chat._grammar_from_parser or parser.is_reasoning_end(prompt.ids)
        return parser, {"reasoning_ended": ended, "reasoning_parser_kwargs": kwargs}

    def _sampling(self, prompt: Prompt) -> SamplingParams:
        for name in ("top_logprobs", "prompt_logprobs"):
            if 0 <= self._model.max_logprobs < prompt.settings.get(name, 0):
                raise RequestError(f"{name} is {self._model.max_logprobs} at most", param=name)
        if "prompt_logprobs" in prompt.settings and prompt.inputs.embeddings:
            raise RequestError("embeddings cannot be scored", param="prompt_logprobs")
        if EXPERTS_START in prompt.settings and not self._model.enable_return_routed_experts:
            raise RequestError(
                "this stage lacks the flag `enable-return-routed-experts`", param=EXPERTS_START
            )
        with blaming(CHAT, grammar_setting(prompt.settings)):
            wanted, context = prompt.chat.model_dump(include={"max_tokens"}), self._model.max_model_len
            most = get_max_tokens(
                context, wanted["max_tokens"], len(prompt.ids), self._defaults, self._ceiling
            )
            sampling = prompt.chat.to_sampling_params(most, self._defaults)
        sampling.routed_experts_prompt_start = prompt.settings.get(EXPERTS_START, 0)
        sampling.detokenize = prompt.settings.get("detokenize", True)
        if sampling.stop and not sampling.detokenize:
            raise RequestError("stop strings need `detokenize`", param="stop")
        return sampling

    def _with_ends(self, sampling: SamplingParams) -> SamplingParams:
        sampling.update_from_generation_config(
            self._generation_config, self._client.renderer.get_eos_token_id()
        )
        return sampling
