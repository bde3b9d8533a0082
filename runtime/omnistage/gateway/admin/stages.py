"""The stages that a control call goes to, and the way to each."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Any

from msgspec import json

from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.server.errors import invalid
from omnistage.placement_protocol import CHANGES, SLEEP, UPDATE_WEIGHTS, WAKE, Outcome
from omnistage.routing.admin.collective import DESCRIBE, call_stage, next_version
from omnistage.spec.faults import suggest

_DESCRIBE_SECONDS = 5
_LEAST_SECONDS = 1


class Stages:
    def __init__(self, pipeline: Pipeline) -> None:
        self._graph, self._pools = pipeline.graph, pipeline.router.pools
        self._holds = pipeline.router.holds
        self.names = [name for node in self._graph.nodes for name in (node.name, *node.members)]

    async def describe(self) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {name: [] for name in self.names}
        for outcome in await self.call(self.names, DESCRIBE, b"{}", _DESCRIBE_SECONDS):
            if outcome.error is None:
                found[outcome.stage].append({"replica": outcome.replica, **json.decode(outcome.result)})
        return found

    async def choose(self, method: str, named: Sequence[str] | None) -> tuple[list[str], list[str]]:
        """The stages to call, and with none named, those that are known not to offer the method."""
        if named is not None:
            for name in set(named).difference(self.names):
                raise invalid("stages", f"unknown stage {name!r:.70}; {suggest(name[:70], self.names)}")
            wanted = self._with_halves(set(named)) if method == UPDATE_WEIGHTS else set(named)
            if method in (SLEEP, WAKE):  # no request gets past a model's first stage, so they wait before it
                wanted |= {node.name for node in self._graph.nodes if next(iter(node.members), None) in named}
            return [name for name in self.names if name in wanted], []
        described = await self.describe()
        skipped = [
            name
            for name, replicas in described.items()
            if replicas and all(r["state"] != "unreachable" and method not in r["methods"] for r in replicas)
        ]
        if len(skipped) == len(self.names):
            offered = sorted({m for replicas in described.values() for r in replicas for m in r["methods"]})
            raise invalid("method", f"no stage offers {method!r}; they offer {', '.join(offered) or 'none'}")
        return [name for name in self.names if name not in skipped], skipped

    async def call(
        self, names: Sequence[str], method: str, arguments: bytes, seconds: float
    ) -> list[Outcome]:
        # One version for all stages, by which prefill and decode know that their weights are the same.
        version = next_version(self._pools.values()) if method in CHANGES else 0
        held = self._to_hold(names, method)
        # A replica sees to its own requests. Those of an omni model are at several stages.
        if len(held) < 2 and not any(self._graph.by_name[name].members for name in held):
            return await self._call_each(names, method, arguments, seconds, version)
        deadline = monotonic() + seconds
        async with self._holds.over(held, version, seconds) as error:
            if error:
                return [Outcome(name, None, error=error) for name in names]
            left = max(round(deadline - monotonic(), 1), _LEAST_SECONDS)
            return await self._call_each(names, method, arguments, left, version)

    def _to_hold(self, names: Sequence[str], method: str) -> set[str]:
        """The stages that change, and those that call them. The next stage does without a helper."""
        if method not in (SLEEP, UPDATE_WEIGHTS):
            return set()
        changing = {
            name
            for name in map(self._graph.node_of, names)
            if not self._graph.by_name[name].is_helper
            and not (method == SLEEP and self._pools[name].weight_sync.asleep)
        }
        return changing | {name for name in self._pools if changing & set(self._graph.called_by([name]))}

    async def _call_each(
        self, names: Sequence[str], method: str, arguments: bytes, seconds: float, version: int
    ) -> list[Outcome]:
        calls = (
            call_stage(self._pools[name], method, arguments, seconds, version)
            if name in self._pools
            else self._relay(name, method, arguments, seconds, version)
            for name in names
        )
        return [outcome for outcomes in await asyncio.gather(*calls) for outcome in outcomes]

    async def _relay(
        self, member: str, method: str, arguments: bytes, seconds: float, version: int
    ) -> list[Outcome]:
        """Any one conductor knows all replicas of its model's stages."""
        pool = self._pools[self._graph.node_of(member)]
        if not (conductor := next((r for r in pool.replicas.values() if r.listed and r.state), None)):
            return [Outcome(member, None, error=f"it is reached through {pool.stage!r}, which is not ready")]
        reply = await conductor.call(method, arguments, seconds, version, member)
        if reply.error is not None:
            return [Outcome(member, None, error=f"through {pool.stage!r}: {reply.error}")]
        return json.decode(reply.result, type=list[Outcome])

    def _with_halves(self, names: set[str]) -> set[str]:
        """Encode, prefill and decode are one model, and can only work together with the same weights."""
        nodes = self._graph.by_name
        pairs = [
            {n.name, via} for n in nodes.values() for via in n.inputs if via in nodes and nodes[via].is_helper
        ]
        while joined := [pair for pair in pairs if pair & names and pair - names]:
            names = names.union(*joined)
        return names
