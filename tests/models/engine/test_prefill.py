import asyncio
from copy import deepcopy

import pytest

from omnistage import Tensors, Text
from omnistage.engines.vllm.disaggregation.headers import KEY
from tests.models.engine.driving import FRANCE, ask, prompt_of, request, sent

pytestmark = [pytest.mark.models, pytest.mark.timeout(900), pytest.mark.asyncio(loop_scope="package")]

BLOCK = 128
LONG = {"prompt": prompt_of(3 * BLOCK + 20), "max_tokens": 6, "logprobs": True}


async def freed(*engines):
    """vLLM resets its prefix cache only when no block is in use."""
    async with asyncio.timeout(60):
        for engine in engines:
            while not await engine.reset_prefix_cache():
                await asyncio.sleep(0.05)


async def counted(engine, *arguments, **params):
    """The answer, and how many of its prompt's tokens went through the model."""
    await engine.collective_rpc("take_counts")
    answer = await ask(engine, *arguments, **params)
    counts = await engine.collective_rpc("take_counts")
    return answer, max(rank["result"]["tokens"] for rank in counts) - len(answer.ids) + 1


def assert_same(answer, alone):
    assert answer.ids == alone.ids
    ours, theirs = (
        [item["logprob"] for chunk in a.chunks for item in chunk.logprobs] for a in (answer, alone)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)


async def check_split(prefill, decode, **params):
    await freed(prefill, decode)
    alone, computed = await counted(decode, **params)
    assert computed == alone.usage.prompt_tokens
    await freed(decode)
    handed = await ask(prefill, source="prefill", **params)
    answer, computed = await counted(decode, FRANCE, *handed.chunks, **params)
    assert_same(answer, alone)
    assert (computed, answer.usage.cached_tokens) == (1, alone.usage.prompt_tokens - 1)
    await freed(prefill, decode)
    return alone, handed.chunks


@pytest.fixture(scope="module")
def memo():
    return {}


@pytest.fixture
def long(memo):
    async def get(prefill, engine):
        if not memo:
            memo["alone"], memo["chunks"] = await check_split(prefill, engine, **LONG)
        await freed(engine)
        return memo["alone"], memo["chunks"]

    return get


@pytest.mark.parametrize("length", [None, 3, BLOCK, BLOCK + 1])
async def test_decode_gives_one_engine_s_answer_without_computing_the_prompt(prefill, engine, length):
    await check_split(prefill, engine, prompt=length and prompt_of(length), max_tokens=6, logprobs=True)


async def test_a_short_prompt_is_left_to_decode(prefill):
    assert not (await ask(prefill, prompt=prompt_of(2))).chunks


async def test_decode_asks_only_for_the_blocks_that_it_lacks(prefill, engine, long):
    alone, (header, *_) = await long(prefill, engine)
    await ask(engine, prompt=LONG["prompt"][: 2 * BLOCK + 5], max_tokens=1)
    theirs, firsts, told = request(**LONG), [], asyncio.Event()

    def skip(stage, offset):
        theirs.wanted_from = offset
        told.set()

    async def handed():
        async for chunk in prefill.generate(theirs):
            firsts.extend([int(chunk.tensors["first"])] if isinstance(chunk, Tensors) else [])
            yield sent(chunk, "prefill")
            await told.wait()

    ours = request(FRANCE, handed(), **LONG)
    ours.skip_input = skip
    chunks = [chunk async for chunk in engine.generate(ours)]
    assert [token for chunk in chunks for token in chunk.token_ids] == alone.ids
    assert (header.json[KEY]["chunk_blocks"], firsts) == (2, [2])
    assert ours.usage.cached_tokens == len(LONG["prompt"]) - 1


async def test_blocks_after_a_gap_are_not_used(prefill, engine, long):
    alone, (header, _, later) = await long(prefill, engine)
    answer, computed = await counted(engine, FRANCE, header, later, **LONG)
    assert_same(answer, alone)
    assert computed == len(LONG["prompt"])


async def test_prefix_cache_hits_on_either_side(prefill, engine, long):
    alone, _ = await long(prefill, engine)
    for side in (prefill, engine):
        await ask(side, prompt=LONG["prompt"][: BLOCK + 5], max_tokens=1)
    handed = await ask(prefill, source="prefill", **LONG)
    for _ in range(2):
        answer, computed = await counted(engine, FRANCE, *handed.chunks, **LONG)
        assert_same(answer, alone)
        assert computed == 1


