"""Writes a checkpoint with a real model's architecture, random weights and little size. No download.

    python scripts/omni_tiny.py qwen3-omni FOLDER

It answers nonsense and speaks noise, but both depend on the prompt, and are the same every time.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

find_spec("vllm_omni")  # in .venv, this brings torchvision into sight, which the processors need

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from sentencepiece import SentencePieceTrainer  # noqa: E402
from tokenizers.pre_tokenizers import ByteLevel  # noqa: E402

WIDTH = 64
LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // 2,
}
# vLLM-Omni has the real ids of these in its code.
ROLES = {"user": 872, "system": 8948, "assistant": 77091}
CONTROL = {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}
QWEN3_MEDIA = {
    "vision_bos_token": ("<|vision_start|>", 151652),
    "vision_eos_token": ("<|vision_end|>", 151653),
    "image_token": ("<|image_pad|>", 151655),
    "video_token": ("<|video_pad|>", 151656),
    "audio_bos_token": ("<|audio_start|>", 151669),
    "audio_eos_token": ("<|audio_end|>", 151670),
    "audio_token": ("<|audio_pad|>", 151675),
}
QWEN2_MEDIA = {
    "audio_token": ("<|AUDIO|>", 151646),
    "audio_bos_token": ("<|audio_bos|>", 151647),
    "audio_eos_token": ("<|audio_eos|>", 151648),
    "vision_bos_token": ("<|vision_bos|>", 151652),
    "vision_eos_token": ("<|vision_eos|>", 151653),
    "image_token": ("<|IMAGE|>", 151655),
    "video_token": ("<|VIDEO|>", 151656),
}
MINICPM_MARKS = {
    "<unit>": 151683,
    "</unit>": 151684,
    "<|tts_bos|>": 151703,
    "<|tts_eos|>": 151704,
    "<|listen|>": 151705,
    "<|speak|>": 151706,
    "<|turn_eos|>": 151717,
    "<|chunk_eos|>": 151718,
    "<|chunk_tts_eos|>": 151721,
    "<|tts_pad|>": 151722,
}
CODEC = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
}
MIMI_NAMES = {
    r"^(en|de)coder\.layers": r"\1coder.model",
    r"^downsample\.conv": "downsample.conv.conv.conv",
    r"^upsample\.conv": "upsample.convtr.convtr.convtr",
    "semantic_residual_vector_quantizer": "rvq_first",
    "acoustic_residual_vector_quantizer": "rvq_rest",
    "codebook.embed_sum": "_codebook.embedding_sum",
}
"""Where Moshi's differ from transformers', and vLLM-Omni minds."""
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role.replace('tool', 'user') + '\n' }}
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- elif 'audio' in part.type %}{audio_bos_token}{audio_token}{audio_eos_token}
{%- elif 'video' in part.type %}{vision_bos_token}{video_token}{vision_eos_token}
{%- else %}{vision_bos_token}{image_token}{vision_eos_token}
{%- endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def tokenizer(size: int, media: dict[str, tuple[str, int]]) -> Any:
    """Bytes and the roles' names. Every other id reads as ` w<id>`, so that text shows each token."""
    words = sorted(ByteLevel.alphabet())
    merges = [(role[:end], role[end]) for role in ROLES for end in range(1, len(role))]
    words += [left + right for left, right in merges if left + right not in ROLES]
    words += [f"Ġw{number}" for number in range(len(words), size)]
    special = CONTROL | dict(media.values())
    for word, number in (ROLES | special).items():
        words[number] = word
    made = transformers.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate(words)},
        merges=merges,
        eos_token="<|im_end|>",
        extra_special_tokens={name: token for name, (token, _) in media.items()},
    )
    made.add_tokens(list(special), special_tokens=True)
    made.chat_template = TEMPLATE
    for name, (token, _) in media.items():
        made.chat_template = made.chat_template.replace(f"{{{name}}}", token)
    return made


