// The whole graph, a row for each layer: first the device's, then the tensors that cross, then the server's.
// Lengths are in pixels.

import { $, shape, show } from "./dom.js";
import { bytes } from "./words.js";

const ROW = 24, LANE = 14, ALL_LANES = 110, MARGIN = 14;

let centredOn = "";

// Each row lists the rows that it feeds. No server layer feeds the device, so they all lie below it.
function rowsOf(layers, { layer_states, crossing }) {
  const rows = new Map(layers.map(({ name }) => {
    const state = layer_states[name];
    return [name, { label: name, kind: state < 2 ? "device" : "server", sends: state === 1 }];
  }));
  const named = (names) => names.map((name) => rows.get(name)).filter(Boolean);
  for (const { name, users } of layers) {
    const row = rows.get(name);
    row.feeds = named(users).filter((user) => user.kind === row.kind);
  }
  const tensors = crossing.map(({ layer, output, size_bytes, users }) => {
    const several = output > 0 || crossing.some((other) => other.layer === layer && other.output > 0);
    const label = `${layer}${several ? `[${output}]` : ""}: ${bytes(size_bytes)}`;
    const tensor = { label, kind: "upload", sends: true, feeds: named(users) };
    rows.get(layer).feeds.push(tensor);
    return tensor;
  });
  const on = (side) => [...rows.values()].filter((row) => row.kind === side);
  return [on("device"), tensors, on("server")];
}

// A row holds its lane down to the last row that it feeds, so that no edge runs through another row's dot.
function assignLanes(rows) {
  const heldUntil = [];
  for (const row of rows) {
    const free = heldUntil.findIndex((y) => y <= row.y);
    row.lane = free < 0 ? heldUntil.length : free;
    heldUntil[row.lane] = Math.max(row.y, ...row.feeds.map((user) => user.y));
  }
  return heldUntil.length;
}

function edge(from, to) {
  const bend = to.y - ROW / 2, kind = to.kind === "upload" ? "upload" : from.kind;
  const d = `M${from.x} ${from.y}V${to.y - ROW}C${from.x} ${bend} ${to.x} ${bend} ${to.x} ${to.y}`;
  return shape("path", { class: `edge ${kind}`, d });
}

function node({ kind, label, sends, x, y }, textX) {
  const mark = kind === "upload"
    ? shape("rect", { x: x - 5, y: y - 5, width: 10, height: 10 })
    : shape("circle", { cx: x, cy: y, r: 4.5 });
  const text = shape("text", { class: sends ? "strong" : "", x: textX, y: y + 4 }, label);
  return shape("g", { class: kind }, mark, text);
}

function band(top, bottom, textX) {
  return [
    shape("rect", { class: "band", x: 0, y: top, width: "100%", height: bottom - top }),
    ...[top, bottom].map((y) => shape("line", { class: "cut", x1: 0, x2: "100%", y1: y, y2: y })),
    shape("text", { x: textX, y: top + 16 }, "↑ device"),
    shape("text", { x: textX, y: bottom - 8 }, "↓ server"),
  ];
}

export function drawGraph({ model, layers, shown }) {
  const groups = rowsOf(layers, shown), rows = groups.flat(), [device, tensors] = groups;
  // The band has a row of its own above the tensors and below them.
  groups.forEach((group, gaps) => group.forEach((row) => (row.y = gaps * ROW)));
  rows.forEach((row, index) => (row.y += (index + 0.5) * ROW));
  const lanes = assignLanes(rows), pitch = Math.min(LANE, ALL_LANES / lanes), textX = MARGIN + lanes * pitch + 6;
  for (const row of rows) row.x = MARGIN + row.lane * pitch;
  const top = device.length * ROW, bottom = top + (tensors.length + 2) * ROW;
  const svg = $("graph"), frame = svg.parentElement;
  show(svg, [
    ...band(top, bottom, textX),
    ...rows.flatMap((row) => row.feeds.map((user) => edge(row, user))),
    shape("g", { id: "nodes" }, ...rows.map((row) => node(row, textX))),
  ]);
  const names = $("nodes").getBBox();
  svg.setAttribute("width", names.x + names.width + MARGIN);
  svg.setAttribute("height", (rows.length + 2) * ROW + 1);

  // Only another cut moves the graph from where the user has scrolled it.
  const subject = JSON.stringify([model.name, model.fingerprint, shown.cut]);
  if (subject !== centredOn) frame.scrollTop = Math.min(top, (top + bottom - frame.clientHeight) / 2);
  centredOn = subject;
}
