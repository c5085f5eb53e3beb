// The table of the devices, the line at the top that names those in trouble, and the way to forget one.

import { $, element, say, show, wrapping } from "./dom.js";
import { json, modelPath, request } from "./server.js";
import { ago, counted, ms, passName, percent, rounded } from "./words.js";

const NAMED = 3; // in the line at the top
const UNKNOWN = "–";

let maxRows = 1000;

// One more than is shown, to learn whether there are more.
export const loadDevices = () => json("devices", maxRows < Infinity ? { limit: maxRows + 1 } : null);

export const showEveryDevice = () => (maxRows = Infinity);

function audits({ audited }) {
  if (!audited || (audited.why_no_drafts && !audited.audits)) return [UNKNOWN];
  return [audited.summary, ...(audited.drafting ? [] : [element("small", {}, "It makes no drafts at present.")])];
}

function forgetButton({ name, model }) {
  const label = `Forget ${name} for ${model}`;
  return element("button", { "data-model": model, "data-edge": name, "aria-label": label }, "Forget");
}

// Each cell repeats its column's name, since a phone has no room for columns.
function row(device) {
  const { name, model, version, current, plan, link, calls, status, problems, seen_s_ago } = device;
  const cell = (label, ...children) =>
    element("td", { "data-label": label, class: children[0] === UNKNOWN ? "unknown" : "" }, ...children);
  const share = (value) => (calls ? percent(value) : UNKNOWN);
  const old = current ? [] : [element("mark", {}, "old")];
  return element(
    "tr", {},
    element("th", { scope: "row" }, wrapping(name)),
    cell(
      "Status", element("span", { class: `status ${status}` }, status),
      ...problems.map((problem) => element("small", { class: "problem" }, wrapping(problem))),
    ),
    cell("Last contact", seen_s_ago === null ? "never" : ago(seen_s_ago)),
    cell("Model", model ?? UNKNOWN),
    cell("Version", ...(version === null ? [UNKNOWN] : [element("code", { title: version }, version.slice(0, 8)), ...old])),
    cell("Plan", plan ? wrapping(passName(plan)) : UNKNOWN),
    cell("Link", link ? `${rounded(link.bandwidth_mbps)}\u00a0Mbit/s, ${ms(link.rtt_ms).replace(" ", "\u00a0")}` : UNKNOWN),
    cell("Calls", seen_s_ago === null ? UNKNOWN : calls.toLocaleString("en")),
    cell("Fallbacks", share(device.fallback_share)),
    cell("Redos", share(device.redo_share)),
    cell("Audited agreement", ...audits(device)),
    element("td", {}, ...(model ? [forgetButton(device)] : [])),
  );
}

function drawTrouble(devices) {
  const troubled = devices.filter(({ status, problems }) => status === "silent" || problems.length);
  const named = troubled.slice(0, NAMED).map(({ name, problems }) =>
    (problems.length ? `${name}: ${problems.join(" ")}` : `${name} is silent.`));
  const others = troubled.length - named.length, atLeast = troubled.length > maxRows ? "At least " : "";
  const more = others ? [`${atLeast}${counted(others, "other")} ${others > 1 ? "are" : "is"} in trouble too.`] : [];
  show($("trouble").firstElementChild, [...named, ...more].map((line) => element("li", {}, wrapping(line))));
  $("trouble").hidden = !troubled.length;
}

// The server has put those in trouble first.
export function drawDevices(devices) {
  $("show-all").hidden = devices.length <= maxRows;
  const more = devices.length > maxRows && `These are the first ${counted(maxRows, "device")}.`;
  say("devices-note", devices.length ? more : "No device has a token or a profile, and none has reported.");
  $("devices").hidden = !devices.length;
  show($("devices").querySelector("tbody"), devices.slice(0, maxRows).map(row));
  drawTrouble(devices);
}

// Deletes a device's profile and its last report once the user confirms it, and returns whether it did.
export async function forgetDevice(model, edge) {
  const question = `Delete the profile and the last report of ${edge} for ${model}? Only that device can send them again.`;
  if (!confirm(question)) return false;
  try {
    await request(`${modelPath(model)}/profiles/${encodeURIComponent(edge)}`, "DELETE");
    return true;
  } catch (error) {
    alert(`The device could not be forgotten. ${error.message}`);
    return false;
  }
}