def save_processor(kind: Any, words: Any, patch: int, folder: str) -> None:
    size = {"shortest_edge": 4 * patch**2, "longest_edge": 64 * patch**2}
    pictures = {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2, "size": size}
    kind(
        image_processor=transformers.Qwen2VLImageProcessor(**pictures),
        video_processor=transformers.Qwen2VLVideoProcessor(**pictures),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=words,
        chat_template=words.chat_template,
    ).save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=CONTROL["<|im_end|>"]).save_pretrained(folder)


def enliven(model: Any) -> Any:
    """With the usual small weights, a signal dies on its way and every waveform is the same silence."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim < 2:
            continue
        inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
        gain = 0.8 if name.startswith(("code2wav", "decoder")) else 1  # below clipping
        weight.data.normal_(0, 1 if weight.ndim == 2 and "embed" in name else gain / inputs**0.5)
        if "code_predictor.lm_head" in name:  # it always samples: leave it no choice
            weight.data *= 2.0**40
    return model.to(torch.bfloat16)


def overlaid(settings: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The benchmarks give `sizes`, in the shape of the model's configuration, to make a larger one."""
    return dict(settings) | {
        key: overlaid(settings[key], value) if isinstance(value, Mapping) else value
        for key, value in sizes.items()
    }


def qwen3_omni(folder: str, sizes: Mapping[str, Any] = {}) -> None:
    size = 151_680
    ids = {name: number for name, (_, number) in QWEN3_MEDIA.items()}
    media = {f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("audio", "image", "video")}
    media |= {f"{kind}_start_token_id": ids[f"{kind}_bos_token"] for kind in ("audio", "vision")}
    ends = {f"{kind}_end_token_id": ids[f"{kind}_eos_token"] for kind in ("audio", "vision")}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    experts = LAYERS | {"moe_intermediate_size": WIDTH, "num_experts": 4, "num_experts_per_tok": 2}
    experts_with_rope = experts | {"rope_parameters": rope | {"interleaved": True}}
    hearing = {"encoder_layers": 1, "encoder_attention_heads": 2, "downsample_hidden_size": 16}
    sight = {"depth": 2, "num_heads": 2, "deepstack_visual_indexes": [0], "apply_vit_abs_pos_embed": True}
    settings = dict(  # noqa: C408
        thinker_config={
            **media,
            **ends,
            "text_config": experts_with_rope | {"vocab_size": size},
            "audio_config": hearing | dict.fromkeys(("encoder_ffn_dim", "d_model", "output_dim"), WIDTH),
            "vision_config": sight
            | {"image_size": 768}
            | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), WIDTH),
        },
        talker_config={
            **media,
            **CODEC,
            "text_config": experts_with_rope | {"vocab_size": 3072, "shared_expert_intermediate_size": WIDTH},
            "code_predictor_config": LAYERS | {"num_hidden_layers": 1, "num_code_groups": 16},
            "num_code_groups": 16,
            "spatial_merge_size": 2,
            "thinker_hidden_size": WIDTH,
            "accept_hidden_layer": 1,
            "speaker_id": {"chelsie": 2301, "ethan": 2302},
        },
        code2wav_config=LAYERS | {"num_hidden_layers": 1, "decoder_dim": WIDTH},
    )
    config = transformers.Qwen3OmniMoeConfig(**overlaid(settings, sizes))
    enliven(transformers.Qwen3OmniMoeForConditionalGeneration(config)).save_pretrained(folder)
    save_processor(transformers.Qwen3OmniMoeProcessor, tokenizer(size, QWEN3_MEDIA), 16, folder)


