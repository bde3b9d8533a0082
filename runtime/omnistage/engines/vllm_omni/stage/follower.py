"""The engine of a `vllmOmni` stage's follower. Its ranks' connectors reach the leader's worker."""

import os
from typing import TYPE_CHECKING

from omnistage.engines.context import EngineContext
from omnistage.engines.vllm_omni.life import OmniEngine
from omnistage.engines.vllm_omni.plugins import IPC_VARIABLE
from omnistage.engines.vllm_omni.stage.ipc import leader_address
from omnistage.spec.stage import Stage

if TYPE_CHECKING:
    from omnistage.engines.vllm_omni.config.deploy import Deployment


class MemberFollower(OmniEngine):
    def __init__(self, stage: Stage, engine_context: EngineContext) -> None:
        super().__init__(stage, engine_context)
        self._stage = stage

    async def setup(self) -> None:
        assert self.executor
        os.environ[IPC_VARIABLE] = leader_address(self.executor.node)
        await self.load([self._stage], self._start)

    def _start(self, deployment: "Deployment") -> None:
        from omnistage.engines.vllm_omni.stage.stage_engines import plan_stage

        plan_stage(deployment, deployment.topology.names.index(self.source.stage), self.executor)
