"""POST /v1/responses: a chat in the shapes of OpenAI's Responses API. Nothing is stored."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import time
from typing import Any

from aiohttp import web

from omnistage.gateway.openai.chat import ask_for
from omnistage.gateway.openai.responses.body import ResponseBody
from omnistage.gateway.openai.responses.output import Event, Output
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.replies import EVENT_STREAM, Piece, answer_reply, event_pieces, stream_reply
from omnistage.routing.failure import Failure
from omnistage.transport.codec import to_chunk

_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


async def responses(request: web.Request) -> web.StreamResponse:
    pipeline, fields = request.app[PIPELINE], await read_json(request)
    for name in ("previous_response_id", "conversation"):
        if fields.get(name) is not None:
            raise unsupported(name, "nothing is stored here; send the earlier items in `input`")
    body = parse_body(request, fields, ResponseBody)
    head = body.shown() | {"model": pipeline.model_named(body.model), "created_at": int(time())}
    output = Output(body.request_id or request[REQUEST_ID], head, body.include_reasoning)
    try:
        async with pipeline.run(await ask_for(request, body.as_chat()), request[CLAIM]) as reading:
            batches = _batches(reading, output, request[CLAIM])
            if body.stream:
                return await stream_reply(request, EVENT_STREAM, _events(batches, output))
            async for _ in batches:
                pass
            return answer_reply(output.response)
    except Failure as failure:
        raise _in_own_words(failure) from None


async def _batches(reading: Reading, output: Output, claim: Claim) -> AsyncGenerator[list[Event], None]:
    while batches := await reading.read():
        records = [record for name, records in batches if name == "text" for record in records]
        if reading.run.spec.streamed:  # the last events repeat all of it
            claim.take_for_answer(sum(len(record.head) for record in records))
        if events := [event for record in records for event in output.add(to_chunk(record, "text"))]:
            yield events
    if reading.answer.heard_no_speech:
        raise invalid("input", "the recording holds no speech, so there is nothing to answer", "no_speech")
    yield output.finish(reading.answer.end)


async def _events(
    batches: AsyncGenerator[list[Event], None], output: Output
) -> AsyncGenerator[list[Piece], None]:
    lead, number = output.opening(), 0

    def encoded(events: list[Event]) -> list[Piece]:
        nonlocal number
        pieces: list[Any] = []
        for event in events:
            pieces += (
                f"event: {event['type']}\n".encode(),
                *event_pieces(event | {"sequence_number": number}),
            )
            number += 1
        return pieces

    try:
        async with aclosing(batches):
            async for events in batches:
                yield encoded(lead + events)
                lead = []
    except Failure as failure:
        if not lead:  # or else it gets a status of its own
            yield encoded(output.fail(failure))
        raise


def _in_own_words(failure: Failure) -> Failure:
    """A message's number is not its item's, so a path into `messages` is left out."""
    if not (param := failure.param) or not (own := _OWN_NAMES.get(re.split(r"[.\[]", param)[0])):
        return failure
    failure.param, failure.args = own, (str(failure).replace(f"{param}: ", f"{own}: ", 1),)
    return failure
