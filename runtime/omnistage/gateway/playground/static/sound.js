// 16-bit mono PCM: from base64, to the speakers, and into a file. One voice sounds at a time.

export const RATE = 24000;
const HEAD_START = 0.05;

export function fromBase64(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  return bytes;
}

export const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));

let context = null;

// Browsers let a page make sound only if it asks during a click or a key press.
export function allowSound() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

const players = () => [...document.querySelectorAll("audio")];

export const isSounding = () => Speech.playing.size > 0 || players().some((player) => !player.paused);

export function silence(except) {
  for (const speech of Speech.playing) speech.stop();
  for (const player of players()) if (player !== except) player.pause();
}

export function onSoundChange(listener) {
  Speech.onChange = listener;
  for (const type of ["play", "pause"]) addEventListener(type, listener, { capture: true });
}

addEventListener("play", ({ target }) => target.paused || silence(target), { capture: true });

// One answer's speech, played as it arrives.
export class Speech {
  static playing = new Set();
  static onChange = () => {};

  #pieces = [];
  #sources = new Set();
  #seconds = 0;
  #endsAt = 0;
  #stopped = false;

  get unplayed() {
    return Math.max(this.#endsAt - context.currentTime, 0);
  }

  add(bytes) {
    this.#pieces.push(bytes);
    if (this.#stopped || !bytes.length) return;
    for (const player of players()) player.pause();
    const samples = new Float32Array(new Int16Array(bytes.buffer)).map((sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => {
      this.#sources.delete(source);
      this.#tell();
    };
    const others = [...Speech.playing].map((speech) => speech.#endsAt);
    const start = Math.max(...others, this.unplayed ? this.#endsAt : context.currentTime + HEAD_START);
    source.start(start);
    this.#endsAt = start + buffer.duration;
    this.#seconds += buffer.duration;
    this.#sources.add(source);
    this.#tell();
  }

  // Returns the milliseconds that were played.
  stop() {
    const played = Math.max(this.#seconds - this.unplayed, 0);
    this.#stopped = true;
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.#tell();
    return Math.floor(played * 1000);
  }

  file() {
    const size = this.#pieces.reduce((sum, piece) => sum + piece.length, 0);
    const fields = [0, size + 36, 0, 0, 16, 0x10001, RATE, 2 * RATE, 0x100002, 0, size];
    const header = new Uint8Array(Uint32Array.from(fields).buffer);
    for (const [place, tag] of [[0, "RIFF"], [8, "WAVEfmt "], [36, "data"]]) {
      header.set(new TextEncoder().encode(tag), place);
    }
    return new Blob([header, ...this.#pieces], { type: "audio/wav" });
  }

  #tell() {
    Speech.playing[this.#sources.size ? "add" : "delete"](this);
    Speech.onChange();
  }
}
