"""GET /openapi.json. Its bodies come from the types that check requests, so the two cannot part."""

from typing import Any

from aiohttp import web
from msgspec.json import schema_components

from omnistage.gateway.conversation import ROLES
from omnistage.gateway.media.audio_out import CONTENT_TYPES
from omnistage.gateway.openai import reply_shapes as shapes
from omnistage.gateway.openai.chat_body import ChatBody
from omnistage.gateway.openai.completion_body import CompletionBody
from omnistage.gateway.openai.embeddings import EmbeddingBody
from omnistage.gateway.openai.images import ImageBody, ImageEditBody
from omnistage.gateway.openai.responses.body import ResponseBody
from omnistage.gateway.openai.speech import SpeechBody
from omnistage.gateway.openai.speech_batch import SpeechBatchBody
from omnistage.gateway.openai.tokenizer import DetokenizeBody, TokenizeBody
from omnistage.gateway.openai.transcriptions import TranscriptionBody
from omnistage.gateway.openai.uploaded_voices import VoiceBody
from omnistage.gateway.openai.videos.generation import VideoBody
from omnistage.gateway.pipeline import PIPELINE
from omnistage.gateway.server.forms import JSON_FIELDS
from omnistage.gateway.server.keys import KEYS
from omnistage.gateway.server.replies import EVENT_STREAM, json_reply
from omnistage.version import __version__

Schema = dict[str, Any]

_JSON = "application/json"
_STRING, _NULL = {"type": "string"}, {"type": "null"}
_BINARY = {"type": "string", "format": "binary"}
_JSON_BODIES = (
    *(ChatBody, CompletionBody, ResponseBody, SpeechBody, SpeechBatchBody, ImageBody),
    *(EmbeddingBody, TokenizeBody, DetokenizeBody),
)
_FILES = {
    TranscriptionBody: "file",
    ImageEditBody: "image",
    VideoBody: "input_reference",
    VoiceBody: "audio_sample",
}
"""The bodies that are forms, each with its field for a file."""
_REPLIES = (
    *(shapes.ChatCompletion, shapes.Completion, shapes.Transcription, shapes.Images),
    *(shapes.Embeddings, shapes.Tokens, shapes.Detokenized, shapes.Voices, shapes.Models, shapes.ErrorReply),
)
_ERRORS = {
    "400": "The request is malformed, or asks for what cannot be honoured. `param` names the field.",
    "401": "The API key is missing or wrong.",
    "404": "There is no such model, or this pipeline has no stages for the route.",
    "408": "The body stopped arriving.",
    "413": "The body is too large.",
    "429": "A queue or a buffer is full. Try again after `Retry-After` seconds.",
    "4XX": "A stage refused the request.",
    "5XX": "A stage failed, was lost or has no replica, or the time ran out. `stage` names it.",
}


async def openapi(request: web.Request) -> web.Response:
    config, keyed = request.app[PIPELINE].config, request.app[KEYS].required
    # Anyone may read this page, and the models' names are for those with a key.
    model = _STRING if keyed else {"type": "string", "enum": request.app[PIPELINE].models}
    document = {
        "openapi": "3.1.0",
        "info": {"title": "omnistage", "version": __version__},
        "paths": _paths(model),
        "components": {
            "schemas": _schemas(model, config.strict_parameters),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}] if keyed else [],
    }
    return json_reply(document)


