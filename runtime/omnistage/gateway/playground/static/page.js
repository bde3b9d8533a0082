// Follows the gateway's state, and asks for an API key when it needs one.

import { offerRoutes } from "./composer.js";
import { byId } from "./dom.js";
import { call, hasKey, useKey } from "./gateway.js";
import { forgetLoad, showGraph } from "./graph.js";

const POLL_MS = 500;

function showStatus(text, good = false) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("good", good);
}

function show(state) {
  byId("login").hidden = true;
  byId("main").hidden = false;
  byId("pipeline").textContent = state.pipeline;
  document.title = `${state.pipeline} · omnistage playground`;
  offerRoutes(state);
  showGraph(state.stages);
  const down = state.stages.filter(({ replicas }) => !replicas.some(({ capacity }) => capacity));
  showStatus(down.length ? `No replica of ${down.map(({ name }) => name).join(", ")}` : "Ready", !down.length);
}

function askForKey() {
  showStatus("Needs a key");
  byId("main").hidden = true;
  byId("login").hidden = false;
  byId("login").querySelector("button").disabled = false;
  byId("refused").textContent = hasKey() ? "The gateway refused that key." : "";
  byId("key").focus();
}

async function poll() {
  try {
    if (!document.hidden) show(await (await call("playground/state", { signal: AbortSignal.timeout(10_000) })).json());
  } catch (error) {
    if (error.status === 401) return askForKey();
    showStatus("The gateway cannot be reached");
    forgetLoad();
  }
  setTimeout(poll, POLL_MS);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  byId("login").querySelector("button").disabled = true;
  useKey(byId("key").value.trim());
  byId("key").value = "";
  poll();
};
poll();
