// Requests to the gateway. Every address is relative, so the page also works under a path prefix.

const KEY = "omnistage-api-key";
let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // Storage is turned off, and the key lasts until the page is reloaded.
}

export const hasKey = () => key !== "";

export function useKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch {
    // As above.
  }
}

// An error in OpenAI's shape. Its message begins with the field at fault, which the page's user never wrote.
export function failureOf({ message, param, code }, status) {
  return Object.assign(new Error(param ? message.replace(`${param}: `, "") : message), { param, code, status });
}

export async function call(path, { body, signal } = {}) {
  const headers = { "Omnistage-Timings": "true" };
  // A header holds bytes, one to a character.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  const told = await response.json().catch(() => null);
  const message = `The gateway answered with status ${response.status}.`;
  throw failureOf({ message, ...told?.error }, response.status);
}

// Yields each server-sent event, and last of all `{timings}`. A stream that breaks off throws.
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let failure = null;
  let ended = false;
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith(": timings ")) yield { timings: JSON.parse(line.slice(10)) };
      else if (line === "data: [DONE]") ended = true;
      else if (line.startsWith("data: ")) {
        const event = JSON.parse(line.slice(6));
        ended ||= event.type?.endsWith(".done");
        if (event.error) failure = failureOf(event.error);
        else yield event;
      }
    }
  }
  if (failure || !ended) throw failure ?? new Error("The connection broke before the answer was complete.");
}

export function openSocket(query) {
  const url = new URL(`v1/realtime?${new URLSearchParams({ ...query, duplex: 0 })}`, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${token}`] : ["realtime"]);
}
