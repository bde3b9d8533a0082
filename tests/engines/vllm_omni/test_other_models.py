"""Tiny checkpoints of other families, from `omnistage init --cpu` to an answer through `omnistage up`."""

import io
import shutil
from base64 import b64decode
from contextlib import contextmanager

import numpy as np
import openai
import PIL.Image
import pytest
from safetensors.torch import load_file, save_file

from omnistage.client import Control
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import CASES, messages_of, open_stream, read

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@contextmanager
def served(kind, folder, logged="", edit=lambda stages: stages):
    document = tiny.initialised(tiny.checkpoint(kind, folder / "tiny"))
    document["spec"]["stages"] = edit(document["spec"]["stages"])
    with tiny.served(document, folder) as running:
        yield running.client.with_options(timeout=300)
        first = document["spec"]["stages"][0]["name"]
        assert Control(running.url).collective_rpc("weights_checksum", stages=[first])
        assert logged in running.log


@pytest.mark.parametrize("kind", ["qwen3-omni", "qwen2.5-omni"])
def test_an_omni_model_writes_and_speaks(kind, tmp_path):
    limits = {"max_tokens": 8, "stage_params": {"talker": {"max_tokens": 40, "ignore_eos": True}}}
    with served(kind, tmp_path) as client:
        answers = [read(open_stream(client, CASES[name], **limits)) for name in ("text", "image", "audio")]
        silent = client.chat.completions.create(
            model="tiny", messages=messages_of(CASES["text"]), max_tokens=8
        )
        first, second, *_ = answers[0][0].text.split()
        stopped, samples = read(open_stream(client, CASES["text"], stop=[second], **limits))
    assert (stopped.text.split(), samples.std() > 0) == ([first], True)
    assert len({answer.text for answer, _ in answers}) == 3
    assert silent.choices[0].message.content == answers[0][0].text
    for answer, samples in answers:
        assert answer.tokens == 8
        assert len(samples) > 10_000
        assert samples.std() > 0


def test_qwen3_tts_reads_aloud(tmp_path):
    with served("qwen3-tts", tmp_path) as client:

        def speak(text, voice):
            extra = {"seed": 1, "max_new_tokens": 30}
            reply = client.audio.speech.create(
                model="tiny", input=text, voice=voice, response_format="pcm", extra_body=extra
            )
            return reply.content

        first = speak("Hello there.", "vivian")
        assert np.frombuffer(first, "<i2").std() > 0
        assert len(first) > 24_000
        assert speak("Hello there.", "vivian") == first
        assert first not in (speak("Hello there.", "ryan"), speak("Goodbye now.", "vivian"))
        with pytest.raises(openai.BadRequestError, match="ryan, vivian"):
            speak("Hello there.", "nobody")


def test_qwen3_tts_takes_new_weights_for_its_codec_too_which_has_files_of_its_own(tmp_path):
    document = tiny.initialised(old := tiny.checkpoint("qwen3-tts", tmp_path / "tiny"))
    weights = load_file(file := shutil.copytree(old, tmp_path / "new") / "speech_tokenizer/model.safetensors")
    save_file({name: each.roll(1, 0) if each.ndim else each for name, each in weights.items()}, file)
    with tiny.served(document, tmp_path) as running:
        sounds, options = [], {"response_format": "pcm", "extra_body": {"seed": 1, "max_new_tokens": 30}}
        for path in (None, tmp_path / "new", old):
            if path:
                Control(running.url).update_weights(str(path))
            sounds += [
                running.client.audio.speech.create(model="tiny", input="Hi.", voice="ryan", **options).content
            ]
    assert sounds[0] == sounds[2] != sounds[1]
    assert len(sounds[0]) == len(sounds[1])


AGENT = """
import asyncio

from omnistage import Engine, Text

class Agent(Engine):
    async def generate(self, request):
        settings = {"voice": "vivian", "seed": 1, "max_new_tokens": 30}
        heard = asyncio.Event()

        async def written():
            yield Text("Hello there. Good")
            await heard.wait()
            yield Text("bye now.")

        text = written() if (await anext(request.input)).text == "streamed" else Text("Hello there.")
        async for chunk in request.call("code2wav", text, params=settings):
            heard.set()
            yield chunk
"""


def test_a_stage_calls_qwen3_tts_which_speaks_while_the_text_is_written(tmp_path):
    def called(stages):
        agent = {
            "name": "agent",
            "calls": ["code2wav"],
            "output": "audio",
            "python": {"class": "agent:Agent"},
        }
        return [*(stage | {"output": None} for stage in stages), agent]

    (tmp_path / "agent.py").write_text(AGENT)
    with served("qwen3-tts", tmp_path, edit=called) as client:
        sound, streamed = (
            client.audio.speech.create(model="tiny", input=how, voice="any", response_format="pcm").content
            for how in ("whole", "streamed")
        )
    assert streamed.startswith(sound)
    assert len(streamed) > len(sound) + 24_000
    assert len(sound) > 24_000
    assert np.frombuffer(sound, "<i2").std() > 0


def test_bagel_draws_from_the_thinkers_cache(tmp_path):
    """Without the cache it would draw all the same, so only its log tells."""
    with served("bagel", tmp_path, logged="Successfully received KV cache") as client:

        def draw(prompt):
            extra = {"seed": 1, "num_inference_steps": 3}
            reply = client.images.generate(model="tiny", prompt=prompt, size="48x32", extra_body=extra)
            return np.asarray(PIL.Image.open(io.BytesIO(b64decode(reply.data[0].b64_json))), int)

        cat, dog, again = map(draw, ["A cat", "A dog on a hill", "A cat"])
    assert cat.shape == (32, 48, 3)
    assert (cat == again).all()
    assert abs(cat - dog).mean() > 5