def _paths(model: Schema) -> dict[str, Any]:
    sounds = dict.fromkeys(CONTENT_TYPES.values(), _BINARY)
    events: Schema = {EVENT_STREAM: {}}
    texts = dict.fromkeys(["text/plain", "text/vtt"], _STRING)
    anything, video = {_JSON: {"type": "object"}}, {"video/mp4": _BINARY}
    name = {"name": "model", "in": "path", "required": True, "schema": model}
    return {
        "/v1/chat/completions": _post("chat", ChatBody, _json(shapes.ChatCompletion) | events),
        "/v1/completions": _post("complete", CompletionBody, _json(shapes.Completion) | events),
        "/v1/responses": _post("respond", ResponseBody, anything | events),
        "/v1/audio/speech": _post("speak", SpeechBody, sounds | events),
        "/v1/audio/speech/batch": _post("speakBatch", SpeechBatchBody, anything),
        "/v1/audio/transcriptions": _post(
            "transcribe", TranscriptionBody, _json(shapes.Transcription) | texts | events
        ),
        "/v1/audio/translations": _post(
            "translate", TranscriptionBody, _json(shapes.Transcription) | texts | events
        ),
        "/v1/embeddings": _post("embed", EmbeddingBody, _json(shapes.Embeddings)),
        "/tokenize": _post("tokenize", TokenizeBody, _json(shapes.Tokens)),
        "/detokenize": _post("detokenize", DetokenizeBody, _json(shapes.Detokenized)),
        "/v1/images/generations": _post("draw", ImageBody, _json(shapes.Images)),
        "/v1/images/edits": _post("edit", ImageEditBody, _json(shapes.Images)),
        "/v1/audio/generate": _post("generateSound", SpeechBody, sounds | events),
        "/v1/audio/voices": {"get": _operation("listVoices", _json(shapes.Voices))}
        | _post("uploadVoice", VoiceBody, anything),
        "/v1/audio/voices/{name}": _named("name", delete=_operation("deleteVoice", anything)),
        "/v1/videos/sync": _post("makeVideo", VideoBody, video),
        "/v1/videos": {"get": _operation("listVideos", anything)} | _post("createVideo", VideoBody, anything),
        "/v1/videos/{video}": _named(
            "video", get=_operation("getVideo", anything), delete=_operation("deleteVideo", anything)
        ),
        "/v1/videos/{video}/content": _named("video", get=_operation("downloadVideo", video)),
        "/v1/models": {"get": _operation("listModels", _json(shapes.Models))},
        "/v1/models/{model}": {"get": _operation("getModel", _json(shapes.Model)) | {"parameters": [name]}},
    }


def _named(name: str, **operations: dict[str, Any]) -> dict[str, Any]:
    parameters = [{"name": name, "in": "path", "required": True, "schema": _STRING}]
    return {method: operation | {"parameters": parameters} for method, operation in operations.items()}


def _post(name: str, body: type, answers: dict[str, Any]) -> dict[str, Any]:
    content = {_JSON if body in _JSON_BODIES else "multipart/form-data": {"schema": _ref(body)}}
    return {"post": _operation(name, answers) | {"requestBody": {"required": True, "content": content}}}


def _operation(name: str, answers: dict[str, Any]) -> dict[str, Any]:
    def response(description: str, content: dict[str, Any]) -> dict[str, Any]:
        return {"description": description, "content": {type_: {"schema": s} for type_, s in content.items()}}

    errors = {status: response(meaning, _json(shapes.ErrorReply)) for status, meaning in _ERRORS.items()}
    return {"operationId": name, "responses": {"200": response("The answer.", answers), **errors}}


def _schemas(model: Schema, is_strict: bool) -> dict[str, Schema]:
    _, schemas = schema_components(
        [*_JSON_BODIES, *_FILES, *_REPLIES], ref_template="#/components/schemas/{name}"
    )
    for body in _JSON_BODIES:
        schema = schemas[body.__name__]
        schema["additionalProperties"] = {"type": "null"}  # a null is a field left unset
        fields = schema["properties"] | {"model": model}
        schema["properties"] = {
            name: field if name in schema["required"] or _NULL in field.get("anyOf", ()) else _or_null(field)
            for name, field in fields.items()
        }
    chat = schemas[ChatBody.__name__]["properties"]
    chat["messages"]["items"] = _message()
    chat["extra_body"] = _or_null({"type": "object", "description": "More fields, as vLLM-Omni takes them."})
    special = dict.fromkeys(JSON_FIELDS, _STRING | {"contentMediaType": _JSON}) | {"model": model}
    for form, file in _FILES.items():
        fields = schemas[form.__name__]["properties"]
        fields |= {name: special[name] for name in special.keys() & fields} | {file: _BINARY}
    schemas[TranscriptionBody.__name__]["required"] = ["file"]
    if not is_strict:
        for schema in schemas.values():
            schema.pop("additionalProperties", None)
    return schemas


def _message() -> Schema:
    def part(type_: str, value: Schema) -> Schema:
        return _object(type={"const": type_}, **{type_: value})

    url = {"anyOf": [_object(url=_STRING), _STRING], "description": "A data: URL, or one of mediaHosts."}
    parts = [
        *(part(type_, _STRING) for type_ in ("text", "refusal")),
        *(part(type_, url) for type_ in ("image_url", "audio_url", "video_url")),
        part("input_audio", _object(data=_STRING | {"contentEncoding": "base64"})),
    ]
    content = {"anyOf": [_STRING, {"type": "array", "items": {"anyOf": parts}}, {"type": "null"}]}
    return _object(role={"enum": list(ROLES)}, content=content) | {"required": ["role"]}


def _object(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _ref(shape: type) -> Schema:
    return {"$ref": f"#/components/schemas/{shape.__name__}"}


def _json(shape: type) -> dict[str, Any]:
    return {_JSON: _ref(shape)}
