// An answer: a plan with its charts, or the reason why there is none.

import { drawAgreement } from "./agreement.js";
import { $, offer, say } from "./dom.js";
import { drawGraph } from "./graph.js";
import { OBJECTIVES } from "./objectives.js";
import { drawRanking } from "./ranking.js";
import { ROOT, token } from "./server.js";
import { drawTimes } from "./times.js";
import { counted, details, howRedone, percent, shellWord } from "./words.js";

function action({ cut }, model) {
  if (cut === "output") return "Run everything on the device";
  if (cut === "input") return "Send the input";
  return model.cuts.includes(cut) ? `Cut after ${cut}` : "Cut across branches";
}

function drawInspected({ view, model, plan, shown, cutRefusal }, figure) {
  const allowed = new Set([plan, ...plan.runners_up].filter((choice) => !choice.breaks).map((choice) => choice.cut));
  const cuts = new Set([...model.cuts.filter((cut) => allowed.has(cut)), ...allowed, view.cut].filter(Boolean));
  offer("cut", [["", "the best cut"], ...[...cuts].map((cut) => [cut, cut])], view.cut);
  say("cut-refusal", cutRefusal && `The best cut is shown in place of ${view.cut}. ${cutRefusal}`);
  const local = Object.values(shown.layer_states).filter((state) => state < 2).length - 1; // less the input
  const sends = shown.crossing.length
    ? `sends ${counted(shown.crossing.length, "tensor")}, shown with the size before encoding`
    : "sends nothing";
  say("inspected", [
    `${shown.cut}: ${figure(shown)}; ${details(shown)}.`,
    `${shown.redo ? "In the draft, the" : "The"} device runs ${local} of ${model.layers} layers and ${sends}.`,
    ...(shown.redo ? [`Then ${percent(shown.redo_share)} of calls are redone ${howRedone(shown.redo)}.`] : []),
  ].join(" "));
}

function drawPlan(answer) {
  const { model, plan } = answer, objective = OBJECTIVES[plan.objective];
  const figure = (choice) => objective.text(objective.figure(choice));
  say("headline", `${action(plan, model)}${plan.redo ? ", as a draft" : ""}: ${figure(plan)}`);
  say("reason", plan.reason);
  drawInspected(answer, figure);
  drawRanking(answer, objective);
  drawTimes(answer, objective);
  drawGraph(answer);
  drawAgreement(answer);
}

function drawUnmeasured(model, edge) {
  const replayed = model.engine === "replay";
  say("missing", `${edge ? `The device ${edge} has no` : "No device has a"} profile of ${model.name} yet`);
  say("command", [
    ...(token ? ["CUTLINE_TOKEN=..."] : []),
    `cutline profile --server ${shellWord(ROOT)} --model ${shellWord(model.name)}`,
    ...(edge ? [`--edge ${shellWord(edge)}`] : []),
    ...(replayed ? ["--source file.py:factory"] : []),
  ].join(" "));
  $("replayed").hidden = !replayed;
}

export function drawResult(answer, view) {
  $("result").hidden = !answer.plan;
  $("empty").hidden = !answer.unmeasured;
  say("refusal", answer.refusal);
  if (answer.plan) drawPlan(answer);
  if (answer.unmeasured) drawUnmeasured(answer.unmeasured, view.edge);
}
