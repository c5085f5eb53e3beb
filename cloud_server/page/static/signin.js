// The form that asks for the server's token.

import { $, say } from "./dom.js";
import { setToken, token } from "./server.js";

export function showSignIn(locked) {
  $("login").hidden = !locked;
  say("refused", locked && token ? "That token is wrong. Give the server's CUTLINE_TOKEN." : "");
  if (locked) $("token").focus();
}

export function onSignIn(retry) {
  $("login").addEventListener("submit", (event) => {
    event.preventDefault();
    setToken($("token").value.trim());
    $("login").reset();
    retry();
  });
}
