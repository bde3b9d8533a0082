// One message in the log.

import { byId, duration, element } from "./dom.js";
import { playerOf } from "./player.js";
import { Speech } from "./sound.js";
import { clearWaterfall, showWaterfall } from "./waterfall.js";

const MOST_TURNS = 200;
const LONGEST_DATA_LINE = 60;
const log = byId("log");

export class Turn {
  static all = [];

  // Whether later requests are told of it. It is false for other routes than chat, and for a turn that failed.
  remembered = false;
  // For a user's turn, the files that chat requests carry: `{name, kind, url}`.
  media = [];
  speech = null;
  #words = element("p", { className: "words" });
  #aside = element("p", { className: "aside" });
  #data = element("div", { className: "data" });
  #foot = element("div", { className: "row" });
  #urls = [];
  #started;
  #question;
  #firsts = {};

  static clear() {
    for (const turn of [...Turn.all]) turn.remove();
    clearWaterfall();
  }

  constructor(role, started = performance.now()) {
    this.role = role;
    this.#started = started;
    this.box = element("div", { className: `turn ${role}`, ariaBusy: "true" }, this.#aside, this.#words, this.#data, this.#foot);
    if (role === "assistant") this.#question = Turn.all.findLast((turn) => turn.role === "user");
    log.append(this.box);
    log.scrollTop = log.scrollHeight;
    if (Turn.all.push(this) > MOST_TURNS) Turn.all[0].remove();
  }

  get text() {
    return this.#words.textContent;
  }

  set text(text) {
    this.#words.textContent = text;
  }

  get isEmpty() {
    return !(this.speech || this.#title || this.#data.hasChildNodes());
  }

  get #title() {
    return this.text.trim() || this.#aside.textContent.trim() || this.box.querySelector("img")?.alt;
  }

  write(text) {
    if (!text) return;
    this.#firsts.text ??= performance.now() - this.#started;
    this.#change(() => this.#words.append(text));
  }

  // Reasoning, tool calls and file names: shown, but no part of the text.
  note(text) {
    if (text) this.#change(() => this.#aside.append(text));
  }

  // The values of `output: data` stages.
  addData(values = []) {
    for (const value of values) {
      const line = JSON.stringify(value);
      const text = line.length > LONGEST_DATA_LINE ? JSON.stringify(value, null, 2) : line;
      this.#change(() => this.#data.append(element("pre", {}, text)));
    }
  }

  clearData() {
    this.#data.replaceChildren();
  }

  // Something that the page did, and its user should know.
  explain(text) {
    this.#change(() => this.#foot.before(element("p", { className: "aside", role: "note" }, text)));
  }

  leaveOut() {
    this.remembered = false;
    this.box.classList.add("left-out");
  }

  speak(pcm) {
    this.#firsts.audio ??= performance.now() - this.#started;
    (this.speech ??= new Speech()).add(pcm);
  }

  show(picture, description) {
    const image = element("img", { src: this.#urlOf(picture), alt: description });
    image.onload = () => (log.scrollTop = log.scrollHeight);
    this.#words.before(image);
  }

  finish({ timings, error, remark, ifEmpty = "The stages finished, and gave no answer." } = {}) {
    const isAnswer = this.role === "assistant";
    const show = () => showWaterfall({ title: this.#question && this.#question.#title, timings, firsts: this.#firsts });
    if (isAnswer) show();
    if (isAnswer && !error && !remark && this.isEmpty) this.explain(ifEmpty);
    this.#change(() => {
      this.box.ariaBusy = "false";
      if (error) this.#foot.before(element("p", { className: "error", role: "alert" }, error));
      if (this.speech) this.#foot.before(playerOf(this.#urlOf(this.speech.file())));
      if (timings) {
        const onclick = () => {
          show();
          byId("timings").scrollIntoView({ block: "nearest" });
        };
        this.#foot.append(element("button", { className: "quiet", onclick }, `Timings · ${duration(timings.total_ms)}`));
      }
      if (remark) this.remark(remark);
    });
  }

  remark(text) {
    this.#foot.querySelector(".remark")?.remove();
    this.#foot.append(element("span", { className: "aside remark" }, text));
  }

  remove() {
    this.box.remove();
    for (const url of this.#urls) URL.revokeObjectURL(url);
    Turn.all = Turn.all.filter((turn) => turn !== this);
  }

  #urlOf(blob) {
    this.#urls.push(URL.createObjectURL(blob));
    return this.#urls.at(-1);
  }

  // The log follows what grows, unless its reader has scrolled up.
  #change(change) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    change();
    if (following) log.scrollTop = log.scrollHeight;
  }
}
