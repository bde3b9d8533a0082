"""Talk with a voice pipeline: python examples/talk.py [http://localhost:8000/v1]

It needs `pip install 'openai[realtime]'`, SoX for the microphone and the speakers, and headphones.
"""

import asyncio
import base64
import os
import sys
from subprocess import PIPE
from time import monotonic

from openai import AsyncOpenAI

PCM = ["-q", "-t", "raw", "-r", "24000", "-e", "signed", "-b", "16", "-c", "1", "-"]


async def listen(connection, microphone):
    while piece := await microphone.stdout.read(4800):
        await connection.input_audio_buffer.append(audio=base64.b64encode(piece).decode())
    await connection.close()


async def answer(connection):
    speakers, item, sent, ends_at = None, None, 0, 0
    async for event in connection:
        if event.type == "response.output_audio.delta":
            speakers = speakers or await asyncio.create_subprocess_exec("play", *PCM, stdin=PIPE)
            speakers.stdin.write(pcm := base64.b64decode(event.delta))
            sent = (sent if item == event.item_id else 0) + len(pcm) / 48_000
            item, ends_at = event.item_id, max(ends_at, monotonic()) + len(pcm) / 48_000
        elif event.type == "input_audio_buffer.speech_started" and (unplayed := ends_at - monotonic()) > 0:
            speakers.kill()
            speakers, ends_at = None, 0
            heard = max(int(1000 * (sent - unplayed)), 0)
            await connection.conversation.item.truncate(item_id=item, content_index=0, audio_end_ms=heard)
        elif event.type == "conversation.item.input_audio_transcription.completed":
            print(f"\n> {event.transcript}")
        elif event.type == "response.output_audio_transcript.delta":
            print(event.delta, end="", flush=True)
        elif event.type == "error":
            print(event.error.message, file=sys.stderr)


async def main(url="http://localhost:8000/v1"):
    client = AsyncOpenAI(base_url=url, api_key=os.environ.get("OMNISTAGE_API_KEY", "unused"))
    async with client.realtime.connect() as connection:
        microphone = await asyncio.create_subprocess_exec("rec", *PCM, stdout=PIPE)
        await asyncio.gather(listen(connection, microphone), answer(connection))


asyncio.run(main(*sys.argv[1:]))
