// A column for every cut, above an outline of the whole graph. Lengths are in pixels.

import { $, shape, show } from "./dom.js";
import { details } from "./words.js";

const TOP = 32, FLOOR = 230, SPINE = 276, HEIGHT = 300;
const APART = 36; // the room of a cut across branches, which has no place among the layers
const CHARACTER = 7.5;

// The end of a dotted name says the most.
function fitted(name, width) {
  const room = Math.max(Math.floor(width / CHARACTER), 4);
  return name.length > room ? `…${name.slice(1 - room)}` : name;
}

function tickStep(span) {
  const power = 10 ** Math.floor(Math.log10(span / 5));
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= 5);
}

// Early cuts can take a hundred times the best, which would flatten the ones worth comparing.
function scaleLimit(figures, best) {
  const sorted = [...figures].sort((a, b) => a - b);
  return Math.min(sorted.at(-1), Math.max(4 * best, 1.5 * sorted[sorted.length >> 1])) || 1;
}

function ticksUpTo(limit) {
  const step = tickStep(limit);
  return Array.from({ length: Math.floor(limit / step) + 1 }, (_, index) => index * step);
}

function grid(ticks, y, left, width, objective) {
  return ticks.flatMap((tick) => [
    shape("path", { d: `M${left} ${y(tick)}H${width}` }),
    shape("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, objective.tick(tick)),
  ]);
}

function column(choice, { x, room }, y, limit, objective) {
  const width = room > 4 ? Math.min(room * 0.82, 48) : room, figure = objective.figure(choice);
  let below = 0;
  const parts = objective.parts(choice).filter(([, amount]) => amount).map(([stage, amount]) => {
    const base = y(below);
    below += amount;
    return shape("rect", { class: stage, x: x - width / 2, y: y(below), width, height: base - y(below) });
  });
  return shape(
    "g", { "data-cut": choice.cut, "shape-rendering": "crispEdges" },
    shape("title", {}, `${choice.cut}: ${objective.text(figure)}; ${details(choice)}`),
    shape("rect", { x: x - room / 2, y: TOP, width: room, height: FLOOR - TOP }),
    ...parts,
    ...(figure > limit ? [shape("text", { x, y: TOP - 2, "text-anchor": "middle" }, "▴")] : []),
  );
}

function outline(layers, states, left, pitch) {
  const places = new Map(layers.map(({ name }, index) => [name, left + (index + 0.5) * pitch]));
  const side = (name) => (states[name] < 2 ? "device" : "server");
  const arcs = layers.flatMap(({ name, users }) => users.filter((user) => places.has(user)).map((user) => {
    const from = places.get(name), to = places.get(user);
    const rise = to - from > 1.5 * pitch ? Math.min(14 + (to - from) * 0.4, 76) : 0;
    const d = `M${from} ${SPINE}Q${(from + to) / 2} ${SPINE - rise} ${to} ${SPINE}`;
    return shape("path", { class: side(name) === side(user) ? side(name) : "upload", d });
  }));
  const dots = layers.map(({ name }) =>
    shape("circle", { class: side(name), cx: places.get(name), cy: SPINE, r: Math.min(pitch / 3, 4) }));
  const crosses = (arc) => arc.classList.contains("upload");
  return [
    ...arcs.sort((a, b) => crosses(a) - crosses(b)), ...dots,
    shape("text", { x: left, y: HEIGHT - 3 }, "input"),
    shape("text", { x: left + layers.length * pitch, y: HEIGHT - 3, "text-anchor": "end" }, "output"),
  ];
}

function marker(cut, { x, room, isPrefix }, top, width) {
  const early = x < width / 2, edge = Math.min(x + room / 2, width - 1);
  const label = isPrefix ? fitted(cut, early ? width - x : x) : "across branches";
  const anchor = early ? { x: x - 4, "text-anchor": "start" } : { x: Math.min(x + 4, width), "text-anchor": "end" };
  return [
    shape("path", { class: "cut", d: `M${x} 18V${top}${isPrefix ? `M${edge} ${FLOOR + 4}V${SPINE + 9}` : ""}` }),
    shape("text", { class: "strong", y: 12, ...anchor }, label),
  ];
}

export function drawTimes({ model, layers, plan, shown }, objective) {
  const allowed = [...plan.runners_up.filter((choice) => !choice.breaks), plan, shown];
  const choices = [...new Map(allowed.map((choice) => [choice.cut, choice])).values()];
  const prefixes = new Map(model.cuts.map((cut, index) => [cut, index]));
  const apart = choices.map((choice) => choice.cut).filter((cut) => !prefixes.has(cut));
  const width = Math.max($("times").clientWidth, 200), right = width - APART * apart.length;
  const limit = scaleLimit(choices.map(objective.figure), objective.figure(plan)), ticks = ticksUpTo(limit);
  const left = 10 + CHARACTER * Math.max(...ticks.map((tick) => objective.tick(tick).length));
  const pitch = (right - left) / layers.length;
  const place = (cut) => (prefixes.has(cut)
    ? { x: left + (prefixes.get(cut) + 0.5) * pitch, room: pitch, isPrefix: true }
    : { x: right + (apart.indexOf(cut) + 0.75) * APART, room: APART / 2 });
  const y = (value) => FLOOR - (Math.min(value, limit) / limit) * (FLOOR - TOP);
  $("times-title").textContent = objective.title;
  $("times").setAttribute("height", HEIGHT);
  show($("times"), [
    ...grid(ticks, y, left, width, objective),
    ...choices.map((choice) => column(choice, place(choice.cut), y, limit, objective)),
    ...outline(layers, shown.layer_states, left, pitch),
    ...marker(shown.cut, place(shown.cut), y(objective.figure(shown)), width),
  ]);
}
