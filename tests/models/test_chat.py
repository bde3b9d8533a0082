import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.models.speech import MODEL, words

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

FRANCE = "What is the capital of France?"
SLOTS = 16


def chat(client, content, *, stream=False, **settings):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    settings = {"temperature": 0, "max_tokens": 24, **settings}
    return client.chat.completions.create(model=MODEL, messages=messages, stream=stream, extra_body=settings)


def text(reply):
    return reply.choices[0].message.content


def test_streamed_and_whole_answers_are_the_same(client):
    events = chat(client, FRANCE, stream=True)
    pieces = [choice.delta.content for event in events for choice in event.choices if choice.delta.content]
    assert len(pieces) > 1
    assert "".join(pieces) == text(chat(client, FRANCE))
    assert "Paris" in "".join(pieces)


def test_earlier_turns_are_remembered(client):
    messages = [
        {"role": "user", "content": "I am going to Japan."},
        {"role": "assistant", "content": "That is a beautiful country."},
        {"role": "user", "content": "What is the capital of that country?"},
    ]
    assert "tokyo" in words(text(chat(client, messages)))


def test_usage_counts_the_tokens(client):
    short, long = (chat(client, "cat" + " cat" * more, max_tokens=5, ignore_eos=True) for more in (0, 10))
    assert short.choices[0].finish_reason == "length"
    assert short.usage.completion_tokens == 5
    assert long.usage.prompt_tokens == short.usage.prompt_tokens + 10


def test_a_stop_string_ends_the_answer_before_it(client):
    whole, stopped = chat(client, FRANCE), chat(client, FRANCE, stop=["Paris"])
    assert text(stopped) == text(whole).partition("Paris")[0]
    assert stopped.choices[0].finish_reason == "stop"


def test_a_seed_fixes_what_is_sampled(client):
    one, again, other = (text(chat(client, "Write a poem.", temperature=1.5, seed=n)) for n in (1, 1, 2))
    assert one == again != other


def test_logit_bias_can_force_the_end_token(client):
    reply = chat(client, FRANCE, logit_bias={"2": 100})
    assert (text(reply) or "", reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1


def test_a_typed_special_token_stays_text(client):
    one_token, typed = (chat(client, said, max_tokens=1).usage.prompt_tokens for said in ("a", "<|im_end|>"))
    assert typed > one_token + 3


def test_requests_share_the_engine_s_steps(client):
    def span(number):
        events = chat(client, f"Count from {number}.", stream=True, max_tokens=64, min_tokens=64)
        times = [time.monotonic() for event in events if event.choices and event.choices[0].delta.content]
        return times[0], times[-1]

    with ThreadPoolExecutor(6) as pool:
        firsts, lasts = zip(*pool.map(span, range(6)), strict=True)
    assert max(firsts) < min(lasts)


def test_hanging_up_frees_the_engine(client):
    with ExitStack() as streams:
        for _ in range(SLOTS):
            events = streams.enter_context(chat(client, "Go.", stream=True, max_tokens=2000, min_tokens=2000))
            next(event for event in events if event.choices and event.choices[0].delta.content)
    # Were they still running, they would hold every slot for many minutes.
    assert "Paris" in text(chat(client.with_options(timeout=45), FRANCE))


@pytest.mark.parametrize("length", [2100, 100_000])
def test_an_over_long_prompt_is_refused(client, length):
    with pytest.raises(openai.BadRequestError, match="2048") as refused:
        chat(client, "cat " * length)
    assert (refused.value.param, refused.value.code) == ("messages", "context_length_exceeded")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("top_p", 3),
        ("top_k", 2**40),
        ("min_p", 2),
        ("min_tokens", 99),
        ("repetition_penalty", 1e-300),
        ("logit_bias", {"99999999": 1}),
        ("stop", [""]),
        ("stop_token_ids", [10**9]),
    ],
)
def test_a_bad_setting_is_refused_by_name_and_the_engine_lives(client, name, value):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, FRANCE, **{name: value})
    assert refused.value.param == name
    assert text(chat(client, FRANCE, max_tokens=1))


def test_vllm_s_own_fields_change_the_prompt_and_the_answer(client):
    whole = chat(client, FRANCE)
    first = text(whole).split()[0]
    assert not text(chat(client, FRANCE, bad_words=[first])).startswith(f"{first} ")
    assert chat(client, FRANCE, truncate_prompt_tokens=5).usage.prompt_tokens == 5
    for prompt in (FRANCE, list(range(9))):
        cut = client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=1, extra_body={"truncate_prompt_tokens": 3}
        )
        assert cut.usage.prompt_tokens == 3

    begun = text(whole).partition(" Paris")[0]
    messages = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": begun}]
    assert text(chat(client, messages, continue_final_message=True, echo=True)).startswith(f"{begun} Paris")


def test_a_prompt_is_cached_only_for_its_own_salt(client):
    replies = [chat(client, "cat" + " cat" * 300, max_tokens=1, cache_salt=salt) for salt in ("a", "b", "a")]
    assert [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies] == [False, False, True]


def test_a_prompt_s_tokens_are_those_that_the_tokenizer_routes_give(voice, client):
    def post(path, **body):
        return httpx.post(f"{voice.url}/{path}", json=body).raise_for_status().json()

    reply = chat(client, FRANCE, return_token_ids=True)
    tokens = post("tokenize", messages=[{"role": "user", "content": FRANCE}], return_token_strs=True)
    assert tokens["tokens"] == reply.prompt_token_ids
    assert tokens["count"] == len(tokens["token_strs"]) == reply.usage.prompt_tokens
    assert len(reply.choices[0].token_ids) == reply.usage.completion_tokens
    assert post("detokenize", tokens=reply.choices[0].token_ids)["prompt"].startswith(text(reply))
    long = post("tokenize", prompt="word " * 5000)
    assert long["count"] > long["max_model_len"]
    assert post("detokenize", tokens=long["tokens"])["prompt"] == "word " * 5000
    assert httpx.post(f"{voice.url}/detokenize", json={"tokens": [2**30]}).status_code == 400


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_prompt_is_scored_as_its_tokens_were_when_they_were_generated(client):
    def complete(prompt, extra, **options):
        options |= {"model": MODEL, "temperature": 0, "logprobs": 1, "extra_body": extra}
        return client.completions.create(prompt=prompt, **options).choices[0]

    first = complete("The capital of", {"return_token_ids": True, "ignore_eos": True}, max_tokens=4)
    ids = first.prompt_token_ids + first.token_ids
    again = complete(ids, {"prompt_logprobs": 1}, max_tokens=1, echo=True)
    assert again.text.startswith("The capital of" + first.text)
    assert again.logprobs.token_logprobs[0] is again.prompt_logprobs[0] is None
    assert again.logprobs.token_logprobs[-5:-1] == pytest.approx(first.logprobs.token_logprobs, abs=1e-3)
    last = again.prompt_logprobs[-1][str(ids[-1])]
    assert (last["rank"], last["logprob"]) == (1, again.logprobs.token_logprobs[-2])
