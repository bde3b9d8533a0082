"""A video's job runs in the gateway that took it. All gateways answer for it, from their storage."""

import asyncio
import logging
import os
import re
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from time import time
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, json, structs

from omnistage.gateway import storage
from omnistage.gateway.openai.fields import Fields
from omnistage.gateway.openai.videos.generation import read_request, render
from omnistage.gateway.pipeline import BUSY, PIPELINE, REQUEST_ID
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.bodies import parse
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.keys import KEY, KEYS
from omnistage.gateway.server.replies import json_reply
from omnistage.gateway.storage import STORAGE, Storage, Stored
from omnistage.routing.failure import Failure

logger = logging.getLogger(__name__)

KEPT_SECONDS = 86_400
LOST_SECONDS = 120
"""A job whose file nobody has touched for so long has lost its gateway. NFS can show a time 60 s late."""
_HEARTBEAT_SECONDS = 1
_KIND = "videos"
_ID = re.compile(r"video_[0-9a-f]{32}")
_running: set[asyncio.Task[None]] = set()


class Job(Stored):
    owner: str
    """Only the API key that made it, or one of the same name, knows of it."""
    id: str
    model: str
    prompt: str
    created_at: int
    status: Literal["in_progress", "completed", "failed"] = "in_progress"
    size: str | None = None
    seconds: str | None = None
    completed_at: int | None = None
    expires_at: int | None = None
    error: dict[str, str] | None = None

    def shown(self) -> dict[str, Any]:
        fields = {
            name: value for name, value in structs.asdict(self).items() if name not in ("version", "owner")
        }
        return fields | {"object": "video", "progress": 100 * (self.status == "completed")}

    def fail(self, code: str, message: str) -> None:
        self.status, self.error = "failed", {"code": code, "message": message}

    def save(self, folder: Path) -> None:
        storage.write(folder / f"{self.id}.json", json.encode(self), b"\n")


class _Page(Fields):
    after: str | None = None
    limit: Annotated[int, Meta(ge=0, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def create(request: web.Request) -> web.Response:
    app, key = request.app, request[KEY]
    await app[STORAGE].use(_KIND, _delete_expired)
    body, ask = await read_request(request)
    job = Job(
        owner=key.client.id,
        id=f"video_{request[REQUEST_ID]}",
        created_at=int(time()),
        **body.given("model", "prompt", "size", "seconds"),
    )
    async with AsyncExitStack() as stack:  # what the pipeline refuses at once is refused here
        run = await stack.enter_async_context(app[PIPELINE].run(ask))
        claim = stack.enter_context(Claim(app[PIPELINE].router))
        stack.enter_context(app[BUSY]())
        stack.enter_context(app[KEYS].counting(key))
        await app[STORAGE].use(_KIND, job.save)
        task = asyncio.create_task(_carry_out(job, run, claim, app[STORAGE], stack.pop_all()))
    _running.add(task)
    task.add_done_callback(_running.discard)
    return json_reply(job.shown())


async def listed(request: web.Request) -> web.Response:
    page = parse(dict(request.query), _Page, from_form=True)

    def read(folder: Path) -> list[Job]:
        jobs = filter(None, (_read(file, request[KEY].client.id) for file in folder.glob("*.json")))
        return sorted(jobs, key=lambda job: (job.created_at, job.id), reverse=page.order == "desc")

    jobs = await request.app[STORAGE].use(_KIND, read)
    ids = [job.id for job in jobs]
    if page.after and page.after not in ids:
        raise invalid("after", "there is no such video")
    rest = jobs[ids.index(page.after) + 1 if page.after else 0 :]
    data = [job.shown() for job in rest[: page.limit]]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_reply({"object": "list", "data": data, "has_more": len(rest) > len(data)} | ends)


async def retrieve(request: web.Request) -> web.Response:
    job, _ = await _named(request)
    return json_reply(job.shown())


async def content(request: web.Request) -> web.StreamResponse:
    job, file = await _named(request)
    if request.query.get("variant", "video") != "video":
        raise invalid("variant", "only `video` is supported", "unsupported_parameter")
    if job.status != "completed":
        why = f"it failed: {job.error['message']}" if job.error else "it is not finished"
        raise Failure(409, f"the video has no content, since {why}", code="video_not_ready")
    return web.FileResponse(file.with_suffix(".mp4"), headers={"Content-Type": "video/mp4"})


async def delete(request: web.Request) -> web.Response:
    """The gateway that works on it stops at its next heartbeat."""
    job, file = await _named(request)
    for each in (file, file.with_suffix(".mp4")):
        await request.app[STORAGE].use(_KIND, partial(_delete, each.name))
    return json_reply({"id": job.id, "object": "video.deleted", "deleted": True})


async def _named(request: web.Request) -> tuple[Job, Path]:
    id_ = request.match_info["video"]

    def read(folder: Path) -> tuple[Job, Path]:
        if _ID.fullmatch(id_) and (job := _read(file := folder / f"{id_}.json", request[KEY].client.id)):
            return job, file
        raise Failure(404, f"there is no video {id_!r:.70}", code="video_not_found")

    return await request.app[STORAGE].use(_KIND, read)


async def _carry_out(job: Job, run: Reading, claim: Claim, stored: Storage, stack: AsyncExitStack) -> None:
    async with stack:
        rendering = asyncio.create_task(_render(job, run, claim, stored))
        try:
            while not rendering.done():
                await asyncio.wait([rendering], timeout=_HEARTBEAT_SECONDS)
                if not await stored.use(_KIND, partial(_touch, job)):
                    rendering.cancel()
                    await asyncio.wait([rendering])
                    await stored.use(_KIND, partial(_delete, f"{job.id}.mp4"))
                    return
            job.expires_at = int(time()) + KEPT_SECONDS
            await stored.use(_KIND, job.save)
        except Failure as failure:
            logger.error("the job %s is given up: %s", job.id, failure)
        finally:
            rendering.cancel()


async def _render(job: Job, run: Reading, claim: Claim, stored: Storage) -> None:
    try:
        video = await render(run, claim)
        await stored.use(
            _KIND, lambda folder: storage.write(folder / f"{job.id}.mp4", video.file.getbuffer())
        )
    except Failure as failure:
        job.fail(failure.code or str(failure.status), str(failure))
    except Exception:
        logger.exception("the job %s failed in the gateway", job.id)
        job.fail("500", f"the gateway failed; its log has {job.id}")
    else:
        job.status, job.completed_at = "completed", int(time())
        job.size, job.seconds = video.size, f"{video.seconds:.4g}"


def _read(file: Path, owner: str) -> Job | None:
    with suppress(FileNotFoundError):
        age, job = time() - file.stat().st_mtime, storage.read(file, Job)
        if job and job.owner == owner and age < KEPT_SECONDS:
            if job.status == "in_progress" and age > LOST_SECONDS:
                job.fail("gateway_lost", "the gateway that worked on it was lost; ask for it again")
            return job
    return None


def _touch(job: Job, folder: Path) -> bool:
    """False if it has been deleted."""
    with suppress(FileNotFoundError):
        os.utime(folder / f"{job.id}.json")
        return True
    return False


def _delete(name: str, folder: Path) -> None:
    (folder / name).unlink(missing_ok=True)


def _delete_expired(folder: Path) -> None:
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            if time() - file.stat().st_mtime > KEPT_SECONDS + LOST_SECONDS:
                file.unlink()
