// One request's time, a lane for each stage.

import { byId, duration, element } from "./dom.js";

const KINDS = {
  waiting: "waiting for a slot",
  transfer: "transfer",
  computing: "computing",
  starved: "waiting for input",
  running: "at work, with no details",
  first: "first chunk",
};

export const clearWaterfall = () => byId("waterfall").replaceChildren();

// `title` is the question. `firsts` are on the page's own clock, and so include the network.
export function showWaterfall({ title, timings, firsts }) {
  const caption = element("p", { className: "caption" }, title ? `For “${title}”` : "For a spoken question");
  if (!timings) {
    const why = element("p", { className: "muted" }, "No timings: it was stopped, or failed, before the gateway sent them.");
    return byId("waterfall").replaceChildren(caption, why);
  }
  const total = timings.total_ms;
  const figures = [["First text", firsts.text], ["First audio", firsts.audio], ["All stages", total]]
    .filter(([, ms]) => ms !== undefined)
    .map(([name, ms]) => element("div", {}, element("dt", {}, name), element("dd", {}, duration(ms))));
  const cutShort = timings.stages.some(({ spans }) => spans.some(({ kind }) => kind === "running"));
  const legend = Object.entries(KINDS)
    .filter(([kind]) => kind !== "running" || cutShort)
    .map(([kind, name]) => element("li", {}, element("i", { className: kind }), name));
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => element("span", {}, duration(share * total)));
  byId("waterfall").replaceChildren(
    caption,
    element("dl", { className: "figures" }, ...figures),
    ...timings.stages.map((stage) => laneOf(stage, total)),
    element("div", { className: "axis", ariaHidden: "true" }, ...ticks),
    element("ul", { className: "legend" }, ...legend),
  );
}

function laneOf({ stage, spans, first_chunk_ms: first }, total) {
  const mark = (kind, start, end) => {
    const when = end ? `${duration(end - start)} from ${duration(start)}` : `at ${duration(start)}`;
    const made = element("i", { className: kind, title: `${KINDS[kind]}, ${when}` });
    made.style.left = `min(${(100 * start) / total}%, 100% - 2px)`;
    if (end) made.style.width = `${(100 * (end - start)) / total}%`;
    return made;
  };
  const sums = ["waiting", "transfer", "computing", "running"].flatMap((kind) => {
    const ms = spans.reduce((sum, span) => sum + (span.kind === kind ? span.end_ms - span.start_ms : 0), 0);
    return ms >= 0.05 ? [`${kind} ${duration(ms)}`] : [];
  });
  const marks = spans.map((span) => mark(span.kind, span.start_ms, span.end_ms));
  return element(
    "div",
    { className: "lane" },
    element("div", { className: "row" }, element("b", {}, stage), element("span", { className: "muted" }, sums.join(" · "))),
    element("div", { className: "track", ariaHidden: "true" }, ...marks, first !== null && mark("first", first)),
  );
}
