import io
import os
from base64 import b64decode, b64encode
from time import time

import av
import numpy as np
import openai
import PIL.Image
import pytest

from omnistage.gateway.openai.videos.jobs import KEPT_SECONDS, LOST_SECONDS
from tests.running import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Sora API")]


def png(*colour):
    PIL.Image.new("RGB", (4, 2), colour).save(file := io.BytesIO(), "PNG")
    return "picture.png", file.getvalue()


def frames(content):
    with av.open(io.BytesIO(content)) as file:
        assert file.streams.video[0].average_rate == 10
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def made(client, prompt="go", **options):
    return client.videos.create_and_poll(model="studio", prompt=prompt, poll_interval_ms=20, **options)


def test_a_job_is_made_fetched_listed_and_deleted(studio):
    videos = studio.client.videos
    job = made(studio.client, input_reference=png(20, 180, 90), seconds="4")
    assert (job.status, job.progress, job.size, job.seconds) == ("completed", 100, "50x34", "1")
    film = frames(videos.download_content(job.id).content)
    assert film.shape == (10, 34, 50, 3)
    assert abs(film - np.array([20, 180, 90])).max() <= 4
    ids = {job.id, *(made(studio.client).id for _ in range(2))}
    assert {each.id for each in videos.list(limit=1)} >= ids
    assert videos.delete(job.id).deleted
    assert not list(studio.data.rglob(f"{job.id}*"))
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_another_key_knows_nothing_of_it(studio):
    job, theirs = made(studio.client), studio.client.with_options(api_key="second").videos
    assert list(theirs.list()) == []
    for call in (theirs.retrieve, theirs.download_content, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            call(job.id)


def test_a_video_comes_at_once_with_its_sound(studio):
    content = studio.http.post("/v1/videos/sync", json={"prompt": "sound"}).content
    assert len(frames(content)) == 10
    with av.open(io.BytesIO(content)) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert (len(samples) / 48_000, samples.std()) == pytest.approx((1, 0.35), abs=0.05)


@pytest.mark.parametrize(("prompt", "message"), [("refuse", "not that"), ("grow", "all have one size")])
def test_a_job_that_fails_says_why(studio, prompt, message):
    job = made(studio.client, prompt)
    assert (job.status, message in job.error.message) == ("failed", True)
    with pytest.raises(openai.ConflictError, match=message):
        studio.client.videos.download_content(job.id)


def test_to_delete_a_job_stops_its_stage(studio, tmp_path):
    job = studio.client.videos.create(prompt=f"wait {tmp_path / 'stopped'}")
    assert studio.client.videos.retrieve(job.id).status == "in_progress"
    studio.client.videos.delete(job.id)
    wait_for((tmp_path / "stopped").exists)
    assert not list(studio.data.rglob(f"{job.id}*"))


def test_a_job_whose_gateway_is_gone_fails_and_then_expires(studio):
    first = made(studio.client)
    stored = (
        (studio.data / "videos" / f"{first.id}.json")
        .read_text()
        .replace(first.id, id_ := f"video_{'0' * 32}")
    )
    (file := studio.data / "videos" / f"{id_}.json").write_text(
        stored.replace('"completed"', '"in_progress"')
    )
    os.utime(file, (0, time() - LOST_SECONDS - 1))
    assert studio.client.videos.retrieve(id_).error.code == "gateway_lost"
    os.utime(file, (0, time() - 2 * KEPT_SECONDS))
    made(studio.client)
    assert not file.exists()
    assert studio.client.videos.download_content(first.id).content


@pytest.mark.parametrize(
    "fields", [{"size": "big"}, {"seconds": "0"}, {"width": "8"}, {"lora": "{}"}], ids=str
)
def test_a_bad_request_makes_no_job(studio, fields):
    reply = studio.http.post("/v1/videos", data={"prompt": "bad"} | fields, files={"unused": b""})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)
    assert "bad" not in [job.prompt for job in studio.client.videos.list()]


def test_an_edit_gets_its_pictures_in_order_and_no_mask_is_ignored(studio):
    images, url = studio.client.images, f"data:image/png;base64,{b64encode(png(7, 8, 9)[1]).decode()}"
    reply = images.edit(image=[png(1, 2, 3), png(4, 5, 6)], prompt="invert", n=2, extra_body={"url": url})
    for each in reply.data:
        pixels = np.asarray(PIL.Image.open(io.BytesIO(b64decode(each.b64_json))))
        assert (255 - pixels[::2, 0]).tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert len(reply.data) == 2
    with pytest.raises(openai.BadRequestError, match="mask"):
        images.edit(image=png(1, 2, 3), mask=png(0, 0, 0), prompt="invert")
