import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from omnistage.client import Control, ControlError
from tests.engines.vllm_omni import upstream
from tests.engines.vllm_omni.cases import CASES, ask, open_stream, read

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

HELLO = CASES["text"]
STAGES = ["thinker", "talker", "code2wav"]


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """Every tensor differs, so that whatever a stage has derived from the old ones would show."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("trained"), dirs_exist_ok=True)
    weights = load_file(file := folder / "model.safetensors")
    changed = {name: each.roll(1, 0) if each.ndim > 1 else each + 0.05 for name, each in weights.items()}
    save_file({name: each.contiguous() for name, each in changed.items()}, file, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("stages", [None, ["thinker"], ["talker"]], ids=str)
def test_an_answer_ends_before_a_sleep_and_the_next_waits_for_the_waking(running, stages):
    control, expected = Control(running.url), ask(running.client, HELLO)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read, open_stream(running.client, HELLO))
        control.sleep(stages=stages)
        assert reading.result()[0] == expected
        waiting = threads.submit(ask, running.client, HELLO)
        with pytest.raises(TimeoutError):
            waiting.result(3)
        control.wake(stages=stages)
        assert waiting.result() == expected


def test_level_2_is_refused(running):
    with pytest.raises(ControlError, match="cannot wake from level 2"):
        Control(running.url).sleep(level=2, stages=["talker"])


def test_new_weights_give_upstreams_answer_and_no_answer_mixes_them(running, model, trained, tmp_path):
    control, client = Control(running.url), running.client
    with upstream.started(trained, tmp_path, True, ["text"]) as its_answers:
        old, new = ask(client, HELLO), its_answers()["text"]
    assert old.text != new.text
    with ThreadPoolExecutor(1) as thread:
        answers = thread.map(lambda _: ask(client, HELLO), range(5))
        assert next(answers) == old
        control.update_weights(trained)
        assert {*answers, ask(client, HELLO)} - {old} == {new}
    control.update_weights(model, stages=["thinker"])
    mixed = ask(client, HELLO)
    assert mixed.text == old.text
    assert mixed.digest not in (old.digest, new.digest)
    control.sleep()
    control.update_weights(model)
    control.wake()
    assert ask(client, HELLO) == old
