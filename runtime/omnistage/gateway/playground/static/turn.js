// One message in the log.

import { byId, duration, element } from "./dom.js";
import { Speech } from "./sound.js";
import { showWaterfall } from "./waterfall.js";

const MOST_TURNS = 200;
const log = byId("log");

export class Turn {
  static all = [];

  // What later requests are told of it. It stays false for other routes than chat, and for a turn that failed.
  remembered = false;
  // For a user's turn, the content parts of its files.
  media = [];
  speech = null;
  #words = element("p", { className: "words" });
  #aside = element("p", { className: "aside" });
  #foot = element("div", { className: "row" });
  #urls = [];
  #started;
  #firsts = {};

  static clear() {
    for (const turn of [...Turn.all]) turn.remove();
    showWaterfall(null);
  }

  constructor(role, started = performance.now()) {
    this.role = role;
    this.#started = started;
    this.box = element("div", { className: `turn ${role}`, ariaBusy: "true" }, this.#aside, this.#words, this.#foot);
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

  write(text) {
    if (!text) return;
    this.#firsts.text ??= performance.now() - this.#started;
    this.#change(() => this.#words.append(text));
  }

  // Reasoning, tool calls and file names: shown, but no part of the text.
  note(text) {
    if (text) this.#change(() => this.#aside.append(text));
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

  finish({ timings, error, remark } = {}) {
    this.#change(() => {
      this.box.ariaBusy = "false";
      if (error) this.#foot.before(element("p", { className: "error", role: "alert" }, error));
      if (this.speech) {
        const src = this.#urlOf(this.speech.file());
        this.#foot.append(element("audio", { controls: true, src, ariaLabel: "The answer's speech" }));
      }
      if (timings) {
        const onclick = () => showWaterfall(timings, this.#firsts);
        this.#foot.append(element("button", { className: "quiet", onclick }, `Timings · ${duration(timings.total_ms)}`));
        onclick();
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
