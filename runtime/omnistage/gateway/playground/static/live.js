// A live conversation over /v1/realtime.

import { failureOf, openSocket } from "./gateway.js";
import { openMicrophone } from "./microphone.js";
import { fromBase64, silence, Speech, toBase64 } from "./sound.js";
import { Turn } from "./turn.js";

const RECONNECT = 1012;
const MOST_TRIES = 5;
const MOST_UNSENT_BYTES = 1 << 20;

export class Live {
  #options;
  #socket = null;
  #closeMicrophone = null;
  #ended = false;
  #tries = 0;
  #turns = new Map();
  #answer = null;
  #asked = 0;
  #transcribes = false;

  // options: transcribeOnly, modality(), onLevel(level), onError(message), onChange(), onEnd()
  constructor(options) {
    this.#options = options;
    this.#start().catch((error) => this.end(error.message));
  }

  get answering() {
    return this.#answer !== null;
  }

  get connected() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  say(question) {
    this.interrupt();
    this.#tell(question);
    question.remembered = true;
    this.#asked = performance.now();
    this.#send("response.create");
  }

  interrupt() {
    this.#send("response.cancel"); // one may have begun that the page has not heard of
    this.#silence();
  }

  update() {
    if (this.#options.transcribeOnly) return;
    this.#send("session.update", { session: { type: "realtime", output_modalities: [this.#options.modality()] } });
  }

  end(error) {
    if (this.#ended) return;
    this.#ended = true;
    this.#silence();
    this.#settle();
    this.#closeMicrophone?.();
    this.#socket?.close();
    if (error) this.#options.onError(error);
    this.#options.onEnd();
  }

  async #start() {
    this.#closeMicrophone = await openMicrophone(
      (piece) => this.#hear(piece),
      () => this.end("The microphone was disconnected."),
    );
    if (this.#ended) this.#closeMicrophone();
    else this.#connect();
  }

  #connect() {
    if (this.#ended) return;
    this.#socket = openSocket(this.#options.transcribeOnly ? { intent: "transcription" } : { timings: true });
    this.#socket.onmessage = ({ data }) => this.#ended || this.#take(JSON.parse(data));
    this.#socket.onclose = ({ code, reason }) => {
      if (this.#ended) return;
      if ((code !== RECONNECT && !this.#tries) || this.#tries === MOST_TRIES) {
        this.end(`The live connection closed: ${reason || "the gateway refused it, or cannot be reached"}.`);
        return;
      }
      this.#settle();
      setTimeout(() => this.#connect(), 500 * this.#tries++);
      this.#options.onChange();
    };
  }

  #send(type, fields) {
    if (this.connected) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #hear(piece) {
    if (this.#ended) return;
    this.#options.onLevel(Math.max(...piece) / 32768);
    this.#send("input_audio_buffer.append", { audio: toBase64(piece.buffer) });
    if (this.#socket?.bufferedAmount > MOST_UNSENT_BYTES) this.end("The network is too slow for live audio.");
  }

  #tell({ role, text, media }) {
    const pictures = media.filter(({ kind }) => kind === "image");
    const content = pictures.map(({ url }) => ({ type: "input_image", image_url: url }));
    content.push({ type: role === "user" ? "input_text" : "output_text", text });
    this.#send("conversation.item.create", { item: { type: "message", role, content } });
  }

  // Only the page knows how much was played. It asks for the item again, to show what the model remembers.
  #silence() {
    for (const [item_id, turn] of this.#turns) {
      if (!turn.speech || (turn !== this.#answer && !Speech.playing.has(turn.speech))) continue;
      this.#send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms: turn.speech.stop() });
      this.#send("conversation.item.retrieve", { item_id });
    }
    silence();
  }

  #settle() {
    for (const turn of new Set([...this.#turns.values(), this.#answer])) {
      if (turn?.box.ariaBusy !== "true") continue;
      if (turn.text) turn.finish({ remark: "Stopped" });
      else turn.remove();
    }
    this.#turns.clear();
    this.#answer = null;
  }

  #take(event) {
    const turn = this.#turns.get(event.item_id ?? event.item?.id);
    switch (event.type) {
      case "session.created":
        this.#tries = 0;
        this.#transcribes = Boolean(event.session.audio.input.transcription);
        this.update();
        if (!this.#options.transcribeOnly) for (const each of Turn.all) if (each.remembered) this.#tell(each);
        break;
      case "input_audio_buffer.speech_started":
        this.#silence();
        this.#turns.set(event.item_id, new Turn("user"));
        break;
      case "input_audio_buffer.committed":
        this.#asked = performance.now();
        if (!this.#transcribes) turn.finish({ remark: "Spoken" });
        break;
      case "conversation.item.input_audio_transcription.delta":
        turn.write(event.delta);
        break;
      case "conversation.item.input_audio_transcription.completed":
        turn.remembered = !this.#options.transcribeOnly;
        if (this.#options.transcribeOnly) turn.addData(event.data); // else it comes with the answer
        if (turn.isEmpty) turn.remove();
        else turn.finish();
        break;
      case "conversation.item.input_audio_transcription.failed":
        turn.remove();
        this.#options.onError(failureOf(event.error).message);
        break;
      case "response.created":
        this.#answer = new Turn("assistant", this.#asked);
        break;
      case "response.content_part.added":
        this.#turns.set(event.item_id, this.#answer);
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        turn.write(event.delta);
        break;
      case "response.output_audio.delta":
        turn.speak(fromBase64(event.delta));
        break;
      case "response.done":
        this.#finish(event.response);
        break;
      case "conversation.item.retrieved":
        turn.text = event.item.content[0].transcript;
        turn.remembered = turn.text !== "";
        turn.remark("Interrupted");
        break;
      case "error":
        // An answer's failure is shown in its place, and a cancel may cross the answer's end.
        if (!this.#answer && event.error.code !== "response_cancel_not_active") {
          this.#options.onError(failureOf(event.error).message);
        }
        break;
    }
    this.#options.onChange();
  }

  #finish({ status, status_details: details, output, data, timings }) {
    const heard = output.find((item) => item.content)?.content[0].transcript;
    if (status === "cancelled" && heard !== undefined) this.#answer.text = heard;
    const remark = { cancelled: "Interrupted", incomplete: "Cut off at the token limit" }[status];
    this.#answer.addData(data);
    this.#answer.finish({ timings, remark, error: details?.error && failureOf(details.error).message });
    this.#answer.remembered = this.#answer.text !== "";
    this.#answer = null;
    for (const id of [...this.#turns.keys()].slice(0, -20)) this.#turns.delete(id);
  }
}
