// The inspected plan and the calibrated passes: a named dot for each, against the chosen level.

import { $, element, say, show, wrapping } from "./dom.js";
import { agreement, bytes, passName, percent } from "./words.js";

const LOWEST = 0.8, HIGHEST = 0.999, TICKS = [0.9, 0.99];
const MAX_ROWS = 200;

// The scale is logarithmic in the share of misses, or every level worth choosing would lie at its very end.
function position(share) {
  const nines = (value) => -Math.log10(1 - Math.min(Math.max(value, LOWEST), HIGHEST));
  return (100 * (nines(share) - nines(LOWEST))) / (nines(HIGHEST) - nines(LOWEST));
}

const at = (share, kind, ...children) =>
  element("i", { class: kind, style: { left: `${position(share)}%` } }, ...children);

function row({ name, size, sure, expected, inspected }, level) {
  const reach = at(sure, "reach");
  reach.style.width = `${Math.max(position(expected) - position(sure), 0)}%`;
  const verdict = sure >= (level ?? 1) ? "meets" : "misses";
  const figures = `${size}; sure of ${agreement(sure)}, expects ${percent(expected, 2)}`;
  return element(
    "div", { class: `${verdict}${inspected ? " inspected" : ""}` },
    element("span", {}, wrapping(name), element("small", {}, figures)),
    element("span", { class: "track" }, reach, at(sure, "dot"), ...(level ? [at(level, "level")] : [])),
  );
}

function axis(level) {
  const ticks = TICKS.filter((tick) => !level || Math.abs(position(tick) - position(level)) > 25);
  const labels = ticks.map((tick) => at(tick, "tick", agreement(tick)));
  if (level) labels.push(at(level, "tick chosen", agreement(level)));
  return element("div", { class: "axis" }, element("span", {}), element("span", { class: "track" }, ...labels));
}

// Those at the inspected cut come first, and then the surest.
function trialsOf(calibration, inspectedCut, lossless) {
  // A calibration has only the raw size for a lossless pass.
  const packed = (cut, raw) => (lossless.has(cut) ? bytes(lossless.get(cut)) : `at most ${bytes(raw)}`);
  const elsewhere = (trial) => trial.cut !== inspectedCut;
  return calibration.trials
    .filter((trial) => trial.low >= LOWEST)
    .sort((a, b) => elsewhere(a) - elsewhere(b) || b.low - a.low || a.sent_bytes - b.sent_bytes)
    .map(({ cut, codec, precisions: [device_precision, server_precision], sent_bytes, low, agreement }) => ({
      name: passName({ cut, codec: codec === "raw" ? "lossless" : codec, device_precision, server_precision }),
      size: codec === "raw" ? packed(cut, sent_bytes) : bytes(sent_bytes), sure: low, expected: agreement,
    }));
}

function caption({ samples }, level, count) {
  return [
    `Each dot is the agreement that ${samples} samples make sure of, which is what the planner tests.`,
    "Its tail reaches the expected agreement.",
    level
      ? `A hollow dot misses the line at ${agreement(level)}, so it can serve only as a draft.`
      : "Choose an agreement to let the planner use these.",
    `Passes under ${agreement(LOWEST)} are left out${count > MAX_ROWS ? `, as are ${count - MAX_ROWS} more` : ""}.`,
  ].join(" ");
}

export function drawAgreement({ view, model: { calibration }, shown, lossless }) {
  $("trials").hidden = !calibration;
  if (!calibration) {
    const command = "cutline calibrate DIR SAMPLES";
    say("calibration", `Only exact plans are known. To add int8 and lossy codecs, run this on the server: ${command}`);
    return;
  }
  const level = +view.min_agreement || null, trials = trialsOf(calibration, shown.cut, lossless);
  const inspected = {
    name: `This plan: ${passName(shown)}${shown.redo ? ", with its redos" : ""}`,
    size: bytes(shown.bytes_sent), sure: shown.sure_agreement, expected: shown.agreement ?? 0, inspected: true,
  };
  say("calibration", caption(calibration, level, trials.length));
  show($("trials"), [axis(level), ...[inspected, ...trials.slice(0, MAX_ROWS)].map((one) => row(one, level))]);
}
