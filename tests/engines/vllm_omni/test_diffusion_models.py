"""Tiny diffusion models, from `omnistage init --cpu` to an answer, against vLLM-Omni's own run."""

import io
import shutil
from base64 import b64decode, b64encode
from contextlib import contextmanager

import av
import httpx
import numpy as np
import openai
import PIL.Image
import pytest
import safetensors.torch
import soundfile

from omnistage.client import Control, ControlError
from tests.engines.vllm_omni import tiny
from tests.engines.vllm_omni.cases import picture, recording
from tests.engines.vllm_omni.upstream_diffusion import EDITORS, FRAMES, HEIGHT, PROMPT, SETTINGS, WIDTH

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ASKED = {"model": "tiny", "size": f"{WIDTH}x{HEIGHT}"}


@contextmanager
def served(kind, folder, script="omni_tiny_diffusion.py"):
    """Also gives a function that waits for upstream's answer."""
    model = tiny.checkpoint(kind, folder / "tiny", script)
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


def test_a_cloned_voice_is_upstreams(tmp_path):
    with served("omnivoice", tmp_path, "omni_tiny.py") as (running, upstreams):

        def sound(samples, rate, **more):
            soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
            voice = {"ref_audio": f"data:audio/wav;base64,{b64encode(file.getvalue()).decode()}"}
            asked = voice | {"ref_text": "Hello", "language": "English", "seed": 1} | more
            reply = running.client.audio.speech.create(
                model="tiny", input=PROMPT, voice="alloy", response_format="wav", extra_body=asked
            )
            return soundfile.read(io.BytesIO(reply.content))[0]

        (samples, rate), expected = recording(), upstreams().clip(-1, 1)
        assert expected.std() > 0.001
        assert sound(samples, rate) == pytest.approx(expected, abs=1e-4)
        assert sound(samples[::-1], rate) != pytest.approx(expected, abs=1e-4)
        with pytest.raises(openai.BadRequestError, match="takes no task_type"):
            sound(samples, rate, task_type="Base")


def test_it_sleeps_and_takes_new_weights_or_keeps_the_old(tmp_path):
    old = tiny.checkpoint("flux", tmp_path / "tiny", "omni_tiny_diffusion.py")
    new, broken = (str(shutil.copytree(old, tmp_path / name)) for name in ("new", "broken"))
    part = "vae/diffusion_pytorch_model.safetensors"  # which a pipeline loads by itself
    negated = {name: -weight for name, weight in safetensors.torch.load_file(f"{old}/{part}").items()}
    safetensors.torch.save_file(negated, f"{new}/{part}", {"format": "pt"})
    (tmp_path / "broken" / part).write_bytes(b"cut short")
    with tiny.served(tiny.initialised(old), tmp_path) as running:

        def draw():
            return pixels(running.client.images.generate(prompt=PROMPT, extra_body=SETTINGS, **ASKED))

        first, control = draw(), Control(running.url)
        for path, why in [(broken, "the old weights are back"), (str(tmp_path / "none"), "cannot read")]:
            with pytest.raises(ControlError, match=why):
                control.update_weights(path)
            assert np.array_equal(draw(), first)
        control.update_weights(new)
        assert not np.array_equal(draw(), first)
        control.sleep()
        control.update_weights(old)
        control.wake()
        assert np.array_equal(draw(), first)