async def test_a_prompt_that_decode_has_whole_needs_no_block(prefill, engine):
    params = {"prompt": prompt_of(BLOCK + 1), "max_tokens": 2}
    alone, handed = await ask(engine, **params), await ask(prefill, source="prefill", **params)
    assert (await ask(engine, FRANCE, *handed.chunks, **params)).ids == alone.ids


@pytest.mark.parametrize(("pieces", "cached"), [(0, 0), (1, 2 * BLOCK)])
async def test_decode_computes_what_a_lost_prefill_did_not_send(prefill, engine, long, pieces, cached):
    alone, chunks = await long(prefill, engine)
    answer, computed = await counted(engine, FRANCE, *chunks[: 1 + pieces], **LONG)
    assert_same(answer, alone)
    assert (answer.usage.cached_tokens, computed) == (cached, len(LONG["prompt"]) - cached)


async def test_the_blocks_can_come_before_the_prompt(prefill, engine, long):
    alone, chunks = await long(prefill, engine)
    answer, computed = await counted(engine, "", *chunks, Text(FRANCE, source="request"), **LONG)
    assert_same(answer, alone)
    assert computed == 1


async def test_a_stalled_load_holds_up_no_other_request_and_an_abort_frees_it(prefill, engine, long):
    _, chunks = await long(prefill, engine)
    stalled = asyncio.Event()

    async def stalling():
        stalled.set()
        await asyncio.Future()
        yield

    waiting = asyncio.create_task(ask(engine, FRANCE, *chunks[:2], stalling(), **LONG))
    await stalled.wait()
    assert "Paris" in (await ask(engine)).text
    assert not await engine.reset_prefix_cache()
    waiting.cancel()
    await freed(engine)


async def test_an_abort_at_any_point_frees_the_blocks(prefill, engine, long):
    _, chunks = await long(prefill, engine)
    for taken in range(1, len(chunks) + 1):
        stream = prefill.generate(request(**LONG))
        for _ in range(taken):
            await anext(stream)
        await stream.aclose()
    await freed(prefill)
    for seconds in (0, 0.002, 0.01, 0.03, 0.1, 0.3):
        for side, more in ((prefill, []), (engine, chunks)):
            task = asyncio.create_task(ask(side, FRANCE, *more, **LONG))
            await asyncio.wait([task], timeout=seconds)
            task.cancel()
            await asyncio.wait([task])
            await freed(side)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["signature"].update(dtype="torch.bfloat16"), "differ in dtype"),
        (lambda header: header["signature"].update({"tensor-parallel-size": 2}), "tensor-parallel-size"),
        (lambda header: header["signature"].update({"hf-overrides": {"rope_theta": 5}}), "hf-overrides"),
        (lambda header: header.update(layouts=["other"]), "layout of the KV cache"),
    ],
)
async def test_sides_that_do_not_match_are_refused(prefill, engine, change, message):
    header, *blocks = (await ask(prefill, source="prefill")).chunks
    change(header.json[KEY])
    with pytest.raises(Exception, match=message):
        await ask(engine, FRANCE, header, *blocks)
    await freed(engine)


async def test_the_blocks_of_an_older_prefill_stage_are_used(prefill, engine, long):
    alone, (header, *blocks) = await long(prefill, engine)
    older = deepcopy(header)
    del older.json[KEY]["sources"], older.json[KEY]["chunk_blocks"]
    blocks = [Tensors({"0": each.tensors["0"]}, source=each.source) for each in blocks]
    for name in ("hf-overrides", "kv-cache-dtype-skip-layers"):
        del older.json[KEY]["signature"][name]
    answer, computed = await counted(engine, FRANCE, older, *blocks, **LONG)
    assert (answer.ids, computed) == (alone.ids, 1)


async def test_blocks_of_another_prompt_or_of_other_weights_are_not_used(prefill, engine):
    chunks = (await ask(prefill, source="prefill")).chunks
    answer = await ask(engine, "What is the capital of Japan?", *chunks)
    assert ("Tokyo" in answer.text, answer.usage.cached_tokens) == (True, 0)
    chunks[0].json[KEY]["weights"] = "newer"
    assert (await ask(engine, FRANCE, *chunks)).usage.cached_tokens == 0


async def test_a_resumed_answer_takes_the_blocks_again(prefill, engine, long):
    alone, chunks = await long(prefill, engine)
    rest = await ask(engine, FRANCE, *chunks, resumed=alone.chunks[:1], **LONG)
    assert [*alone.chunks[0].token_ids, *rest.ids] == alone.ids
    assert rest.usage.cached_tokens == len(LONG["prompt"]) - 1
