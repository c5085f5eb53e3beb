// Holds the view, and keeps the page in step with it and with the server.

import { readView, writeView } from "./address.js";
import { answer, forgetAnswers } from "./answers.js";
import { drawControls, watchControls } from "./controls.js";
import { drawDevices, forgetDevice, loadDevices, showEveryDevice } from "./devices.js";
import { $, onClick, say } from "./dom.js";
import { drawResult } from "./result.js";
import { json, setToken, token } from "./server.js";
import { onSignIn, showSignIn } from "./signin.js";

const POLL_MS = 2000;
const LATE_MS = 5000;
const USUAL_POWER_W = "5";

let view = readView(), models = [];
let drawn = { answer: {}, view: null };
let refused = false; // the last attempt failed for its token
let asking = false, askAgain = false, nextPoll = null;

// `trouble` stays until the server answers again.
function showState(trouble) {
  if (trouble !== undefined) say("error", trouble && `${trouble} The page keeps trying.`);
  const waiting = drawn.view !== view && $("login").hidden;
  $("waiting").hidden = !waiting || !$("error").hidden;
  $("answers").ariaBusy = waiting || !$("error").hidden;
}

// `failure` is that of a request whose token was refused, or null once the server has taken it.
function showLocked(failure) {
  showSignIn(failure);
  $("controls").hidden = $("answers").hidden = Boolean(failure);
  $("logout").hidden = Boolean(failure) || !token;
  if (failure) $("trouble").hidden = true;
}

// The first model and the newest device go into the address, so that a later arrival does not take their place.
function completeView() {
  const model = view.model || (models[0]?.name ?? "");
  const edge = view.edge || (models.find((served) => served.name === model)?.edges[0] ?? "");
  const power_w = view.power_w || (view.objective === "energy" ? USUAL_POWER_W : "");
  if (model === view.model && edge === view.edge && power_w === view.power_w) return;
  view = { ...view, model, edge, power_w };
  writeView(view, true);
}

async function load() {
  let devices;
  [models, devices] = await Promise.all([json("models"), loadDevices()]);
  completeView();
  showLocked(null);
  showState();
  drawControls(view, models);
  drawDevices(devices);
  const asked = view, given = await answer(asked, models);
  if (given !== drawn.answer) drawResult(given, asked);
  drawn = { answer: given, view: asked };
}

async function attempt() {
  const late = setTimeout(() => showState("The server does not answer."), LATE_MS);
  refused = false;
  try {
    await load();
    showState("");
  } catch (error) {
    forgetAnswers();
    refused = Boolean(error.locked);
    if (refused) showLocked(error);
    showState(refused ? "" : error.message);
  } finally {
    clearTimeout(late);
  }
}

// One question at a time: a dragged slider must not queue work on a server that is also serving.
async function refresh() {
  askAgain = true;
  if (asking) return;
  asking = true;
  clearTimeout(nextPoll);
  while (askAgain) {
    askAgain = false;
    await attempt();
  }
  asking = false;
  nextPoll = setTimeout(poll, POLL_MS);
}

// Sending a refused token again would only fill the server's log.
function poll() {
  if (!document.hidden && !refused) refresh();
}

function preview(changes) {
  view = { ...view, ...changes };
  drawControls(view, models);
  showState();
  refresh();
}

function choose(changes, amends = false) {
  preview(changes);
  writeView(view, amends);
}

async function forget({ model, edge }) {
  if (!(await forgetDevice(model, edge))) return;
  choose(model === view.model && edge === view.edge ? { edge: "" } : {});
}

watchControls(choose, preview);
onSignIn(refresh);
onClick("devices", "button", forget);
$("forget").addEventListener("click", () => forget(view));
$("show-all").addEventListener("click", () => {
  showEveryDevice();
  refresh();
});
$("logout").addEventListener("click", () => {
  setToken("");
  location.reload();
});
addEventListener("popstate", () => preview(readView()));
addEventListener("resize", () => drawn.answer.plan && drawResult(drawn.answer, drawn.view));
document.addEventListener("visibilitychange", poll);
showState();
refresh();
