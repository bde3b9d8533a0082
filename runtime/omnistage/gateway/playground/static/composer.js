// What the user types, attaches, says and stops.

import { attach, attached, detachAll, expectFiles } from "./attachments.js";
import { byId, element } from "./dom.js";
import { Live } from "./live.js";
import { routesOf } from "./routes.js";
import { allowSound, isSounding, onSoundChange, silence } from "./sound.js";
import { Turn } from "./turn.js";

const NOUNS = { audio: "a recording", image: "a picture", video: "a film" };

let offered = "";
let outputs = [];
let route = null;
let request = null;
let live = null;

const complain = (message) => (byId("notice").textContent = message);
const aloud = () => outputs.includes("audio") && (byId("aloud").checked || !outputs.includes("text"));
const mediaKinds = () => route?.takes.filter((kind) => kind !== "text") ?? [];

export function offerRoutes(state) {
  const routes = routesOf(state);
  if (offered === (offered = JSON.stringify([routes, state.outputs]))) return;
  outputs = state.outputs;
  const first = routes.find(({ name }) => name === route?.name) ?? routes[0] ?? null;
  const choices = routes.map((each) => {
    const input = element("input", { type: "radio", name: "route", checked: each === first, onchange: () => choose(each) });
    return element("label", {}, input, each.name);
  });
  byId("modes").replaceChildren(...choices);
  choose(first);
  byId("text").focus({ preventScroll: true });
}

function choose(chosen) {
  live?.end();
  route = chosen;
  expectFiles(route);
  complain("");
  const takes = (kind) => route?.takes.includes(kind);
  const media = new Intl.ListFormat("en", { type: "disjunction" }).format(mediaKinds().map((kind) => NOUNS[kind]));
  const ways = [takes("text") && "Type below.", route?.live && "Press Talk and speak.", media && `Drop ${media} here.`];
  const otherwise = outputs.includes("embedding")
    ? "This pipeline makes embeddings, which the playground does not show. Send text to /v1/embeddings."
    : "This pipeline has no route that the playground can use.";
  byId("log").dataset.hint = route ? ways.filter(Boolean).join(" ") : otherwise;
  byId("routes").hidden = !route;
  byId("composer").hidden = !route;
  byId("text").hidden = !takes("text");
  byId("text").placeholder = { Speech: "Text to speak", Image: "Describe a picture" }[route?.name] ?? "Ask something";
  byId("talk").hidden = !route?.live;
  byId("attach").hidden = !media;
  byId("aloud-label").hidden = route?.name !== "Chat" || !outputs.includes("audio") || !outputs.includes("text");
  refresh();
}

function refresh() {
  const canStop = Boolean(request || live?.answering || isSounding());
  if (!canStop && document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").hidden = !canStop;
  byId("attach").disabled = live !== null;
  byId("talk").ariaPressed = String(live !== null);
  byId("talk").lastChild.data = !live ? "Talk" : live.connected ? "Hang up" : "Connecting";
}

function take(files) {
  if (files.length) complain(live ? "Hang up to attach a file." : attach(files));
}

function stop() {
  request?.abort();
  live?.interrupt();
  silence();
}

async function send() {
  const text = route.takes.includes("text") ? byId("text").value.trim() : "";
  const files = attached();
  if (!text && !files.length) return;
  if (live && !live.connected) return complain("Still connecting.");
  complain("");
  allowSound();
  const question = new Turn("user");
  question.write(text);
  for (const { file, kind, label } of files) {
    if (kind === "image") question.show(file, label);
    else question.note(`${label} `);
  }
  question.finish();
  if (text) byId("text").value = "";
  detachAll();
  if (live) return live.say(question);
  const asked = route;
  const { error } = await ask(question, files);
  if (error && route === asked) putBack(text, files);
}

// In front of whatever has been typed since.
function putBack(text, files) {
  const box = byId("text");
  if (text) box.setRangeText(box.value ? `${text}\n` : text, 0, 0, box.value ? "preserve" : "end");
  take(files.map(({ file }) => file));
}

async function ask(question, files) {
  stop();
  const mine = (request = new AbortController());
  const answer = new Turn("assistant");
  const modalities = [outputs.includes("text") && "text", aloud() && "audio"].filter(Boolean);
  const ending = { ifEmpty: route.ifEmpty };
  refresh();
  try {
    for await (const event of route.send({ question, answer, files, modalities, signal: mine.signal })) {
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
  return ending;
}

function talk() {
  if (live) return live.end();
  complain("");
  stop();
  allowSound();
  detachAll();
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

onSoundChange(refresh);
byId("talk").onclick = talk;
byId("stop").onclick = stop;
byId("aloud").onchange = () => live?.update();
byId("attach").onclick = () => byId("picker").click();
byId("picker").onchange = ({ target }) => {
  take([...target.files]);
  target.value = "";
};
byId("clear").onclick = () => {
  live?.end();
  stop();
  complain("");
  Turn.clear();
  refresh();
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
byId("text").onpaste = ({ clipboardData }) => take([...clipboardData.files]);
addEventListener("keydown", ({ key }) => key === "Escape" && stop());
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take([...event.dataTransfer.files]);
  });
}
