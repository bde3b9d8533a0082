"""The playground in a real browser."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from omnistage.spec.configs import API_KEYS_VARIABLE
from tests.gateway.media.files import picture, tone
from tests.gateway.playground.browser import chromium
from tests.gateway.realtime.stages import STORY
from tests.gateway.realtime.talking import QUESTION
from tests.running import up, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
expect.set_options(timeout=45_000)
TOY = Path(__file__).parents[1] / "realtime"
DROP = """([name, type, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
STAGE_PARAMS = """(stage_params) => {
    const send = (window.plainFetch ??= fetch);
    window.fetch = (path, {body, ...rest}) => {
        if (body instanceof FormData) body.set("stage_params", JSON.stringify(stage_params));
        else if (body) body = JSON.stringify({...JSON.parse(body), stage_params});
        return send(path, {body, ...rest});
    };
}"""
COUNT_VOICES = """() => {
    const sources = new Set(), {start, stop} = AudioBufferSourceNode.prototype;
    AudioBufferSourceNode.prototype.start = function (when) {
        sources.add(this);
        this.addEventListener("ended", () => sources.delete(this));
        start.call(this, when);
    };
    AudioBufferSourceNode.prototype.stop = function () {
        sources.delete(this);
        stop.call(this);
    };
    const players = () => [...document.querySelectorAll("audio")];
    window.voices = () => players().filter((player) => !player.paused).length + (sources.size > 0);
}"""
LABEL = {"name": "label", "output": "data", "python": {"class": "stages:Label"}}
RECORDING = ["note.webm", "video/webm", list(tone("webm", "libopus", 48_000))]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture(scope="module")
def toy():
    with up(TOY / "pipeline.yaml") as running:
        yield running


@pytest.fixture
def blank(browser):
    """A script's error or a breach of the content policy fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def page(blank, toy):
    blank.goto(toy.url)
    expect(blank.get_by_role("status")).to_have_text("Ready")
    return blank


@contextmanager
def pipeline(folder, stages, gateway=None, **env):
    manifest = yaml.safe_load((TOY / "pipeline.yaml").read_text())
    manifest["spec"] = {"stages": stages, "gateway": gateway or {}}
    (folder / "stages.py").symlink_to(TOY / "stages.py")
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(manifest))
    with up(folder / "pipeline.yaml", env=os.environ | env) as running:
        yield running


def say(page, text):
    """Returns the answer."""
    earlier = page.locator(".turn.assistant").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn.assistant").nth(earlier)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def history_in(answer):
    """Of an answer to `show`."""
    expect(answer).to_contain_text("Timings")
    return [message["content"] for message in json.loads(answer.locator(".words").inner_text())["messages"]]


def replay(answer):
    """It plays until something stops it."""
    player = answer.locator("audio")
    player.evaluate("player => player.loop = true")
    button(answer, "Play").click()
    expect(player).to_have_js_property("paused", False)
    return player


def test_a_typed_question_is_answered_aloud_with_its_waterfall(page):
    expect(page.locator(".stage h3")).to_have_text(["listen", "think", "speak"])
    page.keyboard.type("<b>hello</b>")
    page.keyboard.press("Enter")
    expect(page.locator(".turn .words")).to_have_text(["<b>hello</b>", "You said: <b>hello</b>"])
    expect(page.locator("audio")).to_have_js_property("duration", 0.8)
    expect(page.locator(".lane b")).to_have_text(["gateway", "think", "speak"])
    expect(page.locator(".figures")).to_contain_text("First audio")
    page.get_by_label("Answer aloud").uncheck()
    expect(say(page, "show")).to_contain_text('"content": "You said: <b>hello</b>"')
    expect(page.locator(".lane b")).to_have_text(["gateway", "think"])
    page.get_by_role("button", name="Timings").first.click()
    expect(page.locator(".lane b")).to_have_count(3)
    expect(page.locator(".caption")).to_have_text("For “<b>hello</b>”")


def test_a_follow_up_that_comes_before_the_stream_ends_has_the_history(page):
    expect(say(page, "endless").locator(".words")).to_have_text("".join(STORY))
    assert history_in(say(page, "show")) == ["endless", "".join(STORY), "show"]


def test_the_oldest_turns_go_when_the_context_is_full(page):
    page.get_by_label("Answer aloud").uncheck()
    for text in ("one", "two"):
        expect(say(page, text)).to_contain_text("Timings")
    page.evaluate(STAGE_PARAMS, {"think": {"context": 0}})
    expect(say(page, "too long by itself").get_by_role("alert")).to_contain_text("too long")
    page.evaluate(STAGE_PARAMS, {"think": {"context": 3, "show": True}})
    page.locator("#picker").set_input_files(QUESTION)  # its transcript comes first, and the refusal after it
    answer = say(page, "show")
    assert history_in(answer)[:-1] == ["two", "You said: two"]
    expect(answer.get_by_role("note")).to_contain_text("its 2 oldest messages are left out")
    expect(page.locator(".turn.user").last).to_have_text(f"{QUESTION.name} show heard 2.1 s at 16000")
    expect(page.locator(".left-out .words")).to_have_text(["one", "You said: one"])
    page.evaluate(STAGE_PARAMS, {})
    assert history_in(say(page, "show"))[0] == "two"


def test_one_voice_sounds_at_a_time_and_can_be_stopped(page):
    page.evaluate(COUNT_VOICES)
    expect(button(short := say(page, "hello"), "Play")).to_be_visible()
    expect((long := say(page, "story")).locator("audio")).to_have_js_property("duration", 20)
    assert page.evaluate("voices()") == 1
    for answer in (short, long):
        replay(answer)
        page.wait_for_function("() => voices() === 1", timeout=5000)
    page.keyboard.press("Escape")
    expect(long.locator("audio")).to_have_js_property("paused", True)
    long.get_by_label("Position").fill("15")
    expect(long.locator("audio")).to_have_js_property("currentTime", 15)
    player = replay(short)
    button(page, "Stop").click()
    expect(player).to_have_js_property("paused", True)
    expect(button(page, "Stop")).to_be_hidden()
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    say(page, "story")
    replay(short)
    wait_for(lambda: page.wait_for_timeout(10) or held)[0].continue_()
    expect(player).to_have_js_property("paused", True)


def test_the_graph_is_live_and_escape_stops_the_stages(page):
    expect(say(page, "hello")).to_contain_text("Timings")
    answer = say(page, "endless")
    expect(page.locator(".stage.busy h3")).to_have_text(["think", "speak"])
    page.keyboard.press("Escape")
    expect(answer).to_contain_text("Stopped")
    expect(page.locator("#waterfall p")).to_contain_text(["For “endless”", "No timings"])
    expect(page.locator(".lane")).to_have_count(0)
    expect(page.locator(".stage.busy")).to_have_count(0)
    expect(button(page, "Stop")).to_be_hidden()


def test_errors_are_shown_as_text_and_the_page_goes_on(page):
    expect(say(page, "break").get_by_role("alert")).to_contain_text("stage 'think': <b>oops</b>")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("cannot be reached")
    expect(page.locator(".stage .queued")).to_have_text(["State unknown"] * 3)
    expect(page.locator(".replica")).to_have_count(0)
    expect(say(page, "hello").get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.locator(".replica")).to_have_count(3)
    button(page, "Send").click()
    expect(page.locator(".turn .words").last).to_have_text("You said: hello")


def test_files_can_be_dropped(page):
    page.evaluate(DROP, ["notes.txt", "text/plain", [65]])
    expect(page.locator("#notice")).to_contain_text("notes.txt: this route takes text, audio, image")
    page.evaluate(DROP, ["gray.png", "image/png", list(picture(8, 8))])
    page.locator("#picker").set_input_files(QUESTION)
    answer = say(page, "")
    expect(answer).to_contain_text("<image>")
    expect(answer).to_contain_text("heard 2.1 s at 16000")
    expect(page.locator(".turn.user")).to_contain_text("heard 2.1 s")
    page.evaluate(DROP, RECORDING)
    expect(say(page, "")).to_contain_text("heard 1.0 s at 48000")
    page.evaluate(DROP, ["damaged.wav", "audio/wav", [1, 2, 3]])
    expect(say(page, "this").get_by_role("alert")).to_have_text(
        re.compile("^damaged.wav: the data is damaged")
    )
    expect(page.get_by_label("Message", exact=True)).to_have_value("this")
    expect(button(page, "Remove damaged.wav")).to_be_visible()


def test_the_speech_and_transcription_routes(page):
    page.get_by_role("radio", name="Chat").focus()
    page.keyboard.press("ArrowRight")
    expect(say(page, "hello").locator("audio")).to_have_js_property("duration", 0.4)
    page.get_by_role("radio", name="Transcribe").check()
    page.locator("#picker").set_input_files(QUESTION)
    button(page, "Send").click()
    expect(page.locator(".turn").last).to_contain_text("heard 2.1 s at 16000")
    expect(page.locator(".lane b")).to_have_text(["gateway", "listen"])
    page.evaluate(STAGE_PARAMS, {"listen": {"language": "mute"}})
    page.evaluate(DROP, RECORDING)
    button(page, "Send").click()
    expect(page.get_by_role("note")).to_have_text("No speech was found in the recording.")
    page.evaluate(DROP, ["damaged.wav", "audio/wav", [1, 2, 3]])
    button(page, "Send").click()
    expect(page.locator(".turn .error")).to_have_text(re.compile("^damaged.wav: the data is damaged"))


def test_speaking_interrupts_an_answer_and_gets_its_own(page):
    button(page, "Talk").click()
    expect(button(page, "Hang up")).to_be_visible()
    say(page, "endless")
    expect(page.locator(".turn", has_text="Interrupted").first).to_be_visible()
    expect(page.locator(".turn.assistant", has_text="at 24000").first).to_be_visible()
    expect(page.locator(".lane b")).to_have_text(["listen", "think", "speak"])
    # Of the story's 20 s, the page keeps what it played before the microphone next spoke.
    expect(page.locator(".turn", has_text=re.compile(r"(word9.*){5}"))).to_have_count(0)
    button(page, "Hang up").click()
    expect(button(page, "Talk")).to_be_visible()


def test_a_live_conversation_moves_to_another_gateway_with_its_history(blank, toy):
    sockets, told = [], []

    def relay(socket):
        server, number = socket.connect_to_server(), len(sockets)
        sockets.append(socket)

        def forward(message):
            if item := json.loads(message).get("item"):
                told.append((number, item["content"][0]["text"]))
            server.send(message)

        socket.on_message(forward)

    def wait_until_told(count):
        wait_for(lambda: blank.wait_for_timeout(10) or len(told) >= count, timeout=60)

    blank.route_web_socket(re.compile("realtime"), relay)
    blank.goto(toy.url)
    expect(say(blank, "I am Kim")).to_contain_text("Timings")
    button(blank, "Talk").click()
    wait_until_told(2)
    sockets[0].close(code=1012)
    wait_until_told(4)
    assert told[:4] == [(number, text) for number in (0, 1) for text in ("I am Kim", "You said: I am Kim")]
    expect(button(blank, "Hang up")).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 340, "height": 700})
    expect(say(page, "long" * 60)).to_contain_text("Timings")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    sides = "all => all.map((each) => Math.min(each.offsetWidth, each.offsetHeight))"
    assert min(page.locator("button:visible, label:visible, a").evaluate_all(sides)) >= 44
    assert page.get_by_label("Position").bounding_box()["width"] >= 100
    page.get_by_role("button", name="Timings").click()
    expect(page.locator(".lane").last).to_be_in_viewport()
    red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red > 128) == (scheme == "light")


def test_it_asks_for_a_key_and_reads_vllm_omni_s_events_and_data(blank, tmp_path):
    stages = yaml.safe_load((TOY / "pipeline.yaml").read_text())["spec"]["stages"]
    stages.append(LABEL | {"inputs": ["listen"], "accepts": ["text"]})
    (keys := tmp_path / "keys").write_text("se/(cret)=")
    with pipeline(tmp_path, stages, {"audioChunks": "vllmOmni"}, **{API_KEYS_VARIABLE: str(keys)}) as running:
        assert httpx.get(f"{running.url}/playground/state").status_code == 401
        blank.goto(running.url)
        for key in ("wrong", "se/(cret)="):
            blank.get_by_label("API key").fill(key)
            blank.keyboard.press("Enter")
            expect(blank.locator("#refused" if key == "wrong" else "#graph")).to_be_visible()
        blank.reload()
        answer = say(blank, "hello")
        expect(answer.locator(".words")).to_have_text("You said: hello")
        expect(answer.locator("audio")).to_have_js_property("duration", 0.8)
        expect(answer.locator("pre")).to_have_text('{"said":"hello"}')
        button(blank, "Talk").click()
        expect(button(blank, "Hang up")).to_be_visible()
        say(blank, "live")
        expect(blank.locator(".turn.assistant pre").nth(1)).to_contain_text('{"said":')
        blank.get_by_role("radio", name="Transcribe").check()
        blank.evaluate(DROP, RECORDING)
        button(blank, "Send").click()
        heard = "heard 1.0 s at 48000"
        expect(blank.locator(".turn").last.locator(".words, pre")).to_have_text(
            [heard, f'{{"said":"{heard}"}}']
        )
        blank.close()


def test_a_pipeline_that_gives_only_data_from_a_model_that_cannot_see(blank, tmp_path):
    with pipeline(tmp_path, [LABEL]) as running:
        blank.goto(running.url)
        expect(say(blank, "<b>hi</b>").locator("pre")).to_have_text('{"said":"<b>hi</b>"}')
        expect(say(blank, "nothing").get_by_role("note")).to_contain_text("gave no answer")
        blank.evaluate(DROP, RECORDING)
        expect(say(blank, "").locator("pre")).to_have_text('{"said":"<audio>"}')
        blank.evaluate(DROP, ["gray.png", "image/png", list(picture(8, 8))])
        expect(blank.locator("#notice")).to_have_text("gray.png: this route takes text, audio, video.")
        expect(button(blank, "Talk")).to_be_hidden()


def test_a_pipeline_that_only_embeds_offers_no_chat(blank, tmp_path):
    stages = [LABEL | {"name": output, "output": output} for output in ("embedding", "none")]
    with pipeline(tmp_path, stages) as running:
        blank.goto(running.url)
        expect(blank.locator("#log")).to_have_attribute("data-hint", re.compile("/v1/embeddings"))
        expect(blank.locator("#composer")).to_be_hidden()


def test_a_pipeline_that_only_paints_offers_only_that(blank, tmp_path):
    stage = {"name": "paint", "output": "image", "accepts": ["text"], "python": {"class": "stages:Paint"}}
    with pipeline(tmp_path, [stage]) as running:
        blank.goto(running.url)
        expect(say(blank, "fog").get_by_alt_text("fog")).to_have_js_property("naturalWidth", 64)
        expect(blank.locator("#modes label")).to_have_text(["Image"])
        expect(button(blank, "Talk")).to_be_hidden()
        expect(blank.locator(".lane b")).to_have_text(["gateway", "paint"])


def test_it_can_be_turned_off(tmp_path):
    stage = {"name": "think", "output": "text", "python": {"class": "stages:Think"}}
    with pipeline(tmp_path, [stage], {"playground": False}) as running:
        for path in ("/", "/playground/state", "/playground/page.js"):
            assert httpx.get(running.url + path).status_code == 404
