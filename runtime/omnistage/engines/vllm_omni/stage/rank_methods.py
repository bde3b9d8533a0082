"""What a rank of a vLLM-Omni stage offers beyond a `vllm` stage's. Only a rank's process imports this."""

from typing import Any

from vllm_omni.model_executor.models.output_templates import OmniOutput

from omnistage.engines.vllm.admin.rank_methods import RankMethods
from omnistage.engines.vllm_omni.messages import FORCED_TOKENS


class OmniRankMethods(RankMethods):
    def allow_routed_experts(self) -> None:
        """vLLM-Omni's V1 model runner calls a method that vLLM no longer has, or needs."""
        self.model_runner.routed_experts_capturer.clear_buffer = lambda: None

    def mend_personaplex(self, sessions: int, voices: str) -> None:
        model = self.get_model()
        if self.model_config.worker_type == "generation":
            # It would take a chunk that repeats the frames so far, as silence does, for one that it has had.
            model._new_code_suffix = lambda _, codes: codes
            return
        # It would cut a batch to one row a running session, and fail when another one starts.
        model.make_omni_output = lambda hidden, **_: OmniOutput(hidden, {})
        # It would load an encoder within a step, while the other sessions wait.
        runtime = model._duplex_stage0_runtime()
        runtime._free_codecs += [runtime._acquire_codec() for _ in range(sessions)]
        runtime.model_path = voices

    def allow_forced_tokens(self) -> None:
        """A request's first tokens are then those that its sampling parameters name.

        They cannot go into its prompt: a talker makes each input from the step before.
        The V2 model runner has no such place, and the conductor notices that its tokens differ.
        """
        runner = self.model_runner
        if (sample := getattr(runner, "_sample", None)) is None:
            return

        def sample_or_force(*arguments: Any) -> Any:
            output = sample(*arguments)
            for row, name in enumerate(runner.input_batch.req_ids):
                request = runner.requests[name]
                forced = (request.sampling_params.extra_args or {}).get(FORCED_TOKENS, ())
                if (place := len(request.output_token_ids)) < len(forced):
                    output.sampled_token_ids[row, 0] = forced[place]
            return output

        runner._sample = sample_or_force
