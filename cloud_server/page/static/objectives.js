// What the charts measure under each objective. `parts` splits a choice's figure among the stages.

import { ms, rounded } from "./words.js";

const STAGES = ["device", "encode", "upload", "round_trip", "queue", "server", "download"];

// In a stream these work at the same time, each on its own frame.
const PIPELINE = {
  device: ["device", "encode"], upload: ["upload"], server: ["queue", "server"], download: ["download"],
};

const joules = (energy) => `${rounded(energy)} J`;

function slowestStage({ predicted_ms }) {
  const time = (stage) => PIPELINE[stage].reduce((sum, part) => sum + predicted_ms[part], 0);
  return Object.keys(PIPELINE).reduce((slowest, stage) => (time(stage) > time(slowest) ? stage : slowest));
}

export const OBJECTIVES = {
  latency: {
    title: "Predicted time at every cut",
    legend: STAGES.map((stage) => [stage, stage.replace("_", " ")]),
    figure: (choice) => choice.predicted_ms.total,
    parts: (choice) => STAGES.map((stage) => [stage, choice.predicted_ms[stage]]),
    text: ms,
    tick: ms,
  },
  throughput: {
    title: "Predicted frames per second at every cut",
    legend: Object.keys(PIPELINE).map((stage) => [stage, `limited by the ${stage}`]),
    figure: (choice) => choice.frames_per_s,
    moreIsBetter: true,
    parts: (choice) => [[slowestStage(choice), choice.frames_per_s]],
    text: (rate) => `${rounded(rate)} frames/s`,
    tick: (rate) => `${rounded(rate)}/s`,
  },
  energy: {
    title: "The device's estimated energy at every cut",
    legend: [["device", "energy for one call"]],
    figure: (choice) => choice.estimated_energy_j,
    parts: (choice) => [["device", choice.estimated_energy_j]],
    text: joules,
    tick: joules,
  },
};