def qwen2_5_omni(folder: str) -> None:
    size = 151_936
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5]}}
    hearing = {"encoder_layers": 1, "encoder_attention_heads": 2}
    sight = {"depth": 2, "num_heads": 2, "fullatt_block_indexes": [1]}
    speaker = {"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 16, "enc_se_channels": 16}
    config = transformers.Qwen2_5OmniConfig(
        thinker_config={
            "text_config": LAYERS | rope | {"vocab_size": size},
            "audio_config": hearing | dict.fromkeys(("encoder_ffn_dim", "d_model", "output_dim"), WIDTH),
            "vision_config": sight
            | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), WIDTH),
            "vision_start_token_id": 151652,
            "vision_end_token_id": 151653,
        },
        talker_config=LAYERS | rope | {"embedding_size": WIDTH},
        token2wav_config={
            "dit_config": speaker
            | {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": WIDTH // 2}
            | {"emb_dim": WIDTH, "look_ahead_layers": [1], "look_backward_layers": [0]},
            "bigvgan_config": {"upsample_initial_channel": 2 * WIDTH},
        },
    )
    enliven(transformers.Qwen2_5OmniForConditionalGeneration(config)).save_pretrained(folder)
    voice = {"cond": torch.randn(1, 192), "ref_mel": torch.randn(1, 40, 80), "bos_token": 151872}
    torch.save({"Chelsie": voice, "Ethan": voice | {"bos_token": 151870}}, f"{folder}/spk_dict.pt")
    save_processor(transformers.Qwen2_5OmniProcessor, tokenizer(size, QWEN2_MEDIA), 14, folder)


def qwen3_tts(folder: str, sizes: Mapping[str, Any] = {}) -> None:
    """transformers has no such model, so the talker is put together from layers that have its shapes."""
    from vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz import (
        modeling_qwen3_tts_tokenizer_v2 as codec,
    )

    size, groups = 151_680, 16
    large, small = (LAYERS | sizes.get(part, {}) for part in ("talker", "code_predictor"))
    width, text_width = large["hidden_size"], sizes.get("text_hidden_size", WIDTH)
    weights = {"talker.model.text_embedding.weight": torch.randn(size, text_width)}
    for prefix, shape, words in (("talker.model", large, 3072), ("talker.code_predictor.model", small, 2048)):
        layers = enliven(transformers.Qwen3Model(transformers.Qwen3Config(**shape, vocab_size=words)))
        weights |= {f"{prefix}.{name}": weight for name, weight in layers.state_dict().items()}
        del weights[f"{prefix}.embed_tokens.weight"]
    weights["talker.model.codec_embedding.weight"] = torch.randn(3072, width)
    weights |= linear("talker.codec_head", 3072, width, bias=False)
    for number, outputs in ((1, text_width), (2, width)):
        weights |= linear(f"talker.text_projection.linear_fc{number}", outputs, text_width)
    for group in range(groups - 1):
        weights[f"talker.code_predictor.model.codec_embedding.{group}.weight"] = torch.randn(2048, width)
        weights[f"talker.code_predictor.lm_head.{group}.weight"] = torch.randn(2048, width) * 2.0**40
    talker = (
        large | CODEC | {"num_code_groups": groups, "text_vocab_size": size, "text_hidden_size": text_width}
    )
    talker |= {"codec_think_id": 2154, "position_id_per_seconds": 13}
    voices = {"spk_id": {"vivian": 3065, "ryan": 3061}, "spk_is_dialect": {"vivian": False, "ryan": False}}
    config = {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "dtype": "bfloat16",
        "tts_model_type": "custom_voice",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "talker_config": {
            **talker,
            **voices,
            "codec_language_id": {"english": 2050, "chinese": 2055},
            "code_predictor_config": small | {"num_code_groups": groups},
        },
    }
    save(folder, weights, config=config)
    tokenizer(size, {}).save_pretrained(folder)
    narrow = {"num_hidden_layers": 1, "codebook_dim": WIDTH}
    parts = codec.Qwen3TTSTokenizerV2Config(
        encoder_config=LAYERS
        | narrow
        | {"num_filters": 4, "upsample_groups": WIDTH, "num_quantizers": groups}
        | {"vector_quantization_hidden_dimension": WIDTH},
        decoder_config=LAYERS
        | narrow
        | {"latent_dim": WIDTH, "decoder_dim": WIDTH}
        | sizes.get("decoder", {}),
    )
    model = enliven(codec.Qwen3TTSTokenizerV2Model(parts))
    save(f"{folder}/speech_tokenizer", model.state_dict(), config=parts.to_diff_dict())
    transformers.EncodecFeatureExtractor().save_pretrained(f"{folder}/speech_tokenizer")


