from omnistage.engines.vllm_omni import messages
from omnistage.engines.vllm_omni.orchestrator.progress import Progress


def told(shared, *steps):
    """Each step is the talker's new tokens and the seconds of audio that then come."""
    progress, seconds = Progress([1, 2], shared), {1: [], 2: []}
    progress.post = lambda stage, order: seconds[stage].append(float(bytes(messages.read_order(order)[1][0])))
    for tokens, audio in steps:
        progress.tokens[1] += tokens
        progress.on_speech(audio)
    return seconds


def test_a_talker_is_told_what_its_tokens_are_worth_however_far_its_decoder_lags():
    shared = [0.0] * 3
    assert told(shared, (16, 1), (0, 1)) == {1: [1], 2: [1, 1]}
    assert told(shared, (40, 1), (8, 1)) == {1: [5, 1], 2: [1, 1]}
