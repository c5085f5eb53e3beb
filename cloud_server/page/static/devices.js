// The table of the devices that have reported, and the deletion of a profile.

import { $, element, say, show, wrapping } from "./dom.js";
import { json, modelPath, request } from "./server.js";
import { ago, ms, passName, percent, rounded } from "./words.js";

const MAX_ROWS = 100;
const UNKNOWN = "–";

// One more than is shown, to learn whether there are more.
export const loadDevices = () => json("devices", { limit: MAX_ROWS + 1 });

function audits(audited) {
  if (!audited) return [UNKNOWN];
  const { agreement, low, high, audits: count, drafting } = audited;
  const interval = element("span", { class: "note", title: `${count} audits` }, ` ${percent(low)} to ${percent(high)}`);
  const figures = agreement === null ? [UNKNOWN] : [percent(agreement), interval];
  return drafting ? figures : [...figures, element("mark", {}, "exact")];
}

function row(device, models) {
  const { name, model, version, current, plan, link, calls } = device;
  const cell = (...children) => element("td", {}, ...children);
  const share = (value) => cell(calls ? percent(value) : UNKNOWN);
  const label = `Delete the profile of ${name} for ${model}`;
  const button = element("button", { "data-model": model, "data-edge": name, "aria-label": label }, "Delete profile");
  const hasProfile = models.some((served) => served.name === model && served.edges.includes(name));
  return element(
    "tr", {},
    element("th", { scope: "row" }, wrapping(name)),
    cell(element("code", { title: version }, version.slice(0, 8)), ...(current ? [] : [element("mark", {}, "old")])),
    cell(ago(device.seen_s_ago)),
    cell(model),
    element("td", { class: "plan" }, wrapping(plan ? passName(plan) : UNKNOWN)),
    cell(link ? `${rounded(link.bandwidth_mbps)} Mbit/s, ${ms(link.rtt_ms)}` : UNKNOWN),
    cell(calls.toLocaleString("en")),
    share(device.fallback_share),
    share(device.redo_share),
    cell(...audits(device.audited)),
    cell(...(hasProfile ? [button] : [])),
  );
}

export function drawDevices(devices, models) {
  const more = devices.length > MAX_ROWS && `These are the ${MAX_ROWS} last heard from. GET /devices lists them all.`;
  say("devices-note", devices.length ? more : "No device has reported yet.");
  $("devices").hidden = !devices.length;
  const order = new Intl.Collator("en", { numeric: true }).compare;
  const shown = devices.slice(0, MAX_ROWS).sort((a, b) => order(a.name, b.name) || order(a.model, b.model));
  show($("devices").querySelector("tbody"), shown.map((device) => row(device, models)));
}

// Whether the profile was deleted.
export async function deleteProfile(model, edge) {
  if (!confirm(`Delete the profile of ${edge} for ${model}? Only that device can register it again.`)) return false;
  try {
    await request(`${modelPath(model)}/profiles/${encodeURIComponent(edge)}`, "DELETE");
    return true;
  } catch (error) {
    alert(`The profile could not be deleted. ${error.message}`);
    return false;
  }
}
