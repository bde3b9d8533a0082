"""Work that begins before a turn is committed: in a pause, or while it is spoken."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.gateway.realtime.talking import connected, message, silence, speech, text_of
from tests.running import up

pytestmark = pytest.mark.slow
HEARD = "conversation.item.input_audio_transcription"
PATIENT = {"input": {"turn_detection": {"silence_duration_ms": 2000}}}


def serving(name):
    @pytest.fixture(scope="module")
    def fixture():
        with up(Path(__file__).with_name(name)) as running:
            yield running
        assert "failed in the gateway" not in running.log

    return fixture


early, live = serving("early.yaml"), serving("live.yaml")


class Notes:
    """A line for each request that a stage has begun."""

    def __init__(self, folder):
        self._folder = folder
        self.params = {stage: {"starts": str(folder / stage)} for stage in ("listen", "think", "speak")}

    def count(self, stage):
        return len(file.read_text().splitlines()) if (file := self._folder / stage).exists() else 0

    async def wait(self, stage, count):
        async with asyncio.timeout(30):
            while self.count(stage) < count:
                await asyncio.sleep(0.01)


@pytest.fixture
async def paused(early, tmp_path):
    """The model has begun to answer, and the silence is still being waited out."""
    notes = Notes(tmp_path)
    async with connected(early.async_client()) as talk:
        await talk.update(audio=PATIENT, stage_params=notes.params)
        await talk.play(speech() + silence(0.5))
        await notes.wait("think", 1)
        yield talk, notes


async def test_an_answer_begun_in_the_pause_is_the_answer(paused):
    talk, notes = paused
    assert notes.count("speak") == 0  # it has not said that it has no side effects
    await talk.play(silence(2))
    response = await talk.done()
    assert [event["type"] for event in talk.events[2:10]] == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        f"{HEARD}.delta",
        f"{HEARD}.completed",
        "response.created",
    ]
    assert text_of(response) == f"You said: {talk.all(f'{HEARD}.completed')[0]['transcript']}"
    assert talk.audio()
    assert [notes.count(stage) for stage in notes.params] == [1, 1, 1]


async def test_nothing_of_it_is_left_if_the_speaker_goes_on(paused):
    talk, notes = paused
    await talk.play(speech() + silence(2.5))
    answer = text_of(await talk.done())
    (heard,) = talk.all(f"{HEARD}.completed")
    assert float(heard["transcript"].split()[1]) > 4
    assert "".join(event["delta"] for event in talk.all(f"{HEARD}.delta")) == heard["transcript"]
    assert (len(talk.all("response.created")), notes.count("speak")) == (1, 1)
    said = [message["content"] for message in (await talk.seen_by_think())["messages"]]
    assert said == [heard["transcript"], answer, "show"]


@pytest.mark.parametrize("change", ["settings", "history"])
async def test_a_change_in_the_pause_reaches_the_answer(paused, change):
    talk, _ = paused
    await talk.update(stage_params={"think": {"show": True}}, output_modalities=["text"])
    if change == "settings":
        await talk.update(instructions="new")
    else:
        await talk.connection.conversation.item.create(item=message("new", "system"))
    await talk.play(silence(2))
    assert json.loads(text_of(await talk.done()))["messages"][0] == {"role": "system", "content": "new"}


async def test_a_stage_of_the_user_s_own_waits_for_the_commit(toy, tmp_path):
    notes = Notes(tmp_path)
    async with connected(toy.async_client()) as talk:
        await talk.update(audio=PATIENT, stage_params=notes.params)
        await talk.play(speech() + silence(0.5))
        await notes.wait("listen", 1)
        await talk.play(speech() + silence(2.5))
        await talk.done()
    assert notes.count("think") == 1


@pytest.mark.parametrize("detects", [True, False])
async def test_a_live_stage_gets_each_sample_once_and_its_text_comes_while_the_turn_is_open(live, detects):
    async with connected(live.async_client()) as talk:
        await talk.update(audio={} if detects else {"input": {"turn_detection": None}})
        await talk.play(speech())
        first = await talk.until(f"{HEARD}.delta")
        assert not talk.all("input_audio_buffer.committed")
        await talk.play(silence(1))
        if not detects:
            await talk.connection.input_audio_buffer.commit()
            await talk.connection.response.create()
        answer = text_of(await talk.done())
    (heard,) = talk.all(f"{HEARD}.completed")
    assert heard["transcript"] == f"so far {round(24_000 * heard['usage']['seconds'])}"
    assert (first["item_id"], answer) == (heard["item_id"], f"You said: {heard['transcript']}")


async def test_a_live_turn_that_is_cleared_or_set_up_anew_starts_over(live):
    async with connected(live.async_client()) as talk:
        await talk.update(audio={"input": {"turn_detection": None}})
        await talk.play(speech())
        cleared = await talk.until(f"{HEARD}.delta")
        await talk.connection.input_audio_buffer.clear()
        await talk.play(silence(1))
        await talk.until(f"{HEARD}.delta")
        await talk.update(instructions="new")
        await talk.play(silence(1))
        await talk.connection.input_audio_buffer.commit()
        heard = await talk.until(f"{HEARD}.completed")
    assert heard["item_id"] != cleared["item_id"]
    assert (heard["transcript"], len(talk.all(f"{HEARD}.delta"))) == ("so far 48000", 2)
