// A typed or dropped request, for each route. Each function fills in `answer`, and yields the events that it read.

import { chat } from "./chat.js";
import { call, eventsOf } from "./gateway.js";
import { fromBase64 } from "./sound.js";

async function* speech({ question, answer, signal }) {
  const body = { input: question.text, response_format: "pcm", stream_format: "sse" };
  for await (const event of eventsOf(await call("v1/audio/speech", { body, signal }))) {
    if (event.audio) answer.speak(fromBase64(event.audio));
    yield event;
  }
}

async function* transcription({ answer, files: [{ file }], signal }) {
  const body = new FormData();
  body.set("file", file);
  body.set("stream", "true");
  try {
    for await (const event of eventsOf(await call("v1/audio/transcriptions", { body, signal }))) {
      const { content = event.delta, data = event.data } = event.choices?.[0]?.delta ?? {}; // vLLM's shape, or OpenAI's
      answer.write(content);
      answer.addData(data);
      yield event;
    }
  } catch (error) {
    throw error.param === "file" ? new Error(`${file.name}: ${error.message}`) : error;
  }
}

async function* image({ question, answer, signal }) {
  const result = await (await call("v1/images/generations", { body: { prompt: question.text }, signal })).json();
  for (const picture of result.data) answer.show(new Blob([fromBase64(picture.b64_json)]), question.text);
  yield result;
}

// The routes that this pipeline serves. `takes` are the kinds of input, and `live` is whether it can be talked to.
export function routesOf(state) {
  // A pipeline that only speaks also answers chat requests, with just what the speech route does.
  const chats = state.outputs.includes("text") || !state.speech || state.chat.length > 1;
  const live = state.chat.includes("audio") && state.outputs.some((output) => output === "text" || output === "audio");
  const ifEmpty = "No speech was found in the recording.";
  return [
    chats && state.chat.length && { name: "Chat", send: chat, takes: state.chat, live },
    state.speech && { name: "Speech", send: speech, takes: ["text"] },
    state.transcription && { name: "Transcribe", send: transcription, takes: ["audio"], live: true, ifEmpty },
    state.outputs.includes("image") && { name: "Image", send: image, takes: ["text"] },
  ].filter(Boolean);
}
