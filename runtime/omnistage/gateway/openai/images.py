"""POST /v1/images/generations and /v1/images/edits"""

from time import time
from typing import Annotated, Any, Literal, cast

from aiohttp import web
from msgspec import Meta

from omnistage.chunks import Chunk, Image, Text
from omnistage.gateway.media.decoding import decoded, size_of
from omnistage.gateway.media.image_out import ImageFormat, as_base64
from omnistage.gateway.media.images import decode_image
from omnistage.gateway.media.urls import FETCHER, is_inline
from omnistage.gateway.openai.choices import following_seed
from omnistage.gateway.openai.fields import ForStages, Prose
from omnistage.gateway.openai.image_fields import Guidance, Size, Steps, size_from
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Pipeline, PipelineRequest
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.forms import missing, read_fields
from omnistage.gateway.server.replies import Encoded, answer_reply
from omnistage.routing.failure import Failure
from omnistage.sampling import Seed, Share
from omnistage.transport.codec import IMAGE, TEXT, to_chunk

_MOST_INPUTS = 16


class ImageBody(ForStages, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1, max_length=100_000)]
    n: Annotated[int, Meta(ge=1, le=10)] = 1
    size: Size | None = None
    output_format: ImageFormat = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] = 100
    seed: Seed | None = None
    negative_prompt: Prose | None = None
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None
    true_cfg_scale: Guidance | None = None

    # Taken at the values that ask for nothing.
    response_format: Literal["b64_json"] = "b64_json"
    quality: Literal["auto", "standard"] = "auto"
    background: Literal["auto"] = "auto"
    moderation: Literal["auto"] = "auto"
    stream: bool = False
    user: str | None = None
    safety_identifier: str | None = None

    def __post_init__(self) -> None:
        self.refuse_unless(stream=False)
        self.size = size_from(self.size)

    def settings(self, made: int) -> dict[str, Any]:
        settings = self.given(
            "size", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale"
        )
        if self.seed is not None:
            settings["seed"] = following_seed(self.seed, made)
        return settings | {"n": self.n - made}


class ImageEditBody(ImageBody, kw_only=True):
    # vLLM-Omni's.
    url: Annotated[list[str], Meta(max_length=_MOST_INPUTS)] = []  # noqa: RUF012
    strength: Share | None = None
    guidance_scale_2: Guidance | None = None

    def settings(self, made: int) -> dict[str, Any]:
        return super().settings(made) | self.given("strength", "guidance_scale_2")


async def generations(request: web.Request) -> web.StreamResponse:
    _check_served(request)
    return await _draw(request, parse_body(request, await read_json(request), ImageBody), [])


async def edits(request: web.Request) -> web.StreamResponse:
    _check_served(request)
    files, fields = await read_fields(request, "image", _MOST_INPUTS)
    body, claim = parse_body(request, fields, ImageEditBody, from_form=True), request[CLAIM]
    pictures: list[Chunk] = [await decoded(decode_image, file, "image", claim) for file in files]
    for url in body.url:
        (file,) = [url] if is_inline(url) else await request.app[FETCHER].fetch([(url, "url")], claim)
        pictures.append(await decoded(decode_image, file, "url", claim))
    if not pictures:
        raise missing("image")
    return await _draw(request, body, pictures)


def _check_served(request: web.Request) -> None:
    if "image" not in request.app[PIPELINE].graph.outputs:
        raise Failure(404, "this pipeline has no stage with `output: image`", code="route_not_served")


async def _draw(request: web.Request, body: ImageBody, pictures: list[Chunk]) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    pipeline.model_named(body.model)
    files: list[Encoded] = []
    while len(files) < body.n:  # a stage that makes one picture a request is asked again
        ask = body.ask(
            id=request[REQUEST_ID] + (f"-{len(files)}" if files else ""),
            plan=pipeline.plan_chat(TEXT | (IMAGE if pictures else 0), ("image",)),
            chunks=[*pictures, Text(body.prompt)],
            streamed=False,
            messages=lambda node: [{"role": "user", "content": body.prompt}],
            settings={"omni": body.settings(len(files))},
        )
        request[CLAIM].take(sum(map(size_of, pictures)))  # a run takes these over, and they stay here too
        size = await _add_pictures(files, pipeline, ask, body, request[CLAIM])
    data = [{"b64_json": file} for file in files]
    facts = {"output_format": body.output_format, "size": size}
    return answer_reply({"created": int(time()), "data": data} | facts)


async def _add_pictures(
    files: list[Encoded], pipeline: Pipeline, ask: PipelineRequest, body: ImageBody, claim: Claim
) -> str:
    """Returns the size of the last."""
    size = None
    async with pipeline.run(ask, claim) as run:
        while batches := await run.read():
            for record in (record for output, records in batches if output == "image" for record in records):
                image = cast(Image, to_chunk(record, "image"))
                files.append(await as_base64(image, body.output_format, body.output_compression))
                claim.take_for_answer(sum(map(len, files[-1].pieces)))
                size = f"{image.pixels.shape[1]}x{image.pixels.shape[0]}"
    if size is None:
        raise Failure(502, "it ended without a picture", stage=run.answer.outputs["image"].name)
    return size
