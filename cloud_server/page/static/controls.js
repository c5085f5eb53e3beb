// The controls. They always show the view, and report what the user changes in it.

import { $, offer, onClick } from "./dom.js";
import { OBJECTIVES } from "./objectives.js";
import { agreement } from "./words.js";

const LEVELS = ["0.99", "0.98", "0.95", "0.9"];
const LOGARITHMIC = { toSlider: Math.log10, fromSlider: (position) => +(10 ** position).toPrecision(2) };
const NUMBERS = {
  bandwidth_mbps: LOGARITHMIC,
  rtt_ms: { toSlider: Number, fromSlider: Number },
  slowdown: LOGARITHMIC,
  server_speedup: LOGARITHMIC,
};

// A choice that the server lacks stays on offer, since another one in its place would pass unnoticed.
function offerNames(id, names, chosen, lack) {
  const missing = chosen && !names.includes(chosen) ? [[chosen, `${chosen} (${lack})`]] : [];
  offer(id, [...missing, ...names.map((name) => [name, name])], chosen);
  $(id).disabled = $(id).length === 0;
}

export function drawControls(view, models) {
  const edges = models.find((model) => model.name === view.model)?.edges ?? [];
  offerNames("model", models.map((model) => model.name), view.model, "not served");
  offerNames("edge", edges, view.edge, "no profile");
  $("forget").disabled = !edges.includes(view.edge);
  const levels = [...new Set([...LEVELS, view.min_agreement])].filter(Boolean);
  const named = levels.map((level) => [level, `at least ${agreement(+level)}`]);
  offer("min_agreement", [["", "exact"], ...named], view.min_agreement);
  offerNames("objective", Object.keys(OBJECTIVES), view.objective, "unknown");
  $("power").hidden = view.objective !== "energy";
  if (document.activeElement !== $("power_w")) $("power_w").value = view.power_w;
  $("keep_input").checked = view.keep_input === "true";
  for (const [key, scale] of Object.entries(NUMBERS)) {
    if (!$(key).classList.contains("typing")) $(key).value = view[key];
    if (!$(`${key}-slider`).matches(":active")) $(`${key}-slider`).value = scale.toSlider(view[key]);
  }
  for (const button of $("links").children) {
    button.ariaPressed = Object.entries(button.dataset).every(([key, value]) => +value === +view[key]);
  }
}

// One drag, or one number typed, is one step for Back.
function watchNumber(key, scale, choose, preview) {
  const field = $(key), slider = $(`${key}-slider`);
  const slid = () => ({ [key]: String(scale.fromSlider(slider.value)) });
  let amends = false;
  slider.addEventListener("input", () => preview(slid()));
  slider.addEventListener("change", () => choose(slid()));
  field.addEventListener("input", () => {
    field.classList.add("typing");
    if (!field.validity.valid) return;
    choose({ [key]: String(field.valueAsNumber) }, amends);
    amends = true;
  });
  const finish = () => {
    field.classList.remove("typing");
    amends = false;
  };
  field.addEventListener("change", () => field.reportValidity() && finish());
  field.addEventListener("blur", finish);
  addEventListener("popstate", finish, { capture: true });
}

// `choose` changes the view and its address. `preview` leaves the address, which browsers let change only so often.
export function watchControls(choose, preview) {
  $("model").addEventListener("change", () => choose({ model: $("model").value, cut: "" }));
  for (const key of ["edge", "objective", "min_agreement", "cut", "power_w"]) {
    $(key).addEventListener("change", () => choose({ [key]: $(key).value }));
  }
  $("keep_input").addEventListener("change", () => choose({ keep_input: String($("keep_input").checked) }));
  for (const [key, scale] of Object.entries(NUMBERS)) watchNumber(key, scale, choose, preview);
  onClick("links", "button", (link) => choose({ ...link }));
  onClick("times", "[data-cut]", ({ cut }) => choose({ cut }));
}
