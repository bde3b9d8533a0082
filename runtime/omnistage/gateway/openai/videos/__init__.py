"""/v1/videos: OpenAI's jobs, and vLLM-Omni's /v1/videos/sync."""

from aiohttp import web

from omnistage.gateway.openai.videos import jobs
from omnistage.gateway.openai.videos.generation import read_request, render
from omnistage.gateway.pipeline import PIPELINE
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.replies import whole_reply


async def _at_once(request: web.Request) -> web.StreamResponse:
    _, ask = await read_request(request)
    async with request.app[PIPELINE].run(ask, request[CLAIM]) as run:
        video = await render(run, request[CLAIM])
    return whole_reply([video.file.getvalue()], "video/mp4")


ROUTES = (
    web.post("/v1/videos/sync", _at_once),
    web.post("/v1/videos", jobs.create),
    web.get("/v1/videos", jobs.listed),
    web.get("/v1/videos/{video}", jobs.retrieve),
    web.delete("/v1/videos/{video}", jobs.delete),
    web.get("/v1/videos/{video}/content", jobs.content),
)
