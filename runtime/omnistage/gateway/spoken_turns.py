"""Earlier spoken turns: each is run through the stages in front of those that read the conversation."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, cast

from aiohttp import web
from msgspec import json

from omnistage.chunks import Audio, Chunk, Text
from omnistage.gateway.media.audio_out import as_wav
from omnistage.gateway.pipeline import Pipeline, PipelineRequest, new_id
from omnistage.gateway.reading import Reading, values_of
from omnistage.gateway.server.budget import Claim
from omnistage.routing.taps import TapPlanner, Taps
from omnistage.spec.base import REQUEST
from omnistage.spec.graph import Node
from omnistage.transport.codec import AUDIO, TEXT, to_chunk

Part = dict[str, Any]

_CACHE_CHARACTERS = 32 << 20
_ENTRY_CHARACTERS = 200


def text_bytes(text: str) -> int:
    """At most, in memory."""
    return len(text) if text.isascii() else 4 * len(text)


@dataclass
class Context:
    """All that a turn is heard with."""

    system: Sequence[Mapping[str, Any]]
    stage_params: Mapping[str, Any]
    metadata: Mapping[str, Any]

    @cached_property
    def digest(self) -> bytes:
        return sha256(json.encode((self.system, self.metadata)) + self.digest_of_params).digest()

    @cached_property
    def digest_of_params(self) -> bytes:
        return sha256(json.encode(self.stage_params)).digest()


@dataclass(frozen=True, slots=True)
class Yielded:
    """By one stage, for one turn."""

    text: str = ""
    wav: str = ""
    """In base64."""

    @property
    def size(self) -> int:
        return text_bytes(self.text) + len(self.wav)


@dataclass(eq=False)
class SpokenTurn:
    """Stands for a recording in a message, until it is known which stage the message is for."""

    yielded: Mapping[str, Yielded] = field(default_factory=dict)
    """By stage. Under `request`, the recording."""
    as_typed: str = ""
    """In the last turn: the text that enters the graph in place of the recording."""

    def parts_for(self, node: Node, planner: TapPlanner) -> list[Part]:
        taps = planner.of(node)
        if taps.keys() - self.yielded.keys():  # its transcript failed, or is not there yet
            taps = {REQUEST: AUDIO} if planner.takes_recording(node) else {}
        parts: list[Part] = []
        for stage, kinds in sorted(taps.items()):
            given = self.yielded.get(stage, Yielded())
            if kinds & TEXT and given.text:
                parts.append({"type": "text", "text": given.text})
            if kinds & AUDIO and given.wav:
                parts.append({"type": "input_audio", "input_audio": {"data": given.wav, "format": "wav"}})
        return parts


def messages_around(system: Sequence[Mapping[str, Any]]) -> Callable[[Node], Sequence[Mapping[str, Any]]]:
    """A turn is heard on its own, under the conversation's system messages."""
    messages = [*system, {"role": "user", "content": [{"type": "input_audio"}]}]
    return lambda node: messages if node.reads_messages else []


async def read_taps(
    run: Reading,
    claim: Claim,
    on_text: Callable[[str, str], None] | None = None,
    data: list[Any] | None = None,
) -> dict[str, Yielded]:
    """`on_text` gets a stage's name and each piece of its text, and `data` the values of such outputs."""
    texts: dict[str, list[str]] = {placement.name: [] for placement in run.answer.outputs.values()}
    sounds: dict[str, list[Audio]] = {stage: [] for stage in texts}
    while batches := await run.read():
        for output, records in batches:
            claim.take_for_answer(sum(record.size for record in records) * run.run.spec.streamed)
            if output == "data" and data is not None:
                data += values_of(records)
                continue
            stage = run.answer.outputs[output].name
            chunks = [to_chunk(record, stage) for record in records]
            sounds[stage] += [chunk for chunk in chunks if isinstance(chunk, Audio)]
            if text := "".join(chunk.text for chunk in chunks if isinstance(chunk, Text)):
                texts[stage].append(text)
                if on_text:
                    on_text(stage, text)
    return {
        stage: Yielded("".join(texts[stage]), await as_wav(sounds[stage], claim) if sounds[stage] else "")
        for stage in texts
    }


class SpokenTurns:
    """A client sends its earlier turns again with every new one, and each is heard once."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._cache: OrderedDict[tuple[bytes, str, int], Yielded] = OrderedDict()
        self._room = _CACHE_CHARACTERS

    async def hear(
        self,
        identity: bytes,
        decode: Callable[[Claim], Awaitable[Audio]],
        taps: Taps,
        context: Context,
        claim: Claim,
    ) -> SpokenTurn:
        """`identity` is a digest of the recording."""
        planner = self._pipeline.taps
        chunks: list[Chunk] = []
        yielded, missing, keys = {}, {}, {}
        for stage, kinds in taps.items():
            if stage == REQUEST:
                chunks.append(await decode(claim))
                yielded[stage] = Yielded(wav=await as_wav(cast(list[Audio], chunks), claim))
                continue
            sees_more = any(step.node.reads_messages for step in planner.plan({stage: kinds}))
            keys[stage] = key = (
                identity + (context.digest if sees_more else context.digest_of_params),
                stage,
                kinds,
            )
            if key in self._cache:
                self._cache.move_to_end(key)
                yielded[stage] = self._cache[key]
            else:
                missing[stage] = kinds
        if missing:
            ask = PipelineRequest(
                id=new_id(),
                plan=planner.plan(missing),
                chunks=chunks or [await decode(claim)],
                streamed=False,
                messages=messages_around(context.system),
                stage_params=context.stage_params,
                metadata=context.metadata,
            )
            async with self._pipeline.run(ask, claim) as run:
                yielded |= await read_taps(run, claim)
            for stage in missing:
                self._keep(keys[stage], yielded[stage])
        return SpokenTurn(yielded)

    def _keep(self, key: tuple[bytes, str, int], yielded: Yielded) -> None:
        if key not in self._cache:
            self._cache[key] = yielded
            self._room -= yielded.size + _ENTRY_CHARACTERS
        while self._room < 0:
            self._room += self._cache.popitem(last=False)[1].size + _ENTRY_CHARACTERS


SPOKEN_TURNS = web.AppKey("spoken_turns", SpokenTurns)