def bagel(folder: str) -> None:
    """Its autoencoder's size is fixed in vLLM-Omni's code, so this one takes 200 MB."""
    from vllm_omni.diffusion.models.bagel.autoencoder import AutoEncoder
    from vllm_omni.diffusion.models.bagel.pipeline_bagel import default_ae_params

    size, side, patch = 151_680, 32, 2 * 2 * 16
    language = transformers.Qwen2Config(**LAYERS, vocab_size=size, qk_norm=True, tie_word_embeddings=False)
    language.architectures = ["Qwen2ForCausalLM"]
    weights = {}
    for name, weight in enliven(transformers.Qwen2ForCausalLM(language)).state_dict().items():
        weights[f"language_model.{name}"] = weight
        if "layers" in name or "norm" in name:  # each has a twin that draws
            twin = re.sub(r"(mlp|_proj|norm)\.", r"\1_moe_gen.", name, count=1)
            weights[f"language_model.{twin}"] = weight.flip(0)
    for layer, norm in product(range(2), ("q_norm", "k_norm", "q_norm_moe_gen", "k_norm_moe_gen")):
        weights[f"language_model.model.layers.{layer}.self_attn.{norm}.weight"] = torch.ones(WIDTH // 2)
    sight = transformers.SiglipVisionConfig(**LAYERS, image_size=112, patch_size=14, vision_use_head=False)
    for name, weight in transformers.SiglipVisionModel(sight).state_dict().items():
        weights[f"vit_model.vision_model.{name.removeprefix('vision_model.')}"] = weight
    weights |= AutoEncoder(default_ae_params()).state_dict()
    for name in ("connector.fc1", "connector.fc2", "time_embedder.mlp.2"):
        weights |= linear(name, WIDTH, WIDTH)
    weights |= linear("time_embedder.mlp.0", WIDTH, 256)
    weights |= linear("vae2llm", WIDTH, patch) | linear("llm2vae", patch, WIDTH)
    weights["latent_pos_embed.pos_embed"] = torch.randn(side**2, WIDTH)
    weights["vit_pos_embed.pos_embed"] = torch.randn(8**2, WIDTH)
    config = {
        "architectures": ["BagelForConditionalGeneration"],
        "model_type": "bagel",
        "dtype": "bfloat16",
        "llm_config": language.to_dict(),
        "vit_config": sight.to_dict(),
        "vae_config": {"z_channels": 16, "downsample": 8},
        "max_latent_size": side,
        "vit_max_num_patch_per_side": 8,
    }
    save(folder, weights, config=config, llm_config=language.to_dict(), vit_config=sight.to_dict())
    tokenizer(size, QWEN3_MEDIA | {"edit_token": ("<|fim_middle|>", 151660)}).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 112, "width": 112}).save_pretrained(folder)


def omnivoice(folder: str) -> None:
    size, codes = 151_680, 8 * 1025
    language = transformers.Qwen3Config(**LAYERS, vocab_size=size)
    weights = {
        f"llm.{name}": each for name, each in enliven(transformers.Qwen3Model(language)).state_dict().items()
    }
    weights |= {f"audio_{name}.weight": torch.randn(codes, WIDTH) for name in ("embeddings", "heads")}
    config = {"architectures": ["OmniVoice"], "model_type": "omnivoice", "llm_config": language.to_dict()}
    save(folder, weights, config=config | {"num_step": 4})
    tokenizer(size, {}).save_pretrained(folder)
    ratios = dict.fromkeys(("downsampling_ratios", "upsampling_ratios"), (8, 5, 4, 2, 3))
    hearing = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    codec = transformers.HiggsAudioV2TokenizerConfig(
        target_bandwidths=[2],
        acoustic_model_config=ratios
        | {"encoder_hidden_size": 2, "decoder_hidden_size": WIDTH, "hidden_size": WIDTH},
        semantic_model_config=hearing | {"conv_dim": [16] * 7},
    )
    model = transformers.HiggsAudioV2TokenizerModel(codec)
    for quantizer in model.quantizer.quantizers:
        quantizer.codebook.embed.normal_(0, 0.1)
    enliven(model).float().save_pretrained(f"{folder}/audio_tokenizer")


