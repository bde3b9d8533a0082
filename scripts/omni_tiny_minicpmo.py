"""The code that a tiny MiniCPM-o 4.5 checkpoint brings along, as the real one does. omni_tiny.py copies it.

Its processor takes only a session's audio. A tone for each code stands in for its vocoder, whose classes are
in no package that vLLM-Omni installs.
"""

from typing import Any

import torch
import transformers
from vllm_omni.model_executor.models.minicpmo_4_5 import minicpmo_4_5_code2wav, minicpmo_4_5_omni_llm
from vllm_omni.model_executor.models.minicpmo_4_5.batched_token2wav import BatchedToken2WavState

SAMPLES_A_CODE = 960


class Config(minicpmo_4_5_omni_llm.MiniCPMOConfig):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An engine's process gets this class as a copy, and never imports the module."""
        self.__dict__ = state
        minicpmo_4_5_code2wav.MiniCPMO45Code2Wav._build_backend = lambda it: setattr(it, "backend", Tones())


class Processor(transformers.ProcessorMixin):  # type: ignore[misc]
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._features = tokenizer, transformers.WhisperFeatureExtractor()

    @classmethod
    def from_pretrained(cls, folder: str, **_: Any) -> "Processor":
        return cls(transformers.Qwen2Tokenizer.from_pretrained(folder))

    def process_audio_streaming(self, samples: Any, **_: Any) -> Any:
        """A second, and the two frames on each side that the encoder drops."""
        mel = self._features(samples, sampling_rate=16_000, return_tensors="pt").input_features[..., :104]
        return transformers.BatchFeature(
            {"audio_features": mel.bfloat16(), "audio_feature_lens": [torch.tensor([100])]}
        )


class Tones:
    def prepare_prompt(self, *_: Any) -> None:
        """Every voice sounds the same."""

    evict_prompt = prepare_prompt

    def setup_batch(self, _: Any, size: int) -> list[Any]:
        return [BatchedToken2WavState({}, {})] * size

    def decode_batch(self, codes: Any, _: Any, states: list[Any], **__: Any) -> tuple[list[Any], list[Any]]:
        phase = torch.arange(SAMPLES_A_CODE) / 24_000
        return [(each[:, None] * phase).sin().flatten() / 2 for each in codes], states

    decode_ragged_batch = decode_batch
