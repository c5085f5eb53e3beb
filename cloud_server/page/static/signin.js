// The form that asks for the operator's token.

import { $, say } from "./dom.js";
import { setToken, token } from "./server.js";

const NO_OPERATOR = "This server admits only its devices, because it has no operator's token. "
  + "Start it again with CUTLINE_TOKEN set to a secret of your own, and then reload this page.";

function complaint({ status, onlyDevices }) {
  if (onlyDevices) return NO_OPERATOR;
  if (status === 403) return "That token is a device's. Give the operator's, which is the server's CUTLINE_TOKEN.";
  return token ? "That token is wrong. Give the server's CUTLINE_TOKEN." : "";
}

// Shows the form after a request that failed for its token, and hides it after one that succeeded.
export function showSignIn(failure) {
  $("login").hidden = !failure;
  for (const part of $("login").querySelectorAll("label, button")) part.hidden = Boolean(failure?.onlyDevices);
  say("refused", failure && complaint(failure));
  if (failure) $("token").focus();
}

export function onSignIn(retry) {
  $("login").addEventListener("submit", (event) => {
    event.preventDefault();
    setToken($("token").value.trim());
    $("login").reset();
    retry();
  });
}
