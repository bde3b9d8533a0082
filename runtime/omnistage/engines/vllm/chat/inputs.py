"""What a chat stage is given, read as far as the prompt needs it."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from omnistage.chunks import Audio, Chunk, Data, Image, Tensors, Text, Video
from omnistage.engine import Request, RequestError
from omnistage.engines.vllm.chat.images import MOST_PICTURES
from omnistage.engines.vllm.disaggregation.headers import Encoded, Prefilled, read_header
from omnistage.engines.vllm.faults import too_long

EMBEDDINGS = "prompt_embeds"
_MOST_MEDIA_BYTES = 512 << 20


@dataclass
class Inputs:
    stream: AsyncIterator[Any]
    skip: Callable[[str, int], None]
    turn: list[Chunk] = field(default_factory=list)
    embeddings: dict[str, list[Any]] = field(default_factory=dict)
    """By the stage that yielded them."""
    counts: Counter[str] = field(default_factory=Counter)
    """The chunks that `turn` and `embeddings` were read from, by their source."""
    encoded: Encoded | None = None
    pictures: dict[str, Any] = field(default_factory=dict)
    """What an `encode` stage made of each picture, by its hash."""
    prefilled: Prefilled | None = None
    prefiller: str = ""
    early_blocks: list[Tensors] = field(default_factory=list)

    async def blocks(self) -> AsyncIterator[Tensors]:
        """The KV cache from the `prefill` stage, which is left in its stream until there is room for it."""
        while self.early_blocks:
            yield self.early_blocks.pop(0)
        async for chunk in self.stream:
            if isinstance(chunk, Tensors) and chunk.source == self.prefiller:
                yield chunk


async def read_inputs(request: Request, context: int, most_characters: int) -> Inputs:
    inputs = Inputs(aiter(request.input), request.skip_input)
    encoder, characters, rows, pictures, media = None, 0, 0, 0, 0
    async for chunk in _until_blocks(request, inputs):
        if isinstance(chunk, Data):
            header = read_header(chunk)
            if isinstance(header, Prefilled) and not inputs.prefilled:
                inputs.prefilled, inputs.prefiller = header, chunk.source
            elif isinstance(header, Encoded):
                inputs.encoded, encoder = header, chunk.source
        elif isinstance(chunk, Tensors) and chunk.source == encoder:
            inputs.pictures |= chunk.tensors
        elif isinstance(chunk, Tensors) and inputs.prefilled and chunk.source == inputs.prefiller:
            inputs.early_blocks.append(chunk)
        elif isinstance(chunk, Tensors):
            inputs.embeddings.setdefault(chunk.source, []).append(embeddings := _embeddings_in(chunk))
            inputs.counts[chunk.source] += 1
            rows += len(embeddings)
        elif isinstance(chunk, Audio | Video):
            inputs.turn.append(chunk)
            if (
                media := media + (chunk.samples if isinstance(chunk, Audio) else chunk.frames).nbytes
            ) > _MOST_MEDIA_BYTES:
                raise too_long(context, "messages")
        elif isinstance(chunk, Image) or (isinstance(chunk, Text) and chunk.text):
            inputs.turn.append(chunk)
            inputs.counts[chunk.source] += 1
            pictures += isinstance(chunk, Image)
            characters += len(chunk.text) if isinstance(chunk, Text) else 0
        if characters > most_characters or rows >= context:
            raise too_long(context, "prompt" if "prompt" in request.params else "messages")
        if pictures > MOST_PICTURES:
            raise RequestError(f"a request can hold {MOST_PICTURES} pictures at most", param="messages")
    return inputs


async def _until_blocks(request: Request, inputs: Inputs) -> AsyncIterator[Any]:
    """All that the prefill stage has read, and the other inputs. A cache can be too large to read ahead."""
    async for chunk in inputs.stream:
        yield chunk
        if (header := inputs.prefilled) is None:
            continue
        if len(request.inputs) <= 1:
            if inputs.counts.total() == header.chunks_read:
                return
        elif header.sources is not None and inputs.counts >= Counter(header.sources):
            for name in request.inputs:
                if name != inputs.prefiller:
                    async for other in request.inputs[name]:
                        yield other
            return


def _embeddings_in(chunk: Tensors) -> Any:
    if set(chunk.tensors) != {EMBEDDINGS} or chunk.tensors[EMBEDDINGS].ndim != 2:
        raise RequestError(
            f"stage {chunk.source!r} yields tensors that are not one {EMBEDDINGS!r} of the shape (tokens, "
            "hidden size); if they are not meant for this stage, leave `tensors` out of its `accepts`"
        )
    return chunk.tensors[EMBEDDINGS]
