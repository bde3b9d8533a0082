"""The answers' fields, for the OpenAPI document. The tests hold real answers against them."""

from typing import Any, Literal, NotRequired, TypedDict


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None
    stage: str | None


class ErrorReply(TypedDict):
    error: Error


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class SpokenAnswer(TypedDict):
    id: str
    data: str
    transcript: str
    expires_at: int


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: dict[Literal["url"], str]


class AnswerMessage(TypedDict):
    role: Literal["assistant"]
    content: str | list[ImagePart] | None
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    audio: NotRequired[SpokenAnswer]
    images: NotRequired[list[ImagePart]]
    data: NotRequired[list[Any]]


class ChatChoice(TypedDict):
    index: int
    message: AnswerMessage
    logprobs: dict[Literal["content"], list[dict[str, Any]]] | None
    finish_reason: str
    token_ids: NotRequired[list[int]]
    routed_experts: NotRequired[str]


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    input_transcript: NotRequired[str]
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[list[dict[str, Any] | None] | None]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str
    token_ids: NotRequired[list[int]]
    routed_experts: NotRequired[str]
    prompt_token_ids: NotRequired[list[int] | None]
    prompt_logprobs: NotRequired[list[dict[str, Any] | None] | None]


class Completion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage


class Segment(TypedDict):
    id: int
    start: float
    end: float
    text: str


class Duration(TypedDict):
    type: Literal["duration"]
    seconds: int


class Transcription(TypedDict):
    text: str
    usage: Duration
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Segment]]
    data: NotRequired[list[Any]]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Images(TypedDict):
    created: int
    data: list[dict[Literal["b64_json"], str]]
    output_format: str
    size: str


class Voices(TypedDict):
    voices: list[str]
    uploaded_voices: list[dict[str, str | int]]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