def minicpm_o(folder: str) -> None:
    from vllm_omni.model_executor.models.minicpmo_4_5 import minicpmo_4_5_omni_llm as thinker

    size, codes = 151_748, 6562
    hearing = {
        "d_model": WIDTH,
        "encoder_ffn_dim": 4 * WIDTH,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
    }
    parts = {
        "llm": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**LAYERS, vocab_size=size)),
        "apm": thinker.MiniCPMWhisperEncoder(transformers.WhisperConfig(**hearing)),
        "audio_projection_layer": thinker.MultiModalProjector(WIDTH, WIDTH),
        "tts.model": transformers.LlamaModel(transformers.LlamaConfig(**LAYERS)),
    }
    weights = {
        f"{prefix}.{name}": each
        for prefix, part in parts.items()
        for name, each in enliven(part).state_dict().items()
    }
    weights |= {
        "tts.emb_text.weight": torch.randn(size, WIDTH),
        "tts.emb_code.0.weight": torch.randn(codes, WIDTH),
    }
    for number, columns in enumerate((1, WIDTH)):
        weights[f"tts.head_code.0.parametrizations.weight.original{number}"] = torch.randn(codes, columns)
        weights |= linear(f"tts.projector_semantic.linear{number + 1}", WIDTH, WIDTH)
    talker = {"llm_dim": WIDTH, "num_vq": 1, "num_audio_tokens": codes, "num_text_tokens": size}
    config = LAYERS | {
        "architectures": ["MiniCPMO"],
        "model_type": "minicpmo",
        "version": "4.5",
        "dtype": "bfloat16",
        "vocab_size": size,
        "attention_bias": False,
        "auto_map": {"AutoConfig": "remote.Config", "AutoProcessor": "remote.Processor"},
        "audio_config": hearing,
        "tts_config": LAYERS | talker | {"audio_bos_token_id": 151687, "text_eos_token_id": 151692},
    }
    save(folder, weights, config=config)
    shutil.copy(Path(__file__).with_name("omni_tiny_minicpmo.py"), f"{folder}/remote.py")
    marks = {f"mark_{number}": (word, number) for word, number in MINICPM_MARKS.items()}
    tokenizer(size, QWEN3_MEDIA | marks).save_pretrained(folder)


