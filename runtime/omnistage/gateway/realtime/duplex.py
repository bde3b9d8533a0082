"""A session with a full-duplex model, which keeps the conversation itself. Events pass through both ways."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import WSCloseCode

from omnistage.chunks import Data
from omnistage.gateway.pipeline import Pipeline, PipelineRequest
from omnistage.gateway.reading import values_of
from omnistage.gateway.realtime.outbox import ROOM_BYTES, Goodbye, Outbox, as_failure
from omnistage.gateway.realtime.session import MAX_SECONDS
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import invalid
from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure
from omnistage.routing.plan import plan_session
from omnistage.routing.run import Run
from omnistage.spec.graph import Graph
from omnistage.transport.codec import to_record

_MAX_UNSENT_BYTES = 32 << 20


def is_duplex(graph: Graph, query: Mapping[str, str]) -> bool:
    """As at vLLM-Omni's own server, `?duplex=0` asks such a model for a session in turns."""
    offered = any(node.duplex for node in graph.nodes)
    asked = query.get("duplex", str(offered)).lower() in ("1", "true", "on")
    if asked and not offered:
        message = "this pipeline answers in turns; a full-duplex model has `session-mode: duplex` in its args"
        raise invalid("duplex", message, "unsupported_parameter")
    return asked and "intent" not in query


class DuplexSession:
    between_turns = False
    """No client can take the model's state along, so a drain lets it run for as long as it may."""
    size = 0
    """Its run counts what it holds."""

    def __init__(
        self, pipeline: Pipeline, id_: str, query: Mapping[str, str], preset: dict[str, Any], outbox: Outbox
    ) -> None:
        self.outbox = outbox
        self.goodbye: Goodbye | None = None
        opening = {
            "model": pipeline.model_named(query.get("model")),
            "query": {name: query[name] for name in ("model", "autostart", "resume") if name in query},
            "session": preset,
        }
        ask = PipelineRequest(
            id=id_,
            plan=plan_session(pipeline.graph),
            chunks=[Data(opening)],
            streamed=True,
            affinity=Affinity.of(id_, is_new=True),
            session_seconds=MAX_SECONDS + pipeline.config.drain_seconds,
        )
        self._run: asyncio.Future[Run | None] = asyncio.get_running_loop().create_future()
        self._relay = asyncio.create_task(self._relay_events(pipeline, ask))

    async def handle(self, fields: dict[str, Any], claim: Claim) -> None:
        if run := await self._run:
            if run.trim_input() > _MAX_UNSENT_BYTES:
                raise Failure(429, "events come faster than the model takes them", code="buffers_full")
            run.add_input([to_record(Data(fields))], False)

    def close(self) -> None:
        self._relay.cancel()

    async def _relay_events(self, pipeline: Pipeline, ask: PipelineRequest) -> None:
        try:
            async with pipeline.run(ask) as reading:
                self._run.set_result(reading.run)
                while batches := await reading.read():
                    for _, records in batches:
                        for event in values_of(records):
                            self.outbox.pass_on(bytes(event))
                    await self.outbox.below(ROOM_BYTES)
            self.goodbye = WSCloseCode.OK, "the session has ended"
        except Exception as error:
            self.outbox.send_error(failure := as_failure(error, ask.id))
            is_full = failure.status in (429, 503)
            code = WSCloseCode.TRY_AGAIN_LATER if is_full else WSCloseCode.INTERNAL_ERROR
            self.goodbye = code, "the model has no room" if is_full else "the session has failed"
        finally:
            if not self._run.done():
                self._run.set_result(None)
