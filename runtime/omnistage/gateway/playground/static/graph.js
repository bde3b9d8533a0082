// The stages in columns by depth, with their replicas and queues.

import { byId, element } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const graph = byId("graph");
let drawn = "";
let redraw = () => {};
new ResizeObserver(() => redraw()).observe(graph);

const sum = (replicas, field) => replicas.reduce((total, replica) => total + replica[field], 0);

// The shape stays, but nothing is known of the load until `showGraph` is next called.
export function forgetLoad() {
  if (drawn) showGraph(JSON.parse(drawn).map((stage) => ({ ...stage, replicas: [], waiting: null })));
}

export function showGraph(stages) {
  if (drawn === (drawn = JSON.stringify(stages))) return;
  const boxes = new Map([["request", { depth: 0, box: element("div", { className: "request" }, "request") }]]);
  // A stage that is only called stands after its callers, which come later in the list.
  const called = stages.filter(({ inputs }) => !inputs.length).reverse();
  const before = ({ name, inputs }) =>
    inputs.length ? inputs : stages.filter(({ calls }) => calls.includes(name)).map((caller) => caller.name);
  for (const stage of [...stages.filter(({ inputs }) => inputs.length), ...called]) {
    const depth = 1 + Math.max(...before(stage).map((name) => boxes.get(name).depth));
    boxes.set(stage.name, { depth, box: boxOf(stage) });
  }
  const columns = [];
  for (const { depth, box } of boxes.values()) (columns[depth] ??= element("div", { className: "column" })).append(box);
  const lines = document.createElementNS(SVG, "svg");
  lines.ariaHidden = "true";
  const frame = element("div", { className: "columns" }, lines, ...columns);
  graph.replaceChildren(frame);
  redraw = () => {
    const downwards = getComputedStyle(frame).flexDirection === "column";
    const edges = stages.flatMap((stage) => before(stage).map((from) => [boxes.get(from), boxes.get(stage.name)]));
    lines.replaceChildren(...edges.map(([from, to]) => arrow(from, to, downwards)));
  };
  redraw();
}

function boxOf({ name, role, inputs, calls, outputs, members, replicas, waiting }) {
  const ready = replicas.filter((replica) => replica.capacity).length;
  const busy = sum(replicas, "busy");
  const bars = replicas.map((replica) => {
    const fill = element("i");
    fill.style.width = `${replica.busy && Math.max(8, (100 * replica.busy) / (replica.capacity || 1))}%`;
    return element("span", { className: `replica ${replica.capacity ? "" : "down"}` }, fill);
  });
  const kind = [role === "custom" ? "python" : role, role !== "transcription" && outputs.join(", ")].filter(Boolean).join(" → ");
  const fed = inputs.length ? `reads ${inputs.join(" and ")}` : "runs when it is called";
  const load = [
    element("p", { className: ready ? "" : "queued" }, `${ready} ${ready === 1 ? "replica" : "replicas"} ready`),
    element(
      "p",
      { className: "muted" },
      `${busy}/${sum(replicas, "capacity")} busy · `,
      element("span", { className: waiting ? "queued" : "" }, `${waiting} queued`),
    ),
  ];
  return element(
    "div",
    { className: `stage ${busy ? "busy" : ""}`, role: "group", ariaLabel: `${name}, which ${fed}` },
    element("h3", {}, name),
    element("p", { className: "muted" }, kind),
    calls.length > 0 && element("p", { className: "muted" }, `calls ${calls.join(", ")}`),
    members.length > 0 && element("p", { className: "muted" }, members.join(", ")),
    element("div", { className: "replicas" }, ...bars),
    ...(waiting === null ? [element("p", { className: "queued" }, "State unknown")] : load),
  );
}

// Worked out along and across the flow, which runs downwards on a phone.
function arrow(from, to, downwards) {
  const [along, across, length, width] = downwards
    ? ["offsetTop", "offsetLeft", "offsetHeight", "offsetWidth"]
    : ["offsetLeft", "offsetTop", "offsetWidth", "offsetHeight"];
  const point = (a, b) => (downwards ? `${b} ${a}` : `${a} ${b}`);
  const [a0, b0] = [from.box[along] + from.box[length], from.box[across] + from.box[width] / 2];
  const [a1, b1] = [to.box[along] - 1, to.box[across] + to.box[width] / 2];
  // An edge that skips a column goes round by the margin.
  const way =
    to.depth - from.depth > 1
      ? `L${[point(a0 + 8, b0), point(a0 + 8, 3), point(a1 - 12, 3), point(a1 - 12, b1), point(a1, b1)]}`
      : `C${[point((a0 + a1) / 2, b0), point((a0 + a1) / 2, b1), point(a1, b1)]}`;
  const path = document.createElementNS(SVG, "path");
  path.setAttribute("d", `M${point(a0, b0)}${way}m${point(-5, -4)}l${point(5, 4)}l${point(-5, 4)}`);
  path.classList.toggle("busy", to.box.classList.contains("busy"));
  return path;
}
