"""POST /v1/audio/voices and DELETE /v1/audio/voices/{name}, as vLLM-Omni has them."""

import unicodedata
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from time import time
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, json, structs

from omnistage.gateway import storage
from omnistage.gateway.media.audio import decode_audio
from omnistage.gateway.media.audio_out import as_wav
from omnistage.gateway.media.decoding import decoded
from omnistage.gateway.openai.fields import Fields, Name
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.forms import read_fields
from omnistage.gateway.storage import Storage, Stored
from omnistage.routing.failure import Failure

MAX_VOICES = 1000
SHORTEST_SECONDS, LONGEST_SECONDS = 1, 30
_KIND = "voices"

Note = Annotated[str, Meta(max_length=4096)]


class VoiceBody(Fields, kw_only=True):
    name: Annotated[str, Meta(max_length=256, pattern=r"\S")]
    consent: Name
    ref_text: Note | None = None
    speaker_description: Note | None = None
    speaker_embedding: Annotated[list[float], Meta(min_length=1, max_length=8192)] | None = None


class Voice(Stored):
    """A file's first line. Its second has the settings that a stage gets."""

    name: str
    consent: str
    created_at: int
    embedding_source: str
    ref_text: str | None = None
    speaker_description: str | None = None

    def shown(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value and key != "version"}


class UploadedVoices:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def all(self) -> list[Voice]:
        def read(folder: Path) -> list[Voice]:
            found = (storage.read(file, Voice) for file in folder.glob("*.jsonl"))
            return sorted(filter(None, found), key=lambda voice: voice.name)

        return await self._storage.use(_KIND, read) if self._storage.exists else []

    async def settings_of(self, name: str, claim: Claim) -> dict[str, Any] | None:
        def read(folder: Path) -> bytes | None:
            with suppress(FileNotFoundError), (file := _file(folder, name)).open("rb") as opened:
                storage.parse(file, opened.readline(), Voice)
                return opened.readline()
            return None

        if not self._storage.exists or not (line := await self._storage.use(_KIND, read)):
            return None
        claim.take(len(line))
        return json.decode(line, type=dict[str, Any])

    async def add(self, request: web.Request, taken: list[str]) -> Voice:
        """It takes the place of one with its name. `taken` are the names of the stages' own."""
        others = await self._storage.use(_KIND, lambda folder: {*folder.glob("*.jsonl")})
        files, fields = await read_fields(request, "audio_sample")
        body = parse_body(request, fields, VoiceBody, from_form=True)
        if bool(files) == bool(body.speaker_embedding):
            raise invalid("audio_sample", "send either this or `speaker_embedding`")
        if _key(body.name) in map(_key, taken):
            raise invalid("name", "the pipeline has a voice of that name; choose another")
        if len(others) >= MAX_VOICES and not any(file == _file(file.parent, body.name) for file in others):
            raise invalid("name", f"there are {MAX_VOICES} voices already; delete some")
        settings = body.given("ref_text", "speaker_embedding")
        if files:
            settings["ref_audio"] = await reference_audio(
                files[0], "audio_sample", request[CLAIM], is_kept=True
            )
        voice = Voice(
            name=body.name.strip(),
            created_at=int(time()),
            embedding_source="audio" if files else "direct",
            **body.given("consent", "ref_text", "speaker_description"),
        )
        lines = (json.encode(voice), b"\n", json.encode(settings), b"\n")
        await self._storage.use(_KIND, lambda folder: storage.write(_file(folder, voice.name), *lines))
        return voice

    async def delete(self, name: str) -> None:
        def delete(folder: Path) -> None:
            try:
                _file(folder, name).unlink()
            except FileNotFoundError:
                raise Failure(
                    404, f"there is no uploaded voice {name!r:.70}", code="voice_not_found"
                ) from None

        await self._storage.use(_KIND, delete)


async def reference_audio(content: bytes | str, param: str, claim: Claim, is_kept: bool = False) -> str:
    """A stage gets a checked WAV file, as a data: URL."""
    with claim.part() as decoding:
        audio = await decoded(decode_audio, content, param, decoding)
        if is_kept and not SHORTEST_SECONDS <= audio.seconds <= LONGEST_SECONDS:
            needed = f"a voice needs {SHORTEST_SECONDS} to {LONGEST_SECONDS} s of speech"
            raise invalid(param, f"{needed}, and this is {audio.seconds:.1f} s")
        wav = await as_wav([audio], decoding)
    claim.hold(len(wav))
    return f"data:audio/wav;base64,{wav}"


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def _file(folder: Path, name: str) -> Path:
    return folder / f"{sha256(_key(name).encode(errors='surrogatepass')).hexdigest()}.jsonl"
