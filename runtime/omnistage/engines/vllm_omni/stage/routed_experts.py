"""Schedulers that give a request's routed experts, as vLLM's does. Only an engine's process imports this.

vLLM-Omni's own take the flag and give none: they look for them by a field that a request does not have.
"""

from typing import Any

from vllm_omni.core.sched import omni_ar_scheduler


class OmniARScheduler(omni_ar_scheduler.OmniARScheduler):  # type: ignore[misc]
    _re_block_ids: dict[str, list[int]]
    """Each request's blocks as it was last scheduled. They are freed as it ends."""

    def update_from_output(self, scheduled: Any, computed: Any) -> Any:
        if routed := computed.routed_experts:
            self.routed_experts_mgr.store_batch(routed.routing_data, routed.slot_mapping)
        requests = {id_: self.requests[id_] for id_ in scheduled.num_scheduled_tokens if id_ in self.requests}
        written = {id_: request.num_output_tokens for id_, request in requests.items()}
        batches = super().update_from_output(scheduled, computed)
        for output in (output for batch in batches.values() for output in batch.outputs):
            if output.new_token_ids and (request := requests.get(id_ := output.request_id)):
                # A token is routed in the step after the one that samples it.
                last = request.num_prompt_tokens + written[id_] - 1
                start = last if written[id_] else request.sampling_params.routed_experts_prompt_start
                end = last + len(output.new_token_ids)
                output.routed_experts = self.routed_experts_mgr.get(self._re_block_ids[id_], end, start)
        self._re_block_ids = {id_: each for id_, each in self._re_block_ids.items() if id_ in self.requests}
        return batches


class OmniARAsyncScheduler(OmniARScheduler, omni_ar_scheduler.OmniARAsyncScheduler):  # type: ignore[misc]
    pass
