"""Ask a voice pipeline a spoken question: python examples/ask.py question.wav [http://localhost:8000/v1]"""

import base64
import sys
import wave
from pathlib import Path

from openai import OpenAI

question = Path(sys.argv[1])
client = OpenAI(base_url=sys.argv[2] if len(sys.argv) > 2 else "http://localhost:8000/v1", api_key="unused")

recording = {"data": base64.b64encode(question.read_bytes()).decode(), "format": question.suffix[1:]}
stream = client.chat.completions.create(
    model="voice",
    messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": recording}]}],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "pcm16"},
    temperature=0,
    stream=True,
)
with wave.open("answer.wav", "wb") as answer:
    answer.setparams((1, 2, 24_000, 0, "NONE", ""))
    for event in stream:
        for choice in event.choices:
            print(choice.delta.content or "", end="", flush=True)
            if speech := (choice.delta.model_dump().get("audio") or {}).get("data"):
                answer.writeframes(base64.b64decode(speech))
print()
