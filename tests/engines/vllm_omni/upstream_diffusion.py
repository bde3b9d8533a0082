"""A diffusion model in vLLM-Omni by itself: what our answers must equal.

python -m tests.engines.vllm_omni.upstream_diffusion MODEL OUT_FILE
"""

import asyncio
import sys

import numpy as np

from omnistage.engines.vllm_omni.life import prepare
from tests.engines.vllm_omni.cases import picture, recording
from tests.engines.vllm_omni.upstream import stay_on_this_machine

PROMPT = "A cat"
SETTINGS = {"seed": 1, "num_inference_steps": 2}
WIDTH, HEIGHT, FRAMES = 96, 64, 5
EDITORS = ("flux-kontext", "qwen-image-edit", "wan-image-to-video")


async def main(model, out, kind):
    prepare(model)
    from vllm_omni import AsyncOmni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    stay_on_this_machine()
    omni = AsyncOmni(
        model=model,
        enforce_eager=True,
        distributed_executor_backend="uni",
        stage_init_timeout=1200,
        init_timeout=1200,
    )
    prompt = {"prompt": PROMPT} | ({"multi_modal_data": {"image": picture(1)}} if kind in EDITORS else {})
    shape = {"width": WIDTH, "height": HEIGHT} | ({"num_frames": FRAMES} if "wan" in kind else {})
    sampling = OmniDiffusionSamplingParams(**SETTINGS, **({} if "audio" in kind else shape))
    if kind == "omnivoice":
        prompt = {"input": PROMPT, "lang": "English", "ref_audio": recording(), "ref_text": "Hello"}
        sampling = OmniDiffusionSamplingParams(extra_args={"seed": 1})
    try:
        *_, result = [each async for each in omni.generate(prompt, sampling_params_list=[sampling])]
    finally:
        omni.shutdown()
    np.save(out, np.squeeze(result.images[0] if result.images else result.multimodal_output["audio"]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
