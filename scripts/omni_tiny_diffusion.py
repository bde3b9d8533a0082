"""Tiny checkpoints of diffusion models, in diffusers' layout and with random weights.

python scripts/omni_tiny_diffusion.py flux FOLDER
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from string import ascii_letters
from typing import Any

find_spec("vllm_omni")  # in .venv, this brings diffusers into sight

import diffusers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from tokenizers.pre_tokenizers import ByteLevel  # noqa: E402

WIDTH = 32
_FLOW = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=False)}
_HEADS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
_STATISTICS = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
_VIDEO_VAE = {"base_dim": 8, "z_dim": 16, "num_res_blocks": 1} | _STATISTICS


def save(folder: str, pipeline: str, **parts: Any) -> None:
    index: dict[str, Any] = {"_class_name": pipeline, "_diffusers_version": diffusers.__version__}
    for name, part in parts.items():
        (part.bfloat16() if isinstance(part, torch.nn.Module) else part).save_pretrained(f"{folder}/{name}")
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
    Path(folder, "model_index.json").write_text(json.dumps(index))


def clip(kind: Any, suffix: str = "") -> dict[str, Any]:
    letters = sorted(ByteLevel.alphabet())
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "projection_dim"), WIDTH // 2)
    config = transformers.CLIPTextConfig(
        **sizes,
        vocab_size=len(words),
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    vocab = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": tokenizer}


def t5(suffix: str = "", kind: Any = transformers.T5EncoderModel) -> dict[str, Any]:
    words = [(word, -1.0) for word in ("<pad>", "</s>", "<unk>", "▁", *ascii_letters)]
    config = kind.config_class(
        vocab_size=64,
        d_model=WIDTH,
        d_kv=16,
        d_ff=WIDTH,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    tokenizer = transformers.T5Tokenizer(vocab=words, extra_ids=0, model_max_length=32)
    return {f"text_encoder{suffix}": kind(config), f"tokenizer{suffix}": tokenizer}


def vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        latent_channels=16,
        norm_num_groups=1,
        mid_block_add_attention=False,
        scaling_factor=1.0,
        shift_factor=0.0,
    )


def stable_diffusion_3(folder: str) -> None:
    transformer = diffusers.SD3Transformer2DModel(
        **_HEADS | {"num_layers": 2},
        **dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH),
    )
    kind = transformers.CLIPTextModelWithProjection
    texts = clip(kind) | clip(kind, "_2") | t5("_3")
    save(folder, "StableDiffusion3Pipeline", transformer=transformer, vae=vae(), **texts, **_FLOW)


def flux(pipeline: str, folder: str) -> None:
    transformer = diffusers.FluxTransformer2DModel(
        **_HEADS,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH // 2,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
    )
    texts = clip(transformers.CLIPTextModel) | t5("_2")
    save(folder, pipeline, transformer=transformer, vae=vae(), **texts, **_FLOW)


def qwen_image(pipeline: str, folder: str) -> None:
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    words = [*special, "<|image_pad|>", "<|video_pad|>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate(words)}, merges=[]
    )
    tokenizer.add_tokens(words[:7], special_tokens=True)
    layers = {"hidden_size": WIDTH, "intermediate_size": WIDTH}
    config = transformers.Qwen2_5_VLConfig(
        text_config=layers
        | dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2)
        | {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}},
        vision_config=layers
        | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH, "fullatt_block_indexes": [0]},
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    pictures = {"size": {"shortest_edge": 56**2, "longest_edge": 112**2}}
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(**pictures),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(**pictures),
    )
    save(
        folder,
        pipeline,
        transformer=diffusers.QwenImageTransformer2DModel(
            **_HEADS, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6)
        ),
        vae=diffusers.AutoencoderKLQwenImage(**_VIDEO_VAE),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer,
        processor=processor,
        **_FLOW,
    )


def wan(pipeline: str, channels: int, folder: str) -> None:
    transformer = diffusers.WanTransformer3DModel(
        **_HEADS, in_channels=channels, text_dim=WIDTH, ffn_dim=WIDTH
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    parts = {
        "transformer": transformer,
        "vae": diffusers.AutoencoderKLWan(**_VIDEO_VAE),
        "scheduler": scheduler,
    }
    save(folder, pipeline, **parts, **t5(kind=transformers.UMT5EncoderModel))


def stable_audio(folder: str) -> None:
    transformer = diffusers.StableAudioDiTModel(
        **_HEADS,
        **dict.fromkeys(("cross_attention_dim", "cross_attention_input_dim", "time_proj_dim"), WIDTH),
        sample_size=64,
        in_channels=4,
        out_channels=4,
        num_key_value_attention_heads=2,
        global_states_input_dim=2 * WIDTH,
    )
    coder = diffusers.AutoencoderOobleck(encoder_hidden_size=8, decoder_channels=8, decoder_input_channels=4)
    for name, weight in coder.named_parameters():  # or the sound is all but silent
        weight.data *= 1.4 if name.endswith("weight_g") else 1
    projection = diffusers.StableAudioProjectionModel(WIDTH, WIDTH, 0, 512)
    torch.nn.init.normal_(projection.end_number_conditioner.time_positional_embedding[0].weights)
    parts = {"transformer": transformer, "vae": coder, "projection_model": projection}
    save(
        folder,
        "StableAudioPipeline",
        **parts,
        **t5(),
        scheduler=diffusers.CosineDPMSolverMultistepScheduler(),
    )


MODELS: dict[str, Callable[[str], None]] = {
    "stable-diffusion-3": stable_diffusion_3,
    "flux": partial(flux, "FluxPipeline"),
    "flux-kontext": partial(flux, "FluxKontextPipeline"),
    "qwen-image": partial(qwen_image, "QwenImagePipeline"),
    "qwen-image-edit": partial(qwen_image, "QwenImageEditPipeline"),
    "wan": partial(wan, "WanPipeline", 16),
    "wan-image-to-video": partial(wan, "WanImageToVideoPipeline", 36),
    "stable-audio": stable_audio,
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODELS:
        sys.exit(f"usage: omni_tiny_diffusion.py {{{'|'.join(MODELS)}}} FOLDER")
    torch.manual_seed(0)
    MODELS[sys.argv[1]](sys.argv[2])
