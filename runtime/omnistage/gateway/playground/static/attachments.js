// The files that wait to be sent.

import { byId, element } from "./dom.js";

const MOST_BYTES = 45 << 20; // as base64 it has to fit a body of 64 MiB

let route = null;
let files = [];

// Each is `{file, kind, label}`, with the kind that it is sent as.
export const attached = () => files;
export const detachAll = () => show([]);

export function expectFiles(chosen) {
  route = chosen;
  const kinds = route?.takes.filter((kind) => kind !== "text") ?? [];
  if (kinds.includes("audio")) kinds.push("video");
  byId("picker").accept = [...new Set(kinds)].map((kind) => `${kind}/*`).join();
  detachAll();
}

// Returns why any were refused.
export function attach(chosen) {
  const takes = route?.takes ?? [];
  const refusals = [];
  for (const file of chosen) {
    // Browsers call a WebM or MP4 recording a film.
    const soundOnly = kindOf(file) === "video" && !takes.includes("video");
    const kind = soundOnly ? "audio" : kindOf(file);
    const others = route?.name === "Transcribe" ? [] : files;
    if (kind === "text" || !takes.includes(kind)) refusals.push(`${file.name}: this route takes ${takes.join(", ") || "nothing"}.`);
    else if (others.reduce((sum, other) => sum + other.file.size, file.size) > MOST_BYTES) {
      refusals.push(`${file.name}: files may add up to 45 MiB.`);
    } else show([...others, { file, kind, label: soundOnly ? `${file.name} (sound only)` : file.name }]);
  }
  return refusals.join(" ");
}

function kindOf({ name, type }) {
  if (/\.(wav|mp3|flac|og[ga]|opus|m4a|mka|weba|aac|amr|aiff?)$/i.test(name)) return "audio";
  if (/\.(webm|mp4|mov|mkv)$/i.test(name) && !type) return "video";
  return type.split("/")[0];
}

function show(shown) {
  files = shown;
  const chips = files.map((each) => {
    const onclick = () => {
      show(files.filter((other) => other !== each));
      byId("attach").focus();
    };
    const remove = element("button", { type: "button", className: "quiet", ariaLabel: `Remove ${each.file.name}`, onclick }, "×");
    return element("li", {}, each.label, remove);
  });
  byId("files").replaceChildren(...chips);
}
