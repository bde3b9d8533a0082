"""Tiny diffusion models, from `omnistage init --cpu` to an answer, against vLLM-Omni's own run."""

import io
from base64 import b64decode
from contextlib import contextmanager

import av
import httpx
import numpy as np
import openai
import PIL.Image
import pytest
import soundfile

from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import picture
from tests.engines.vllm_omni.upstream_diffusion import EDITORS, FRAMES, HEIGHT, PROMPT, SETTINGS, WIDTH

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ASKED = {"model": "tiny", "size": f"{WIDTH}x{HEIGHT}"}


@contextmanager
def served(kind, folder):
    """Also gives a function that waits for upstream's answer."""
    model = tiny.checkpoint(kind, folder / "tiny", "omni_tiny_diffusion.py")
    out, log = folder / "upstream.npy", folder / "upstream.log"
    command = ("-m", "tests.engines.vllm_omni.upstream_diffusion", model, out, kind)
    with (
        tiny.in_background(log, *command) as process,
        tiny.served(tiny.initialised(model), folder) as running,
    ):

        def upstreams():
            process.wait(1200)
            assert out.exists(), log.read_text()[-6000:]
            return np.load(out)

        yield running, upstreams


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return "picture.png", file.getvalue()


def pixels(reply):
    return np.asarray(PIL.Image.open(io.BytesIO(b64decode(reply.data[0].b64_json))))


@pytest.mark.parametrize("kind", ["stable-diffusion-3", "flux", "qwen-image"])
def test_a_picture_is_upstreams(kind, tmp_path):
    with served(kind, tmp_path) as (running, upstreams):
        images, asked = running.client.images, ASKED | {"extra_body": SETTINGS}
        cat, dog = (pixels(images.generate(prompt=prompt, **asked)) for prompt in (PROMPT, "Two dogs"))
        assert np.array_equal(cat, upstreams())
        assert not np.array_equal(cat, dog)
        with pytest.raises(openai.BadRequestError, match="takes no picture"):
            images.edit(image=png(1), prompt=PROMPT, **asked)


@pytest.mark.parametrize("kind", ["flux-kontext", "qwen-image-edit"])
def test_an_edit_is_upstreams(kind, tmp_path):
    with served(kind, tmp_path) as (running, upstreams):
        first, second = (
            pixels(running.client.images.edit(image=png(seed), prompt=PROMPT, extra_body=SETTINGS, **ASKED))
            for seed in (1, 2)
        )
        assert np.array_equal(first, upstreams())
        assert not np.array_equal(first, second)


@pytest.mark.parametrize("kind", ["wan", "wan-image-to-video"])
@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_video_is_upstreams(kind, tmp_path):
    with served(kind, tmp_path) as (running, upstreams):
        videos, start = running.client.videos, {"input_reference": png(1)} if kind in EDITORS else {}

        def brightness(seed):
            """H.264 keeps little of the colour of noise."""
            settings = SETTINGS | {"num_frames": FRAMES, "fps": 5, "seed": seed}
            job = videos.create_and_poll(prompt=PROMPT, extra_body=settings, **start, **ASKED)
            assert (job.status, job.seconds, job.size) == ("completed", "1", ASKED["size"]), job.error
            with av.open(io.BytesIO(videos.download_content(job.id).content)) as file:
                return np.stack([frame.to_ndarray(format="gray") for frame in file.decode(video=0)])

        expected = upstreams() @ [0.299, 0.587, 0.114] * 255
        same, other = (abs(brightness(seed) - expected).mean() for seed in (1, 2))
        assert same < other / 3


def test_a_sound_is_upstreams(tmp_path):
    with served("stable-audio", tmp_path) as (running, upstreams):

        def sound(**more):
            asked = {"input": PROMPT, "sample_rate": 44_100} | SETTINGS | more
            reply = httpx.post(f"{running.url}/v1/audio/generate", json=asked, timeout=600)
            assert reply.is_success, reply.text
            return soundfile.read(io.BytesIO(reply.content))[0]

        expected = upstreams().mean(0).clip(-1, 1)
        assert expected.std() > 0.001
        assert sound() == pytest.approx(expected, abs=1e-4)
        assert len(sound(audio_length=1)) == 44_100
