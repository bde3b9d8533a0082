"""Audio in: where turns start and stop, and what is heard in them."""

import av
import numpy as np
import pytest

from omnistage.gateway.realtime.audio.formats import Format
from omnistage.gateway.realtime.audio.turn_detection import InputBuffer, Started, Stopped
from omnistage.gateway.realtime.settings import TurnDetection
from tests.gateway.realtime.talking import connected, silence, speech, text_of

HEARD = "conversation.item.input_audio_transcription"
MANUAL = {"input": {"turn_detection": None}}


def changes(pcm, size=4800, **rules):
    buffer = InputBuffer()
    buffer.configure(Format(), TurnDetection(**rules))
    found = [change for at in range(0, len(pcm), size) for change in buffer.append(pcm[at : at + size])]
    return [change for change in found if isinstance(change, Started | Stopped)]


def as_pcm(samples):
    return (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def g711(law, direction, data):
    codec = av.CodecContext.create({"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}[law], direction)
    codec.sample_rate, codec.layout, codec.format = 8000, "mono", "s16"
    if direction == "r":
        return np.concatenate([frame.to_ndarray()[0] for frame in codec.decode(av.Packet(data))])
    frame = av.AudioFrame.from_ndarray(np.frombuffer(data, "<i2")[None], format="s16", layout="mono")
    frame.sample_rate = 8000
    return b"".join(map(bytes, codec.encode(frame)))


async def test_speech_is_found_transcribed_and_answered(talk):
    await talk.play(silence(1) + speech() + silence(1))
    response = await talk.done()
    order = [event["type"] for event in talk.events]
    assert order[1:6] == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
    ]
    started, stopped, committed = talk.events[1:4]
    assert 600 <= started["audio_start_ms"] <= 1000
    assert 3000 <= stopped["audio_end_ms"] <= 3800
    (heard,) = talk.all(f"{HEARD}.completed")
    assert started["item_id"] == stopped["item_id"] == committed["item_id"] == heard["item_id"]
    assert heard["usage"]["seconds"] == pytest.approx(
        (stopped["audio_end_ms"] - started["audio_start_ms"]) / 1000
    )
    assert "".join(event["delta"] for event in talk.all(f"{HEARD}.delta")) == heard["transcript"]
    assert (response["status"], text_of(response)) == ("completed", f"You said: {heard['transcript']}")
    assert talk.audio()


@pytest.mark.parametrize("noise", ["hiss", "hum", "tone", "clicks"])
def test_noise_is_no_turn(noise):
    time = np.arange(72_000) / 24_000
    hiss = np.random.default_rng(0).normal(0, 0.1, len(time))
    noises = {
        "hiss": hiss,
        "hum": 0.2 * np.sign(np.sin(2 * np.pi * 100 * time)),
        "tone": 0.3 * np.sin(2 * np.pi * 440 * time),
        "clicks": 3 * hiss * np.exp(-60 * (time % 0.2)),
    }
    assert changes(as_pcm(noises[noise])) == []


def test_speech_is_found_in_noise_and_when_it_is_quiet():
    clean = np.frombuffer(silence(1) + speech() + silence(2), "<i2") / 32768
    for samples in (clean + np.random.default_rng(0).normal(0, 0.02, len(clean)), clean * 0.05):
        assert [type(change) for change in changes(as_pcm(samples))] == [Started, Stopped]


def test_a_pause_ends_a_turn_only_when_it_is_long_enough():
    pcm = speech() + silence(0.8) + speech() + silence(2.5)
    assert len(changes(pcm)) == 4
    assert len(changes(pcm, silence_duration_ms=1800)) == 2
    assert changes(pcm, threshold=1) == []


def test_a_turn_is_the_same_however_the_stream_is_cut():
    pcm = silence(0.7) + speech() + silence(1)
    (started, whole), (_, pieces) = changes(pcm, size=len(pcm)), changes(pcm, size=333)
    assert np.array_equal(whole.audio.samples, pieces.audio.samples)
    assert (whole.audio.samples * 32768).astype("<i2").tobytes() == pcm[48 * started.ms : 48 * whole.ms]


def test_silence_does_not_pile_up():
    buffer = InputBuffer()
    buffer.configure(Format(), TurnDetection())
    for _ in range(40):
        assert not list(buffer.append(silence(1)))
    assert buffer.size <= len(silence(31))


async def test_a_client_can_commit_and_clear_by_itself(talk):
    await talk.update(audio=MANUAL)
    await talk.play(speech() + silence(1))
    await talk.connection.input_audio_buffer.clear()
    await talk.connection.input_audio_buffer.commit()
    assert (await talk.error())["code"] == "input_audio_buffer_commit_empty"
    await talk.play(silence(1.5))
    await talk.connection.input_audio_buffer.commit()
    await talk.connection.response.create()
    assert text_of(await talk.done()) == "You said: heard 1.5 s at 24000"
    assert not talk.all("input_audio_buffer.speech_started")


async def test_the_buffer_has_a_limit(talk):
    await talk.update(audio=MANUAL)
    await talk.play(silence(301), size=len(silence(101)))
    assert (await talk.error())["code"] == "input_audio_buffer_full"


async def test_a_turn_with_no_words_gets_no_answer(talk):
    await talk.update(audio={"input": {"transcription": {"language": "mute"}}})
    await talk.play(speech() + silence(1))
    assert (await talk.until(f"{HEARD}.completed"))["transcript"] == ""
    assert text_of(await talk.ask("hello")) == "You said: hello"
    assert len(talk.all("response.created")) == 1


async def test_a_failed_transcription_names_its_stage_and_the_session_goes_on(talk):
    await talk.update(audio={"input": {"transcription": {"language": "xx"}}})
    await talk.play(speech() + silence(1))
    assert (await talk.until(f"{HEARD}.failed"))["error"]["stage"] == "listen"
    await talk.connection.response.create()
    assert (await talk.error())["param"] == "language"
    assert (await talk.done())["status"] == "failed"
    assert text_of(await talk.ask("hello")) == "You said: hello"


async def test_a_transcription_session_only_listens(toy):
    async with connected(toy.async_client(), extra_query={"intent": "transcription"}) as talk:
        await talk.play(speech() + silence(1))
        assert (await talk.until(f"{HEARD}.completed"))["transcript"].startswith("heard")
        await talk.connection.response.create()
        assert "transcription session" in (await talk.error())["message"]
        assert not talk.all("response.created")


@pytest.mark.parametrize("law", ["audio/pcmu", "audio/pcma"])
async def test_a_telephone_call(talk, law):
    levels = {"audio/pcmu": [-32124, 0, 32124, 0], "audio/pcma": [-5504, -848, 5504, 848]}
    assert Format(law).decode(bytes([0, 127, 128, 255])).tolist() == levels[law]
    assert not len(Format(law).decode(b""))
    await talk.update(audio={"input": {"format": {"type": law}}, "output": {"format": {"type": law}}})
    await talk.play(g711(law, "w", speech(8000) + bytes(16_000)), size=160)
    assert text_of(await talk.done()).endswith("at 8000")
    answer = g711(law, "r", talk.audio()) / 32768
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(6400) / 8000)
    assert np.abs(answer - expected)[100:-100].max() < 0.02


def test_semantic_vad_waits_by_its_eagerness_and_longer_for_a_speaker_whom_it_has_cut_off():
    def ends(pcm, **rules):
        return [
            change.ms for change in changes(pcm, type="semantic_vad", **rules) if isinstance(change, Stopped)
        ]

    high, medium, low = (ends(speech() + silence(3), eagerness=each)[0] for each in ("high", "medium", "low"))
    assert (medium - high, low - medium) == pytest.approx((250, 600), abs=40)

    halting = (speech() + silence(0.7)) * 4 + silence(3)
    assert sum(isinstance(change, Stopped) for change in changes(halting, silence_duration_ms=600)) == 4
    assert len(ends(halting)) == 2


async def test_a_silent_user_is_prompted_once_the_answer_has_been_played(talk):
    await talk.update(
        output_modalities=["text"], audio={"input": {"turn_detection": {"idle_timeout_ms": 2000}}}
    )
    await talk.play(silence(3))
    await talk.ask("hi")
    await talk.play(silence(1.9))
    await talk.caught_up()
    assert not talk.all("input_audio_buffer.timeout_triggered")
    await talk.play(silence(0.2))
    assert text_of(await talk.done()) == "You said: (The user says nothing.)"
    (event,) = talk.all("input_audio_buffer.timeout_triggered")
    assert (event["audio_start_ms"], event["audio_end_ms"]) == pytest.approx((3000, 5000), abs=50)
