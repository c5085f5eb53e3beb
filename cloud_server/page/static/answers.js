// The server's answer to a view. A model and a plan are fetched again only when they may have changed.

import { Failure, json, modelPath, request } from "./server.js";

// A device that is measured again and the server's queue change a plan, and GET /models shows neither.
const PLAN_LIFE_MS = 15_000;
const EVERY_CUT = 10_000;

// Remembers the last result of `load`, for as long as its arguments stay equal.
function remembered(load, lifeMs = Infinity) {
  let last = null;
  const recall = async (...values) => {
    const key = JSON.stringify(values);
    if (last?.key !== key || performance.now() - last.at > lifeMs) {
      last = { key, result: await load(...values), at: performance.now() };
    }
    return last.result;
  };
  return Object.assign(recall, { forget: () => (last = null) });
}

// `nodes` are in the stored order, each with the names of those that it feeds.
const modelOf = remembered(async ({ name }) => {
  const [info, dag] = await Promise.all([json(modelPath(name)), request(`${modelPath(name)}/files/dag`)]);
  const lines = dag.trim().split("\n").map((line) => line.trim().split(" ").map(decodeURIComponent));
  return { ...info, nodes: lines.map(([name, ...users]) => ({ name, users })) };
});

async function best(question) {
  try {
    return { plan: await json("partition/best", Object.entries(question).filter(([, value]) => value !== "")) };
  } catch (error) {
    if (error.refusal) return { refusal: error.message };
    throw error;
  }
}

// The smallest lossless message at each cut, which is what the planner picks for a very slow link.
const losslessOf = remembered(async (model, edge) => {
  const { plan } = await best({ model, edge, bandwidth_mbps: 0.001, rtt_ms: 0, runners_up: EVERY_CUT });
  return new Map((plan ? [plan, ...plan.runners_up] : []).map((choice) => [choice.cut, choice.bytes_sent]));
});

// `plan` is the best of all, and `shown` the inspected one. A refusal may stand in place of either.
const answerOf = remembered(async (view, summary) => {
  const model = await modelOf({ ...summary, edges: null });
  const { plan, refusal } = await best({ ...view, cut: "", runners_up: EVERY_CUT });
  if (!plan) return { refusal };
  const pinned = view.cut ? await best({ ...view, runners_up: 0 }) : {};
  // Pinning a cut also limits a draft's redo, so a cut that has a column keeps that column's plan.
  const column = [plan, ...plan.runners_up].find((choice) => choice.cut === pinned.plan?.cut && !choice.breaks);
  const shown = { ...(pinned.plan ?? plan), ...column };
  const lossless = model.calibration && await losslessOf(view.model, view.edge, model.manifest_sha256);
  const layers = model.nodes.filter((node) => Object.hasOwn(shown.layer_states, node.name));
  if (layers.length !== Object.keys(shown.layer_states).length) throw new Failure("The model has just changed.");
  return { view, model, layers, plan, shown, lossless, cutRefusal: pinned.refusal };
}, PLAN_LIFE_MS);

export async function answer(view, models) {
  const summary = models.find((model) => model.name === view.model);
  if (!models.length) return { refusal: "The server has no models yet." };
  if (!summary) return { refusal: `The server has no model ${view.model}. Choose another one.` };
  return summary.edges.includes(view.edge) ? answerOf(view, summary) : { unmeasured: summary };
}

// A server that was away may have come back with other costs.
export function forgetAnswers() {
  modelOf.forget();
  answerOf.forget();
}
