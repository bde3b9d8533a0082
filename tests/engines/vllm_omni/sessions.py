"""A client of a full-duplex session."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import websockets

from tests.gateway.realtime.talking import message

AUDIO, TEXT = "response.output_audio.delta", "response.output_audio_transcript.delta"


class Session:
    def __init__(self, socket):
        self.socket, self.events = socket, []

    async def send(self, type_, **fields):
        await self.socket.send(json.dumps({"type": type_, **fields}))

    async def until(self, type_):
        async with asyncio.timeout(90):
            while (event := json.loads(await self.socket.recv()))["type"] != type_:
                assert event["type"] != "error", event
                self.events.append(event)
        self.events.append(event)
        return event

    async def say(self, pcm):
        for start in range(0, len(pcm), 6400):
            await self.send(
                "input_audio_buffer.append", audio=base64.b64encode(pcm[start : start + 6400]).decode()
            )

    async def ask(self, text, **response):
        await self.send("conversation.item.create", item=message(text))
        await self.send("response.create", response=response)

    async def answer(self, status="completed"):
        """Its text and its sound."""
        self.events.clear()
        response = (await self.until("response.done"))["response"]
        assert response["status"] == status
        text = "".join(e["delta"] for e in self.events if e["type"] in (TEXT, "response.output_text.delta"))
        sound = b"".join(base64.b64decode(e["delta"]) for e in self.events if e["type"] == AUDIO)
        if sound:
            await self.send("playback.ack", response_id=response["id"], played_ms=len(sound) // 48 + 100)
        return text, sound


@asynccontextmanager
async def connected(running, query=""):
    async with websockets.connect(f"ws{running.url[4:]}/v1/realtime{query}", max_queue=None) as socket:
        yield Session(socket)


@asynccontextmanager
async def opened(running, **settings):
    async with connected(running) as session:
        await session.send("session.update", session={"turn_detection": None} | settings)
        session.created = await session.until("session.created")
        yield session
