import random

import pytest

from omnistage import Text
from omnistage.engines.vllm.conversation import build_conversation
from omnistage.engines.vllm.special_tokens import BREAK, SpecialTokens

TYPED, AUDIO = {"type": "text", "text": "replaced"}, {"type": "input_audio"}


def typed(text):
    return Text(text, source="request")


def heard(text, source="listen"):
    return Text(text, source=source)


@pytest.mark.parametrize(
    ("content", "chunks", "turn"),
    [
        ("replaced", [typed("Hi")], "Hi"),
        ([AUDIO], [heard("Hel"), heard("lo")], "Hello"),
        ([TYPED, AUDIO, TYPED], [heard("b"), typed("A"), typed("C"), heard("b")], "A\nbb\nC"),
        ([AUDIO, TYPED], [typed("B"), heard("a")], "a\nB"),
        ("replaced", [heard("translated")], "translated"),
        ([AUDIO], [heard("y", "two"), heard("x", "one"), heard("y", "two")], "x\nyy"),
        ([AUDIO], [], ""),
    ],
)
def test_the_input_is_the_last_user_turn(content, chunks, turn):
    earlier = [{"role": "user", "content": "Before"}, {"role": "assistant", "content": "Yes"}]
    conversation = build_conversation([*earlier, {"role": "user", "content": content}], chunks)
    assert conversation == [*earlier, {"role": "user", "content": turn}]


def test_with_no_messages_the_input_is_the_conversation():
    assert build_conversation([], [heard("Hi")]) == [{"role": "user", "content": "Hi"}]


def test_no_url_reaches_vllm():
    image = {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}
    messages = [{"role": "system", "content": [image, {"type": "text", "text": "Look"}]}]
    assert build_conversation(messages, []) == [{"role": "system", "content": "Look"}]


def test_no_special_token_survives_and_nothing_else_changes():
    tokens = ["<|end|>", "<s>", "<<s>>", "[INST]", "s>["]
    special, chance = SpecialTokens(tokens), random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices([*tokens, *"<>|s[ ", "end"], k=12))
        (message,) = special.as_text([{"content": text}])
        assert not any(token in message["content"] for token in tokens)
        assert message["content"].replace(BREAK, "") == text
    assert special.as_text("a <|b|> <sum> [1]") == "a <|b|> <sum> [1]"
