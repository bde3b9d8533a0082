"""From a request for a video to its file."""

from functools import partial
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from omnistage.chunks import Audio, Chunk, Text
from omnistage.gateway.media.decoding import decoded
from omnistage.gateway.media.images import decode_image
from omnistage.gateway.media.video_out import VideoEncoder
from omnistage.gateway.openai.fields import ForStages, Prose
from omnistage.gateway.openai.image_fields import Guidance, Side, Size, Steps, size_from
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, PipelineRequest
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.forms import read_fields
from omnistage.gateway.server.tasks import in_thread
from omnistage.routing.failure import Failure
from omnistage.sampling import Seed, Share
from omnistage.transport.codec import mask_of, to_chunk


class VideoBody(ForStages, kw_only=True):
    prompt: Annotated[str, Meta(min_length=1, max_length=100_000)]
    seconds: Annotated[str, Meta(pattern=r"^[1-9][0-9]?$")] | Annotated[int, Meta(ge=1, le=99)] | None = None
    user: str | None = None

    # vLLM-Omni's, but for `size`.
    width: Side | None = None
    height: Side | None = None
    size: Size | None = None
    fps: Annotated[float, Meta(ge=1, le=120)] | None = None
    num_frames: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    seed: Seed | None = None
    negative_prompt: Prose | None = None
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None
    guidance_scale_2: Guidance | None = None
    true_cfg_scale: Guidance | None = None
    boundary_ratio: Share | None = None
    flow_shift: Guidance | None = None
    generate_sound: bool | None = None

    def __post_init__(self) -> None:
        self.size = size_from(self.size, self.width, self.height)
        self.seconds = self.seconds and str(self.seconds)

    def settings(self) -> dict[str, Any]:
        return self.given("seconds", *self.__struct_fields__[self.__struct_fields__.index("size") :])


async def read_request(request: web.Request) -> tuple[VideoBody, PipelineRequest]:
    pipeline = request.app[PIPELINE]
    if "video" not in pipeline.graph.outputs:
        raise Failure(404, "this pipeline has no stage with `output: video`", code="route_not_served")
    is_form = request.content_type != "application/json"
    files, fields = (
        await read_fields(request, "input_reference") if is_form else ([], await read_json(request))
    )
    body = parse_body(request, fields, VideoBody, from_form=is_form)
    body.model = pipeline.model_named(body.model)
    chunks: list[Chunk] = [
        await decoded(decode_image, file, "input_reference", request[CLAIM]) for file in files
    ]
    chunks.append(Text(body.prompt))
    return body, body.ask(
        id=request[REQUEST_ID],
        plan=pipeline.plan_chat(mask_of(chunk.kind for chunk in chunks), ("video",)),
        chunks=chunks,
        streamed=True,  # its frames together can be larger than a whole answer may be
        messages=lambda node: [{"role": "user", "content": body.prompt}],
        settings={"omni": body.settings()},
    )


async def render(run: Reading, claim: Claim) -> VideoEncoder:
    """The file stays in the claim."""
    encoder, counted = VideoEncoder(), 0
    try:
        while batches := await run.read():
            chunks = [
                to_chunk(each, output) for output, records in batches if output == "video" for each in records
            ]
            claim.take_for_answer(sum(chunk.samples.nbytes for chunk in chunks if isinstance(chunk, Audio)))
            await in_thread(partial(encoder.add, chunks))
            claim.take_for_answer(-counted + (counted := encoder.file.tell()))
        await in_thread(encoder.finish)
    except ValueError as error:
        raise Failure(502, str(error), stage=run.answer.outputs["video"].name) from None
    return encoder
