import pytest

from omnistage import Text
from tests.models.engine.driving import FRANCE, ask

pytestmark = [pytest.mark.models, pytest.mark.timeout(900), pytest.mark.asyncio(loop_scope="package")]


@pytest.mark.parametrize(
    "params",
    [
        {"max_tokens": 40},
        {"max_tokens": 4},
        {"stop": ["France is P"]},
        {"stop": ["of Fr"], "include_stop_str_in_output": True},
        {"stop": ["France is Rome"], "max_tokens": 6},
        {"min_tokens": 10, "max_tokens": 11, "stop": ["capital"]},
        {"prompt": "猫犬猫犬猫犬猫犬", "max_tokens": 7},
        {"logprobs": True, "repetition_penalty": 1.5, "max_tokens": 4},
    ],
    ids=str,
)
async def test_an_answer_goes_on_the_same_from_every_chunk(engine, params):
    whole = await ask(engine, FRANCE, **params)
    assert whole.text
    for cut in range(1, len(whole.chunks) + 1):
        rest = await ask(engine, FRANCE, resumed=whole.chunks[:cut], **params)
        rest.chunks[:0] = whole.chunks[:cut]
        assert (rest.text, rest.ids, rest.reason) == (whole.text, whole.ids, whole.reason), cut
        assert (rest.usage.prompt_tokens, rest.usage.completion_tokens) == (
            whole.usage.prompt_tokens,
            whole.usage.completion_tokens,
        )
        assert sum(len(chunk.logprobs) for chunk in rest.chunks) == len(whole.ids) * ("logprobs" in params)


async def test_it_goes_on_from_what_was_sent_not_from_what_it_would_have_said(engine):
    begun = "The capital of Japan is"
    sent = Text(begun, token_ids=engine.client.renderer.get_tokenizer().encode(begun))
    assert (await ask(engine, FRANCE, resumed=[sent])).text.startswith(" Tokyo")
