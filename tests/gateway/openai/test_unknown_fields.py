import ast
import json
import sysconfig
from pathlib import Path

import httpx
import pytest

from omnistage.gateway.openai.chat_body import ChatBody
from omnistage.gateway.openai.completion_body import CompletionBody
from omnistage.gateway.openai.embeddings import EmbeddingBody
from omnistage.gateway.openai.images import ImageBody
from omnistage.gateway.openai.responses.body import ResponseBody
from omnistage.gateway.openai.speech import SpeechBody
from omnistage.gateway.openai.transcriptions import TranscriptionBody
from omnistage.gateway.openai.unknown_fields import REFUSED
from tests.gateway.media.files import tone

SITE = Path(sysconfig.get_path("purelib"))
VLLM = SITE / "vllm/entrypoints"
OMNI = SITE.parents[2] / "omni/vllm_omni/entrypoints/openai/protocol"
CHAT = {"messages": [{"role": "user", "content": "a b"}]}


@pytest.mark.parametrize(
    ("body", "openai", "file", "name"),
    [
        (
            ChatBody,
            "chat/completion_create",
            VLLM / "openai/chat_completion/protocol.py",
            "ChatCompletionRequest",
        ),
        (CompletionBody, "completion_create", VLLM / "openai/completion/protocol.py", "CompletionRequest"),
        (
            ResponseBody,
            "responses/response_create",
            VLLM / "openai/responses/protocol.py",
            "ResponsesRequest",
        ),
        (SpeechBody, "audio/speech_create", OMNI / "audio.py", "OpenAICreateSpeechRequest"),
        (
            TranscriptionBody,
            "audio/translation_create",
            VLLM / "speech_to_text/translation/protocol.py",
            "TranslationRequest",
        ),
        (EmbeddingBody, "embedding_create", VLLM / "pooling/base/protocol.py", "PoolingBasicRequestMixin"),
        (ImageBody, "image_generate", OMNI / "images.py", "ImageGenerationRequest"),
        (
            TranscriptionBody,
            "audio/transcription_create",
            VLLM / "speech_to_text/transcription/protocol.py",
            "TranscriptionRequest",
        ),
    ],
)
def test_what_openai_or_vllm_defines_is_taken_or_refused_and_never_ignored(body, openai, file, name):
    def fields_in(path, is_wanted):
        (shape,) = [
            node
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.ClassDef) and is_wanted(node.name)
        ]
        return {line.target.id for line in shape.body if isinstance(line, ast.AnnAssign)}

    defined = fields_in(file, name.__eq__)
    defined |= fields_in(
        SITE / f"openai/types/{openai}_params.py", lambda name: name.endswith(("Params", "ParamsBase"))
    )
    lacking = {name for name in defined if name[0] != "_"} - {"file", *body.__struct_encode_fields__}
    assert lacking <= REFUSED[body.__name__]
    assert not REFUSED[body.__name__] & set(body.__struct_encode_fields__)


@pytest.mark.slow
def test_a_front_end_s_own_fields_are_ignored_and_named(toy):
    own = {"chat_id": "1", "stream_options": {"mine": 1}, "a\r\nb: é": 1, "unset": None}
    reply = httpx.post(f"{toy.url}/v1/chat/completions", json=CHAT | own | {"stream": True})
    assert reply.headers["x-ignored-parameters"] == "chat_id, stream_options.mine, a%0D%0Ab%3A%20%C3%A9"
    assert reply.text.endswith("[DONE]\n\n")
    assert "x-ignored-parameters" not in httpx.post(f"{toy.url}/v1/chat/completions", json=CHAT).headers

    many = {f"{number}{'é' * 1000}": 1 for number in range(1000)}
    assert (
        len(httpx.post(f"{toy.url}/v1/chat/completions", json=CHAT | many).headers["x-ignored-parameters"])
        < 8000
    )

    form = httpx.post(
        f"{toy.url}/v1/audio/transcriptions", files={"file": tone()}, data={"vad_filter": "true"}
    )
    assert (form.status_code, form.headers["x-ignored-parameters"]) == (200, "vad_filter")


@pytest.mark.slow
def test_one_that_upstream_defines_is_refused_and_so_is_any_by_a_strict_gateway(toy, guarded):
    error = httpx.post(f"{toy.url}/v1/chat/completions", json=CHAT | {"use_beam_search": True}).json()[
        "error"
    ]
    assert (error["param"], error["code"]) == ("use_beam_search", "unsupported_parameter")
    error = guarded.http.post("/v1/chat/completions", json=CHAT | {"chat_id": "1"}).json()["error"]
    assert (error["param"], error["code"]) == ("chat_id", "unsupported_parameter")


@pytest.mark.slow
def test_vllm_s_fields_reach_the_stage_or_the_answer(toy):
    fields = {
        "bad_words": ["x"],
        "cache_salt": "s",
        "truncate_prompt_tokens": 5,
        "continue_final_message": True,
    }
    messages = [*CHAT["messages"], {"role": "assistant", "content": "So: "}]
    reply = toy.client.chat.completions.create(
        model="toy",
        messages=messages,
        metadata={"do": "show"},
        extra_body=fields | {"request_id": "mine", "echo": True, "priority": -1},
    )
    assert reply.id == "chatcmpl-mine"
    echoed, seen = reply.choices[0].message.content.split(" ", 1)
    assert echoed == "So:"
    assert json.loads(seen)["params"].items() >= (fields | {"add_generation_prompt": False}).items()
