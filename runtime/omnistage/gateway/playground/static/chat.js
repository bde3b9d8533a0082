// A chat request, with as much of the conversation as fits.

import { call, eventsOf } from "./gateway.js";
import { fromBase64 } from "./sound.js";
import { Turn } from "./turn.js";

const isTooLong = ({ code, status }) => status === 413 || code === "context_length_exceeded" || code === "too_many_media";

export async function* chat({ question, answer, files, modalities, signal }) {
  question.media = await Promise.all(files.map(read));
  // A copy, since the question's recording gives way to its transcript.
  const asked = { role: "user", text: question.text, media: question.media };
  const history = Turn.all.filter((turn) => turn.remembered);
  let kept = history;
  while (true) {
    const turns = [...kept, asked];
    const body = {
      messages: turns.map(messageOf),
      modalities: modalities.length ? modalities : undefined,
      audio: modalities.includes("audio") ? { format: "pcm16" } : undefined,
      stream: true,
    };
    try {
      for await (const event of eventsOf(await call("v1/chat/completions", { body, signal }))) {
        if (event.input_transcript && asked.media.length) {
          question.text = [asked.text, event.input_transcript].filter(Boolean).join("\n");
          question.media = asked.media.filter(({ kind }) => kind !== "audio");
        }
        fill(answer, event);
        // At once, since the next question can come before the stream ends. And no sooner, since a question
        // that is too long by itself must not cost the conversation.
        if (answer.text && !answer.remembered) {
          question.remembered = answer.remembered = true;
          leaveOut(history.slice(0, history.length - kept.length), answer);
        }
        yield event;
      }
      return;
    } catch (error) {
      if (signal.aborted) throw error;
      const file = fileAtFault(error, turns);
      if (isTooLong(error) && kept.length && !answer.text && !answer.speech) kept = newerHalf(kept);
      // Only the gateway can tell a WebM or MP4 recording from a film whose codec the browser lacks.
      else if (file?.kind === "video" && error.message.includes("has no picture")) file.kind = "audio";
      else {
        question.remembered = answer.remembered = false;
        throw file ? new Error(`${file.name}: ${error.message}`) : error;
      }
      answer.clearData();
    }
  }
}

function read({ file, kind }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, kind, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function messageOf({ role, text, media }) {
  const parts = media.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
  return { role, content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

function fill(answer, event) {
  const delta = event.choices?.[0]?.delta ?? {};
  if (event.modality !== "audio") answer.write(delta.content ?? delta.audio?.transcript);
  else if (delta.content) answer.speak(fromBase64(delta.content)); // as vLLM-Omni sends it
  if (delta.audio?.data) answer.speak(fromBase64(delta.audio.data));
  answer.addData(delta.data);
  answer.note(delta.reasoning);
  for (const { function: tool } of delta.tool_calls ?? []) answer.note(`${tool.name ?? ""}${tool.arguments ?? ""}`);
}

function fileAtFault({ param }, turns) {
  const [, turn, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(param) ?? [];
  return turns[turn]?.media[part];
}

// It begins with a question, as chat templates demand.
function newerHalf(turns) {
  const starts = [...turns.keys()].filter((place) => place && turns[place].role === "user");
  return starts.length ? turns.slice(starts[(starts.length - 1) >> 1]) : [];
}

function leaveOut(turns, answer) {
  if (!turns.length) return;
  for (const turn of turns) turn.leaveOut();
  const which = turns.length === 1 ? "its oldest message is" : `its ${turns.length} oldest messages are`;
  answer.explain(`The conversation no longer fits, so ${which} left out from here on.`);
}
