// Drawing. Names come from bundles and devices, so they enter the document only as text nodes.

const STAGES = {
  device: "device", encode: "encode", upload: "upload", round_trip: "round trip",
  queue: "queue", server: "server", download: "download",
};
const CHARACTER_PX = 7;
const $ = (id) => document.getElementById(id);
const rounded = (value) => (value >= 100 ? Math.round(value) : +value.toPrecision(3)).toLocaleString("en");
const ms = (value) => `${rounded(value)} ms`;
const bytes = (n) => (n >= 1e6 ? `${rounded(n / 1e6)} MB` : n >= 1e3 ? `${rounded(n / 1e3)} kB` : `${n} B`);
const percent = (share) => `${+(share * 100).toFixed(1)}%`;
const lowered = (choice) => ["device", "server"]
  .filter((end) => choice[`${end}_precision`] !== "float32").map((end) => `${choice[`${end}_precision`]} ${end}`);
const sent = (choice) => [
  choice.cut === "output" ? `nothing sent${choice.bytes_sent ? " at first" : ""}` : `${choice.codec}, ${bytes(choice.bytes_sent)}`,
  ...lowered(choice),
  ...(choice.redo ? [`${Math.round(choice.redo_share * 100)}% redone`] : []),
].join(", ");
const summary = (choice) => `${choice.cut}: ${ms(choice.predicted_ms.total)}; ${sent(choice)}`;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function shape(parent, tag, attributes, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function blank(id, height) {
  $(id).replaceChildren();
  $(id).setAttribute("height", height);
  return [$(id), Math.max($(id).clientWidth, 200)];
}

// The end of a dotted name says the most.
function fitted(name, width) {
  const room = Math.max(Math.floor(width / CHARACTER_PX), 4);
  return name.length > room ? `…${name.slice(1 - room)}` : name;
}

function tickStep(span) {
  const power = 10 ** Math.floor(Math.log10(span / 5));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= 5);
}

