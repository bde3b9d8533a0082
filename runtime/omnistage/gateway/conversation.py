"""A chat request's messages: the last user turn becomes chunks, and the rest is made readable for stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any, cast

from omnistage.chunks import Audio, Chunk, Image, Text, Video
from omnistage.gateway.audio_ids import transcript_in
from omnistage.gateway.media.audio import decode_audio, decode_pcm16
from omnistage.gateway.media.decoding import decoded, size_of
from omnistage.gateway.media.images import decode_image, decode_image_with_url
from omnistage.gateway.media.urls import Fetcher, is_inline
from omnistage.gateway.media.videos import decode_video, has_sound, plain_video_url
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.tasks import all_of, in_thread, own_turn
from omnistage.gateway.spoken_turns import Context, SpokenTurn, SpokenTurns
from omnistage.gateway.stage_context import MAX_CONTEXT_BYTES, too_long
from omnistage.routing.plan import Plan
from omnistage.routing.taps import TapPlanner
from omnistage.spec.base import MEDIA_KINDS, REQUEST
from omnistage.spec.graph import Node

Message = dict[str, Any]

MAX_MEDIA_PARTS = 256
MAX_PARTS = 20_000
MAX_NEW_PARTS = 1024
"""In the last user message, where each becomes a chunk."""
MAX_DECODED_BYTES = 512 << 20
ROLES = ("system", "developer", "user", "assistant", "tool")
_HEARD_AT_ONCE = 4
_LOW_DETAIL_SIDE = 512
_PIECE = 1 << 20
_MESSAGES_AT_ONCE = 256


@dataclass(eq=False)
class _Media:
    kind: str
    data: str | bytes
    """Base64 or a URL as the client sent it, or the file once it is fetched."""
    remote: bool
    raw_pcm: bool
    longest_side: int | None
    param: str
    parts: list[Any]
    place: int

    def digest(self) -> bytes:
        digest = sha256(f"{self.raw_pcm} {self.remote} ".encode())
        for start in range(0, len(self.data), _PIECE):
            piece = self.data[start : start + _PIECE]
            digest.update(piece.encode() if isinstance(piece, str) else piece)
        return digest.digest()

    def as_url(self, content: bytes) -> tuple[int, str]:
        """With its size once it is decoded."""
        if self.kind == "video":
            return size_of(video := decode_video(content)), plain_video_url(video)
        image, url = decode_image_with_url(content, self.longest_side)
        return size_of(image), url

    async def decode(self, claim: Claim) -> Audio | Image | Video:
        decode: Callable[[bytes], Audio | Image | Video] = decode_video
        if self.kind == "image":
            decode = partial(decode_image, longest_side=self.longest_side)
        elif self.kind == "audio":
            decode = decode_pcm16 if self.raw_pcm else decode_audio
        return await decoded(decode, self.data, self.param, claim)


class Conversation:
    def __init__(self, messages: list[Message], planner: TapPlanner, claim: Claim) -> None:
        self._messages, self._claim = messages, claim
        self._planner, self._has_spoken_turns = planner, False
        self._decoded_bytes = self._inline_bytes = 0
        self._media: list[_Media] = []
        if sum(len(each["content"]) for each in messages if type(each.get("content")) is list) > MAX_PARTS:
            raise invalid("messages", f"more than {MAX_PARTS:,} parts")
        for index, message in enumerate(messages):
            self._check(message, f"messages[{index}]")
        if len(self._media) > MAX_MEDIA_PARTS:
            raise invalid(
                "messages", f"more than {MAX_MEDIA_PARTS} recordings and pictures", "too_many_media"
            )
        last = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if last is None:
            raise invalid("messages", "there is no message with the role `user`")
        if not isinstance(last["content"], str) and len(last["content"]) > MAX_NEW_PARTS:
            raise invalid("messages", f"the last message from the user has more than {MAX_NEW_PARTS} parts")
        self._turn: str | list[Any] = last["content"]
        self._sort_by_turn()

    def _sort_by_turn(self) -> None:
        self._now = {media.place: media for media in self._media if media.parts is self._turn}
        self._earlier = [media for media in self._media if media.parts is not self._turn]

    @property
    def kinds(self) -> set[str]:
        if isinstance(self._turn, str):
            return {"text"}
        return {MEDIA_KINDS.get(_as_typed(part)["type"], "text") for part in self._turn}

    @property
    def has_media(self) -> bool:
        return bool(self._media)

    @property
    def has_video(self) -> bool:
        return any(media.kind == "video" for media in self._media)

    async def fetch(self, fetcher: Fetcher) -> None:
        if remote := [media for media in self._media if media.remote]:
            files = await fetcher.fetch([(str(media.data), media.param) for media in remote], self._claim)
            for media, file in zip(remote, files, strict=True):
                media.data = file

    async def add_sound_tracks(self) -> None:
        """Each video's sound becomes a recording that follows it, as if the client had sent both."""
        for video in [media for media in self._media if media.kind == "video"]:
            if not await decoded(has_sound, video.data, video.param, self._claim):
                continue
            for media in self._media:
                media.place += media.parts is video.parts and media.place > video.place
            sound = replace(video, kind="audio", raw_pcm=False, place=video.place + 1)
            video.parts.insert(sound.place, {"type": "input_audio"})
            self._media.insert(self._media.index(video) + 1, sound)
        self._sort_by_turn()

    async def chunks(self) -> list[Chunk]:
        """In `messages`, a media part of this turn keeps only its type: the data travels once, as a chunk."""
        if len(self._messages) > _MESSAGES_AT_ONCE:
            await own_turn()  # checking them has taken this one
        if isinstance(self._turn, str):
            return [Text(self._turn)]
        if self._has_spoken_turns and not self._now:  # a realtime turn, which pauses have cut into parts
            return [Text("\n".join(_as_typed(part)["text"] for part in self._turn))]
        chunks: list[Chunk] = []
        for place, part in enumerate(self._turn):
            if place not in self._now:
                chunks.append(Text(_as_typed(part)["text"]))
                continue
            chunks.append(await self._decode(self._now[place], self._claim))
            self._turn[place] = {"type": part["type"]}
        return chunks

    async def read_earlier_turns(
        self, plan: Plan, spoken_turns: SpokenTurns, stage_params: dict[str, Any], metadata: dict[str, Any]
    ) -> None:
        if not self._earlier:
            return
        nodes = [step.node for step in plan]
        taps = self._planner.of_all(nodes)
        spoken = [media for media in self._earlier if media.kind == "audio"]
        self._earlier = [media for media in self._earlier if media.kind != "audio"]
        for media in [*self._earlier, *spoken]:
            if not (taps and media in spoken) and not any(media.kind in node.accepts for node in nodes):
                raise invalid(media.param, f"no stage that this request needs takes {media.kind}")
        for media in self._earlier:
            await self._inline(media)
        system = [message for message in self._messages if message["role"] in ("system", "developer")]
        context = Context(system, stage_params, metadata)

        async def hear(media: _Media) -> None:
            async def decode(claim: Claim) -> Audio:
                return cast(
                    Audio, await (self._decode(media, claim) if REQUEST in taps else media.decode(claim))
                )

            identity = await in_thread(media.digest)
            with self._claim.part() as claim:
                turn = await spoken_turns.hear(identity, decode, taps, context, claim)
            self._add_to_messages(sum(yielded.size for yielded in turn.yielded.values()))
            media.parts[media.place], self._has_spoken_turns = turn, True

        await all_of([hear(media) for media in spoken], _HEARD_AT_ONCE)

    def for_stage(self, node: Node) -> list[Message]:
        if not node.reads_messages:
            return []
        unfit = {id(media.parts[media.place]) for media in self._earlier if media.kind not in node.accepts}
        if not (unfit or self._has_spoken_turns):
            return self._messages
        messages = self._messages.copy()
        for index, message in enumerate(messages):
            if isinstance(message.get("content"), list):
                parts = [part for part in message["content"] if id(part) not in unfit]
                messages[index] = message | {"content": self._spelt_out(parts, node, index)}
        return messages

    def _spelt_out(self, parts: list[Any], node: Node, index: int) -> list[Any]:
        turns = [part for part in parts if isinstance(part, SpokenTurn)]
        spelt: list[Any] = []
        for part in parts:
            if not isinstance(part, SpokenTurn):
                spelt.append(part)
            elif node.name not in self._planner.after_answer:
                spelt += part.parts_for(node, self._planner)
            elif part is turns[0]:
                spelt += self._answer_to(index)
        return spelt or [{"type": "text", "text": ""}]

    def _answer_to(self, index: int) -> list[Any]:
        for place in range(index + 1, len(self._messages)):
            message = self._messages[place]
            if message["role"] == "user":
                break
            if message["role"] == "assistant" and (content := message["content"]):
                return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
        return []

    async def _decode(self, media: _Media, claim: Claim) -> Audio | Image | Video:
        self._count(size_of(chunk := await media.decode(claim)))
        return chunk

    def _count(self, size: int) -> None:
        self._decoded_bytes += size
        if self._decoded_bytes > MAX_DECODED_BYTES:
            raise invalid("messages", f"the media take more than {MAX_DECODED_BYTES >> 20} MiB once decoded")

    def _add_to_messages(self, size: int) -> None:
        """Small files can grow a hundredfold, and to find that out by encoding them would stop the loop."""
        self._inline_bytes += size
        if self._inline_bytes > MAX_CONTEXT_BYTES:
            raise too_long()
        self._claim.take(size)

    async def _inline(self, media: _Media) -> None:
        """An earlier turn's media stay in `messages`. A stage gets only what decodes, and no URL to fetch."""
        size, url = await decoded(media.as_url, media.data, media.param, self._claim)
        self._count(size)
        self._add_to_messages(len(url))
        media.parts[media.place] = {"type": f"{media.kind}_url", f"{media.kind}_url": {"url": url}}

    def _check(self, message: Message, param: str) -> None:
        role, content = message.get("role"), message.get("content")
        if role not in ROLES:
            raise invalid(f"{param}.role", f"must be one of {', '.join(ROLES)}")
        if role == "assistant":
            audio = message.pop("audio", None)
            if audio is not None and not content:
                message["content"] = _transcript(audio, f"{param}.audio.id")
                return
            if content is None or content == []:
                message["content"] = ""
                return
        if isinstance(content, list) and content:
            for place in range(len(content)):
                self._check_part(content, place, role, f"{param}.content[{place}]")
        elif not isinstance(content, str):
            raise invalid(f"{param}.content", "must be a string, or a list with at least one part")

    def _check_part(self, parts: list[Any], place: int, role: str, param: str) -> None:
        part = parts[place]
        if isinstance(part, SpokenTurn):  # from a realtime session
            self._has_spoken_turns = True
            return
        type_ = part.get("type") if isinstance(part, dict) else None
        if type_ == "text" or (type_ == "refusal" and role == "assistant"):
            if not isinstance(part.get(type_), str):
                raise invalid(f"{param}.{type_}", "must be a string")
            parts[place] = {"type": "text", "text": part[type_]}
            return
        if not isinstance(type_, str) or type_ not in MEDIA_KINDS or role != "user":
            types = ", ".join(["text", *MEDIA_KINDS]) if role == "user" else "text"
            raise invalid(f"{param}.type", f"a part of a message from the {role} is one of: {types}")
        key = "data" if type_ == "input_audio" else "url"
        if isinstance(part.get(type_), str) and key == "url":
            part[type_] = {"url": part[type_]}
        holder, param = part.get(type_), f"{param}.{type_}"
        if not isinstance(holder, dict) or not isinstance(data := holder.get(key), str):
            raise invalid(f"{param}.{key}", "must be a string")
        if (detail := holder.get("detail")) not in (None, "auto", "low", "high", "original"):
            raise invalid(f"{param}.detail", "must be one of auto, low, high, original")
        media = _Media(
            kind=MEDIA_KINDS[type_],
            data=data,
            remote=key == "url" and not is_inline(data),
            raw_pcm=holder.get("format") in ("pcm16", "pcm"),
            longest_side=_LOW_DETAIL_SIDE if detail == "low" else None,
            param=f"{param}.{key}",
            parts=parts,
            place=place,
        )
        self._media.append(media)


def _as_typed(part: Any) -> Any:
    return {"type": "text", "text": part.as_typed} if isinstance(part, SpokenTurn) else part


def _transcript(audio: Any, param: str) -> str:
    id_ = audio.get("id") if isinstance(audio, dict) else None
    if not isinstance(id_, str) or (transcript := transcript_in(id_)) is None:
        raise invalid(param, "this is not the audio.id of an answer from omnistage; send its text as content")
    return transcript
