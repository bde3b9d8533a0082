"""A chat's choice in vLLM-Omni's shape, for `gateway.audioChunks: vllmOmni`."""

from typing import Any

from omnistage.chunks import Audio
from omnistage.gateway.media.audio_out import AudioEncoder, in_base64
from omnistage.gateway.openai.chat_reply import ChatChoice
from omnistage.gateway.openai.choices import Head
from omnistage.gateway.server.replies import Piece


class OmniChoice(ChatChoice):
    """Whole, each modality is a choice of its own. Streamed, `modality` says what `content` holds."""

    async def whole(self) -> list[dict[str, Any]]:
        (choice,) = await super().whole()
        audio, images = choice["message"].pop("audio", None), choice["message"].pop("images", None)
        choices = [choice] if self.writes and "text" in self.run.answer.outputs else []
        shared = {name: value for name, value in choice.items() if name != "routed_experts"}
        other = shared | {"logprobs": None, "finish_reason": "stop"}
        if audio:
            message = {"role": "assistant", "content": None, "audio": audio}
            choices.append(other | {"message": message, "audio_metadata": self._describe(self.encoder)})
        if images:
            choices.append(other | {"message": {"role": "assistant", "content": images}})
        return choices or [choice]

    def head_for(self, modality: str) -> Head:
        return self.head | {"modality": modality}

    def no_delta(self) -> dict[str, Any]:
        return {"delta": {"content": ""}}

    def text_delta(self, text: str) -> dict[str, Any]:
        return {"content": text} if self.writes else {}

    async def audio_events(self, chunks: list[Audio]) -> list[Piece]:
        """Each event holds a whole file."""
        encoder = AudioEncoder(self.format, streamed=False)
        await encoder.add(chunks)
        content = await in_base64(await encoder.finish())
        choice = {"delta": {"content": content}, "audio_metadata": self._describe(encoder)}
        return self.event("audio", choice) if encoder.frames else []

    async def last_audio_event(self) -> list[Piece]:
        return []

    def image_event(self, part: dict[str, Any]) -> list[Piece]:
        return self.event("image", {"delta": {"content": [part]}})

    def _describe(self, encoder: AudioEncoder) -> dict[str, Any]:
        format_ = self.format.removesuffix("16")
        return {
            "format": format_,
            "sample_rate_hz": encoder.rate,
            "frame_count": encoder.frames,
            "channels": 1,
        }
