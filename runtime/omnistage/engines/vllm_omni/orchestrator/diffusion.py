"""A model whose last stage is a diffusion model. It makes pictures, a video or a sound, all at once."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
from fastapi import HTTPException
from vllm_omni.diffusion.model_metadata import get_diffusion_model_metadata
from vllm_omni.diffusion.registry import DiffusionModelRegistry
from vllm_omni.entrypoints.openai import api_server, serving_video, video_api_utils
from vllm_omni.entrypoints.openai.protocol.videos import VideoGenerationRequest
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from omnistage.chunks import Audio, Chunk, Image, Video
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.media import png_in_base64
from omnistage.engines.vllm_omni.config.deploy import Deployment
from omnistage.engines.vllm_omni.orchestrator.conversation import in_order
from omnistage.engines.vllm_omni.orchestrator.frontend import Frontend, unless_refused
from omnistage.engines.vllm_omni.orchestrator.results import mono, sample_rate_in
from omnistage.engines.vllm_omni.orchestrator.runs import Runs
from omnistage.engines.vllm_omni.orchestrator.settings import Settings

_FRAMES_A_CHUNK = 8
_SAMPLE_RATE = 44_100
"""What vLLM-Omni takes for a diffusion model that names none."""


class _Diffusion(Frontend):
    output: str

    async def answer(self, request: Request, settings: Settings) -> AsyncGenerator[Chunk, None]:
        chunks = in_order([chunk async for chunk in request.input])
        pictures = [chunk for chunk in chunks if isinstance(chunk, Image)]
        text = self.text_of([chunk for chunk in chunks if not isinstance(chunk, Image)])
        if pictures and not await asyncio.to_thread(self._takes_pictures):
            raise RequestError("this model works from text alone, and takes no picture", param="image")
        stages = self.runs.stages_for(self.output)
        asked = {"seed": secrets.randbits(32)} | settings.stages[stages - 1] | self.as_text(settings.prompt)

        async def once(id_: str) -> AsyncGenerator[Any, None]:
            yield await self.make(id_, text, pictures, asked)

        async def start(id_: str) -> AsyncGenerator[Any, None]:
            return once(id_)

        async with aclosing(self.runs.results(request, start, settings, stages)) as results:
            (made,) = [result async for result in results]
        for chunk in made:
            yield chunk

    async def make(self, id_: str, text: str, pictures: list[Image], asked: dict[str, Any]) -> list[Chunk]:
        raise NotImplementedError

    def _takes_pictures(self) -> bool:
        """One that takes none would ignore them. Only a model of one stage says."""
        if len(self.deployment.topology.parts) > 1:
            return True
        name = self.async_omni.get_diffusion_od_config().model_class_name
        declared = getattr(DiffusionModelRegistry._try_load_model_cls(name), "support_image_input", False)
        return declared or bool(get_diffusion_model_metadata(name).supports_multimodal_inputs)


class Images(_Diffusion):
    output = "image"

    def __init__(self, deployment: Deployment, runs: Runs) -> None:
        super().__init__(deployment, runs)
        self._serving = api_server.OmniOpenAIServingChat.for_diffusion(self.async_omni, deployment.model)

    async def make(self, id_: str, text: str, pictures: list[Image], asked: dict[str, Any]) -> list[Chunk]:
        references = [await asyncio.to_thread(png_in_base64, picture.pixels) for picture in pictures]
        painted = await self._serving.generate_diffusion_images(
            prompt=text, extra_body=asked, reference_images=references, request_id=id_
        )
        return [Image(np.asarray(image.convert("RGB"))) for image in unless_refused(painted)[0]]


class Videos(_Diffusion):
    output = "video"

    def __init__(self, deployment: Deployment, runs: Runs) -> None:
        super().__init__(deployment, runs)
        self._serving = serving_video.OmniOpenAIServingVideo.for_diffusion(self.async_omni, deployment.model)

    async def make(self, id_: str, text: str, pictures: list[Image], asked: dict[str, Any]) -> list[Chunk]:
        if asked.get("num_outputs_per_prompt", 1) > 1 or len(pictures) > 1:
            raise RequestError("a request makes one video, from one picture at most")
        first = [serving_video.ReferenceImage(PIL.Image.fromarray(picture.pixels)) for picture in pictures]
        try:
            made = await self._serving._run_and_extract(
                VideoGenerationRequest(prompt=text, **asked), id_, reference_image=next(iter(first), None)
            )
        except HTTPException as error:
            raise (RequestError if error.status_code == 400 else RuntimeError)(error.detail) from None
        return await asyncio.to_thread(partial(list, _film(made)))


class Sounds(_Diffusion):
    output = "audio"

    async def make(self, id_: str, text: str, pictures: list[Image], asked: dict[str, Any]) -> list[Chunk]:
        self.check_voice(asked)
        prompt = {"prompt": text} | {name: asked[name] for name in ["negative_prompt"] if name in asked}
        sampling = OmniDiffusionSamplingParams(seed=asked["seed"])
        if "audio_length" in asked:
            start = asked.get("audio_start", 0.0)
            sampling.extra_args = {"audio_start_in_s": start, "audio_end_in_s": start + asked["audio_length"]}
        results = self.async_omni.generate(prompt=prompt, request_id=id_, sampling_params_list=[sampling])
        *_, last = [result.multimodal_output async for result in results]
        return [Audio(mono(last["audio"]), sample_rate_in(last) or _SAMPLE_RATE)]


def _film(made: Any) -> Iterator[Chunk]:
    """The sound first, since a file names its tracks before any frame."""
    if (sound := made.audios[0]) is not None:
        yield Audio(mono(sound), made.audio_sample_rate)
    frames = video_api_utils._coerce_video_to_uint8_frames(made.videos[0])
    for start in range(0, len(frames), _FRAMES_A_CHUNK):
        yield Video(frames[start : start + _FRAMES_A_CHUNK], float(made.output_fps))
