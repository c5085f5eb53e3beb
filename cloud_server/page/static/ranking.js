// The best plan beside its nearest rivals and both end cuts.

import { $, element, say, show, wrapping } from "./dom.js";
import { details } from "./words.js";

const RIVALS = 3;
const SLOW_TAIL = "The plan in bold is chosen over a lower mean, because fewer of its calls wait for a slow redo.";
const ENDS = new Map([["input", "input (all on the server)"], ["output", "output (all on the device)"]]);

function row(choice, isChosen, objective, largest) {
  const parts = objective.parts(choice).map(([stage, amount]) => element("i", {
    class: stage,
    title: `${stage.replace("_", " ")}: ${objective.text(amount)}`,
    style: { width: `${(100 * amount) / largest}%` },
  }));
  const name = (ENDS.get(choice.cut) ?? choice.cut) + (choice.breaks ? `: ruled out by ${choice.breaks}` : "");
  return element(
    "div", { class: choice.breaks ? "barred" : isChosen ? "chosen" : "" },
    element("span", { class: "name" }, wrapping(name)),
    element("span", { class: "note" }, details(choice)),
    element("span", { class: "figure" }, objective.text(objective.figure(choice))),
    element("span", { class: "bar" }, ...parts),
  );
}

export function drawRanking({ plan }, objective) {
  const cost = (choice) => objective.figure(choice) * (objective.moreIsBetter ? -1 : 1);
  const ranked = [plan, ...plan.runners_up].sort((a, b) => !!a.breaks - !!b.breaks || cost(a) - cost(b));
  const choices = ranked.filter((choice, rank) => rank <= RIVALS || choice === plan || ENDS.has(choice.cut));
  say("ranking-note", plan.objective === "latency" && ranked[0] !== plan && SLOW_TAIL);
  const largest = Math.max(...choices.map(objective.figure));
  show($("ranking"), choices.map((choice) => row(choice, choice === plan, objective, largest)));
  show($("legend"), objective.legend.map(([stage, label]) => element("span", { class: stage }, label)));
}