def personaplex(folder: str) -> None:
    """In Moshi's layout. Only its codec, Mimi, has the real size, which vLLM-Omni has in its code."""
    Path(folder, "voices").mkdir(parents=True, exist_ok=True)
    for voice in ("NATF2", "NATM1"):
        torch.save({"embeddings": torch.randn(5, 1, 1, WIDTH)}, f"{folder}/voices/{voice}.pt")
    words, codes, steps = 320, 2048, 16
    with Path(folder, "tokenizer_spm_32k_3.model").open("wb") as file:
        sentences = iter((__doc__ or "").splitlines())
        options = {"model_type": "bpe", "byte_fallback": True, "pad_id": 3, "minloglevel": 2}
        SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, vocab_size=words, **options
        )
    tables = {"text_emb": words + 1, "depformer_text_emb": words + 1}
    tables |= {f"{name}.{step}": codes + 1 for name in ("emb", "depformer_emb") for step in range(steps)}
    weights = {f"{name}.weight": torch.randn(rows, WIDTH) for name, rows in tables.items()}
    weights["out_norm.alpha"] = torch.ones(1, 1, WIDTH)
    sizes = {"text_linear": (words, WIDTH)}
    for step in range(steps):
        sizes |= {f"depformer_in.{step}": (WIDTH, WIDTH), f"linears.{step}": (codes, WIDTH)}
    gates = {"transformer": ["gating"], "depformer": [f"gating.{step}" for step in range(steps)]}
    for (stack, own), number in product(gates.items(), range(2)):
        layer, rows = f"{stack}.layers.{number}", len(own) * WIDTH
        weights |= {f"{layer}.norm{each}.alpha": torch.ones(1, 1, WIDTH) for each in (1, 2)}
        weights[f"{layer}.self_attn.in_proj_weight"] = torch.randn(3 * rows, WIDTH) / WIDTH**0.5
        sizes[f"{layer}.self_attn.out_proj"] = rows, WIDTH
        for gate in own:
            sizes[f"{layer}.{gate}.linear_in"] = 4 * WIDTH, WIDTH
            sizes[f"{layer}.{gate}.linear_out"] = WIDTH, 2 * WIDTH
    for name, size in sizes.items():
        weights |= linear(name, *size, bias=False)
    config = {
        "model_type": "personaplex",
        "dtype": "bfloat16",
        "text_vocab_size": words,
        "text_embedding_rows": words + 1,
        "temporal_config": LAYERS | {"vocab_size": words},
        "depformer_config": LAYERS,
    }
    save(folder, weights, config=config)
    save_file(mimi(), f"{folder}/tokenizer-e351c8d8-checkpoint125.safetensors")


def mimi() -> dict[str, Any]:
    weights = {}
    model = enliven(transformers.MimiModel(transformers.MimiConfig()))
    for name, weight in model.state_dict().items():
        if "_transformer" not in name:
            for pattern, moshis in MIMI_NAMES.items():
                name = re.sub(pattern, moshis, name)
            weights[name] = torch.randn_like(weight) if name.endswith("embedding_sum") else weight
    for side, number in product(("encoder", "decoder"), range(8)):
        layer, width = f"{side}_transformer.transformer.layers.{number}", 512
        weights[f"{layer}.self_attn.in_proj_weight"] = torch.randn(3 * width, width) / width**0.5
        weights |= linear(f"{layer}.self_attn.out_proj", width, width, bias=False)
        for each, size in enumerate(((4 * width, width), (width, 4 * width)), 1):
            weights |= linear(f"{layer}.linear{each}", *size, bias=False)
            weights[f"{layer}.norm{each}.weight"] = torch.ones(width)
            weights[f"{layer}.norm{each}.bias"] = torch.zeros(width)
            weights[f"{layer}.layer_scale_{each}.scale"] = torch.full((width,), 0.1)
    return {name: weight.to(torch.bfloat16) for name, weight in weights.items()}


def linear(name: str, outputs: int, inputs: int, bias: bool = True) -> dict[str, Any]:
    weight = {f"{name}.weight": torch.randn(outputs, inputs) / inputs**0.5}
    return weight | ({f"{name}.bias": torch.zeros(outputs)} if bias else {})


def save(folder: str, weights: dict[str, Any], **files: Any) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    halved = {name: weight.to(torch.bfloat16).contiguous() for name, weight in weights.items()}
    save_file(halved, f"{folder}/model.safetensors")
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))


MODELS: dict[str, Callable[[str], None]] = {
    "qwen3-omni": qwen3_omni,
    "qwen2.5-omni": qwen2_5_omni,
    "qwen3-tts": qwen3_tts,
    "bagel": bagel,
    "omnivoice": omnivoice,
    "minicpm-o": minicpm_o,
    "personaplex": personaplex,
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODELS:
        sys.exit(f"usage: omni_tiny.py {{{'|'.join(MODELS)}}} FOLDER")
    torch.manual_seed(0)
    MODELS[sys.argv[1]](sys.argv[2])
