// What the user types, attaches, says and stops.

import { byId, element } from "./dom.js";
import { Live } from "./live.js";
import { kindOf, routesOf } from "./routes.js";
import { allowSound, Speech } from "./sound.js";
import { Turn } from "./turn.js";

const MOST_BYTES = 45 << 20; // as base64 it has to fit a body of 64 MiB
const NOUNS = { audio: "a recording", image: "a picture", video: "a film" };

let offered = "";
let outputs = [];
let route = null;
let files = [];
let request = null;
let live = null;

const complain = (message) => (byId("notice").textContent = message);
const aloud = () => outputs.includes("audio") && (byId("aloud").checked || !outputs.includes("text"));
const mediaKinds = () => route?.takes.filter((kind) => kind !== "text") ?? [];

export function offerRoutes(state) {
  const routes = routesOf(state);
  if (offered === (offered = JSON.stringify([routes, state.outputs]))) return;
  outputs = state.outputs;
  const choices = routes.map((each, place) => {
    const input = element("input", { type: "radio", name: "route", checked: !place, onchange: () => choose(each) });
    return element("label", {}, input, each.name);
  });
  byId("modes").replaceChildren(...choices);
  choose(routes[0] ?? null);
  byId("text").focus({ preventScroll: true });
}

function choose(chosen) {
  live?.end();
  route = chosen;
  files = [];
  complain("");
  const takes = (kind) => route?.takes.includes(kind);
  const media = new Intl.ListFormat("en", { type: "disjunction" }).format(mediaKinds().map((kind) => NOUNS[kind]));
  const ways = [takes("text") && "Type below.", takes("audio") && "Press Talk and speak.", media && `Drop ${media} here.`];
  byId("log").dataset.hint = route ? ways.filter(Boolean).join(" ") : "This pipeline has no route that the playground can use.";
  byId("composer").hidden = !route;
  byId("text").hidden = !takes("text");
  byId("text").placeholder = { Speech: "Text to speak", Image: "Describe a picture" }[route?.name] ?? "Ask something";
  byId("talk").hidden = !takes("audio");
  byId("attach").hidden = !media;
  byId("picker").accept = mediaKinds().map((kind) => `${kind}/*`).join();
  byId("aloud-label").hidden = route?.name !== "Chat" || !outputs.includes("audio") || !outputs.includes("text");
  showFiles();
  refresh();
}

function refresh() {
  const canStop = Boolean(request || live?.answering || Speech.playing.size);
  if (!canStop && document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").hidden = !canStop;
  byId("attach").disabled = live !== null;
  byId("talk").ariaPressed = String(live !== null);
  byId("talk").lastChild.data = !live ? "Talk" : live.connected ? "Hang up" : "Connecting";
}

function showFiles() {
  const chips = files.map((file) => {
    const onclick = () => {
      files = files.filter((other) => other !== file);
      showFiles();
      byId("attach").focus();
    };
    const remove = element("button", { type: "button", className: "quiet", ariaLabel: `Remove ${file.name}`, onclick }, "×");
    return element("li", {}, file.name, remove);
  });
  byId("files").replaceChildren(...chips);
}

function attach(chosen) {
  complain("");
  for (const file of chosen) {
    // Browsers call a WebM or MP4 recording a film, and the transcription route takes its sound.
    const kind = route?.name === "Transcribe" && kindOf(file) === "video" ? "audio" : kindOf(file);
    if (route?.name === "Transcribe") files = [];
    if (live) complain("Hang up to attach a file.");
    else if (!mediaKinds().includes(kind)) complain(`${file.name}: this route takes ${route?.takes.join(", ") ?? "nothing"}.`);
    else if (files.reduce((sum, { size }) => sum + size, file.size) > MOST_BYTES) complain(`${file.name}: files may add up to 45 MiB.`);
    else files.push(file);
  }
  showFiles();
}

function stop() {
  request?.abort();
  live?.interrupt();
  for (const speech of Speech.playing) speech.stop();
}

async function send() {
  const text = route.takes.includes("text") ? byId("text").value.trim() : "";
  if (!text && !files.length) return;
  if (live && !live.connected) return complain("Still connecting.");
  complain("");
  allowSound();
  const question = new Turn("user");
  question.write(text);
  for (const file of files) {
    if (kindOf(file) === "image") question.show(file, file.name);
    else question.note(`${file.name} `);
  }
  question.finish();
  const sent = files;
  if (text) byId("text").value = "";
  files = [];
  showFiles();
  if (live) live.say(question);
  else await ask(question, sent);
}

async function ask(question, sent) {
  stop();
  const mine = (request = new AbortController());
  const answer = new Turn("assistant");
  const modalities = [outputs.includes("text") && "text", aloud() && "audio"].filter(Boolean);
  const ending = {};
  refresh();
  try {
    for await (const event of route.send({ question, answer, files: sent, modalities, signal: mine.signal })) {
      ending.timings ??= event.timings;
      if (event.choices?.[0]?.finish_reason === "length") ending.remark = "Cut off at the token limit";
    }
  } catch (error) {
    if (mine.signal.aborted) ending.remark = "Stopped";
    else ending.error = error.message;
  }
  answer.finish(ending);
  if (request === mine) request = null;
  refresh();
}

function talk() {
  if (live) return live.end();
  complain("");
  stop();
  allowSound();
  files = [];
  showFiles();
  live = new Live({
    transcribeOnly: route.name === "Transcribe",
    modality: () => (aloud() ? "audio" : "text"),
    onLevel: (level) => (byId("level").style.scale = 1 + Math.sqrt(Math.max(level, 0))),
    onError: complain,
    onChange: refresh,
    onEnd: () => {
      live = null;
      byId("level").style.scale = 1;
      refresh();
    },
  });
  refresh();
}

Speech.onChange = refresh;
byId("talk").onclick = talk;
byId("stop").onclick = stop;
byId("aloud").onchange = () => live?.update();
byId("attach").onclick = () => byId("picker").click();
byId("picker").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
byId("clear").onclick = () => {
  live?.end();
  stop();
  complain("");
  Turn.clear();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("text").onpaste = ({ clipboardData }) => attach([...clipboardData.files]);
addEventListener("keydown", ({ key }) => key === "Escape" && stop());
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
