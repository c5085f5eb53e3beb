// The best plan beside its nearest rivals and both end cuts.

import { $, element, show, wrapping } from "./dom.js";
import { details } from "./words.js";

const RIVALS = 3;
const ENDS = new Map([["input", "input (all on the server)"], ["output", "output (all on the device)"]]);

function row(choice, objective, largest) {
  const parts = objective.parts(choice).map(([stage, amount]) => element("i", {
    class: stage,
    title: `${stage.replace("_", " ")}: ${objective.text(amount)}`,
    style: { width: `${(100 * amount) / largest}%` },
  }));
  const name = (ENDS.get(choice.cut) ?? choice.cut) + (choice.breaks ? `: ruled out by ${choice.breaks}` : "");
  return element(
    "div", { class: choice.breaks ? "barred" : "" },
    element("span", { class: "name" }, wrapping(name)),
    element("span", { class: "note" }, details(choice)),
    element("span", { class: "figure" }, objective.text(objective.figure(choice))),
    element("span", { class: "bar" }, ...parts),
  );
}

export function drawRanking({ plan }, objective) {
  const choices = [plan, ...plan.runners_up.filter((choice, rank) => rank < RIVALS || ENDS.has(choice.cut))];
  const largest = Math.max(...choices.map(objective.figure));
  show($("ranking"), choices.map((choice) => row(choice, objective, largest)));
  show($("legend"), objective.legend.map(([stage, label]) => element("span", { class: stage }, label)));
}