function gridLine(svg, left, right, y, label) {
  shape(svg, "path", { d: `M${left} ${y}H${right}` });
  shape(svg, "text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label);
}

// The layers in order, and the edges as pairs of positions. Constant nodes belong to neither side.
function graphOf(plan, dag) {
  const names = Object.keys(plan.layer_states);
  const lines = dag.trim().split("\n").map((line) => line.trim().split(" ").map(decodeURIComponent));
  // The file gives the order: JavaScript would move a key such as "0" to the front.
  const known = new Set(names), layers = lines.map((line) => line[0]).filter((name) => known.has(name));
  const position = new Map(layers.map((name, index) => [name, index]));
  const edges = lines.flatMap(([from, ...after]) => after.map((to) => [position.get(from), position.get(to)]));
  const states = layers.map((name) => plan.layer_states[name]);
  return {
    layers, states,
    edges: edges.filter((edge) => !edge.includes(undefined)),
    last: states.findLastIndex((state) => state < 2),
    side: (index) => (states[index] < 2 ? "device" : "server"),
    carries: (from, to) => (states[to] < 2 ? "device" : states[from] < 2 ? "upload" : "server"),
    column: (cut) => (cut === "output" ? layers.length - 1 : position.get(cut)),
  };
}

function drawRanking(plan) {
  const rivals = plan.runners_up.filter((choice, rank) => rank < 3 || ["input", "output"].includes(choice.cut));
  const longest = Math.max(...[plan, ...rivals].map((choice) => choice.predicted_ms.total));
  const ends = { input: "input (all on the server)", output: "output (all on the device)" };
  $("ranking").replaceChildren(...[plan, ...rivals].map((choice) => {
    const bar = element("span", "bar", ...Object.entries(STAGES).map(([stage, label]) => {
      const part = Object.assign(element("i", stage), { title: `${label}: ${ms(choice.predicted_ms[stage])}` });
      part.style.width = `${(100 * choice.predicted_ms[stage]) / longest}%`;
      return part;
    }));
    const name = Object.hasOwn(ends, choice.cut) ? ends[choice.cut] : choice.cut;
    const rate = plan.objective === "throughput" ? `${rounded(choice.frames_per_s)}/s, ` : "";
    return element(
      "div", choice.breaks ? "barred" : "",
      element("span", "name", name, choice.breaks ? `: ruled out by ${choice.breaks}` : ""),
      element("span", "figure note", sent(choice)),
      element("span", "figure", rate + ms(choice.predicted_ms.total)),
      bar,
    );
  }));
  $("legend").replaceChildren(...Object.entries(STAGES).map(([stage, label]) => element("span", stage, label)));
}

function drawTimes(plan, shown, graph, inspect) {
  const [svg, width] = blank("times", 300), left = 62, top = 32, floor = 230, spine = 276;
  const pitch = (width - left) / graph.layers.length, x = (index) => left + (index + 0.5) * pitch;
  const choices = [...plan.runners_up.filter((choice) => !choice.breaks), plan];
  // A cut across branches is no prefix, so it has a column only while it is the one inspected.
  const columns = new Map([...choices.map((choice) => [graph.column(choice.cut), choice]), [graph.last, shown]]);
  columns.delete(undefined);
  // Early cuts can take a hundred times the best, which would flatten the ones worth comparing.
  const totals = [...columns.values()].map((choice) => choice.predicted_ms.total).sort((a, b) => a - b);
  const limit = Math.min(totals.at(-1), Math.max(4 * plan.predicted_ms.total, 1.5 * totals[totals.length >> 1])) || 1;
  const y = (value) => floor - (Math.min(value, limit) / limit) * (floor - top);
  for (let tick = 0; tick <= limit; tick += tickStep(limit)) gridLine(svg, left, width, y(tick), ms(tick));

  const thickness = pitch > 4 ? Math.min(pitch * 0.82, 48) : pitch;
  for (const [index, choice] of columns) {
    const group = shape(svg, "g", { "shape-rendering": "crispEdges" });
    group.addEventListener("click", () => inspect(choice.cut));
    shape(group, "title", {}, summary(choice));
    shape(group, "rect", { x: x(index) - pitch / 2, y: top, width: pitch, height: floor - top });
    let below = 0;
    for (const stage of Object.keys(STAGES)) {
      const above = below + choice.predicted_ms[stage], height = y(below) - y(above);
      if (height) shape(group, "rect", { class: stage, x: x(index) - thickness / 2, y: y(above), width: thickness, height });
      below = above;
    }
    if (choice.predicted_ms.total > limit) shape(group, "text", { x: x(index), y: top - 2, "text-anchor": "middle" }, "▴");
  }
  for (const [from, to] of graph.edges) {
    const rise = to - from > 1 ? Math.min(14 + (to - from) * pitch * 0.4, 76) : 0;
    const d = `M${x(from)} ${spine}Q${(x(from) + x(to)) / 2} ${spine - rise} ${x(to)} ${spine}`;
    shape(svg, "path", { class: graph.carries(from, to), d });
  }
  graph.layers.forEach((name, index) => {
    const dot = shape(svg, "circle", { class: graph.side(index), cx: x(index), cy: spine, r: Math.min(pitch / 3, 4) });
    shape(dot, "title", {}, name);
  });
  shape(svg, "text", { x: left, y: 297 }, "input");
  shape(svg, "text", { x: width, y: 297, "text-anchor": "end" }, "output");
  const at = x(graph.last), edge = Math.min(at + pitch / 2, width - 1), early = at < width / 2;
  shape(svg, "path", { class: "cut", d: `M${at} 18V${y(shown.predicted_ms.total)}M${edge} ${floor + 4}V${spine + 9}` });
  const label = fitted(shown.cut, early ? width - at : at);
  shape(svg, "text", { class: "strong", x: at + (early ? -4 : 4), y: 12, "text-anchor": early ? "start" : "end" }, label);
}

// A window on the layers around the cut, since no screen can name them all.
function drawGraph(graph) {
  const count = Math.min(graph.layers.length, 12), pitch = 24, gap = 22, spine = 64;
  const first = Math.max(Math.min(graph.last - 5, graph.layers.length - count), 0);
  const [svg, width] = blank("graph", count * pitch + gap + 10);
  const y = (index) => (index - first + 0.5) * pitch + (index > graph.last ? gap : 0);
  for (const [from, to] of graph.edges.filter(([from, to]) => to >= first && from < first + count)) {
    const bulge = spine - (to - from > 1 ? Math.min(16 + 7 * (to - from), 78) : 0);
    const d = `M${spine} ${y(from)}C${bulge} ${y(from)} ${bulge} ${y(to)} ${spine} ${y(to)}`;
    shape(svg, "path", { class: `edge ${graph.carries(from, to)}`, d });
  }
  for (let index = first; index < first + count; index++) {
    const shipped = graph.states[index] === 1, name = graph.layers[index];
    shape(svg, "circle", { class: graph.side(index), cx: spine, cy: y(index), r: 5 });
    const label = fitted(name + (shipped ? " (sent)" : ""), width - spine - 80);
    shape(shape(svg, "text", { class: shipped ? "strong" : "", x: spine + 14, y: y(index) + 4 }, label), "title", {}, name);
  }
  const line = y(graph.last) + (pitch + gap) / 2;
  shape(svg, "path", { class: "cut", d: `M0 ${line}H${width}` });
  shape(svg, "text", { x: width, y: line - 6, "text-anchor": "end" }, "device ↑");
  shape(svg, "text", { x: width, y: line + 15, "text-anchor": "end" }, "server ↓");
}

function drawTrials(plan, shown, calibration) {
  const [svg, width] = blank("trials", 290), left = 50, right = width - 24, top = 12, floor = 266;
  const trials = (calibration?.trials ?? []).map((trial) => ({
    ...trial, bytes_sent: trial.sent_bytes, device_precision: "float32", server_precision: "float32",
  }));
  const points = [...trials, ...plan.runners_up, shown].filter((point) => point.bytes_sent && point.agreement >= 0.8);
  const logs = points.length ? points.map((point) => Math.log10(point.bytes_sent)) : [3.5];
  const low = Math.floor(Math.min(...logs)), high = Math.floor(Math.max(...logs)) + 1;
  const span = Math.max(1 - Math.min(...points.map((point) => point.agreement)), 0.05);
  const x = (size) => left + ((Math.log10(size) - low) / (high - low)) * (right - left);
  const y = (share) => top + ((1 - share) / span) * (floor - top - 8);
  for (let loss = 0; loss <= span; loss += tickStep(span)) gridLine(svg, left, right, y(1 - loss), percent(1 - loss));
  for (let power = low; power <= high; power++) {
    shape(svg, "path", { d: `M${x(10 ** power)} ${top}V${floor}` });
    shape(svg, "text", { x: x(10 ** power), y: floor + 18, "text-anchor": "middle" }, bytes(10 ** power));
  }
  const kind = (codec) => (/^q\d/.test(codec) ? "quantised" : codec.match(/^jpeg|^float16/)?.[0] ?? "lossless");
  const family = (point) => (point.redo || lowered(point).length ? "draft" : kind(point.codec));
  for (const point of points) {
    const place = { cx: x(point.bytes_sent), cy: y(point.agreement) };
    const dot = shape(svg, "circle", { class: family(point), ...place, r: 4 });
    shape(dot, "title", {}, `${point.cut}: ${sent(point)}, ${percent(point.agreement)}`);
    if (point === shown) shape(svg, "circle", { class: "ring", ...place, r: 8 });
  }
  $("families").replaceChildren(...[...new Set(points.map(family))].map((name) => element("span", name, name)));
  $("calibration").textContent = trials.length
    ? `Agreement with the unsplit model on ${calibration.samples} samples, from 80% up. A draft is shown with its redos. A ring marks the inspected cut.`
    : "Only exact plans are known. To add int8 and lossy codecs, run this on the server: cutline calibrate DIR SAMPLES";
}
