// The view: all that the user has chosen. It is kept in the address, under the names that /partition/best uses.

const DEFAULTS = {
  model: "", edge: "", objective: "latency", min_agreement: "", keep_input: "false",
  bandwidth_mbps: "5.85", rtt_ms: "50", slowdown: "1", server_speedup: "1", cut: "", power_w: "",
};

export function readView() {
  const query = new URLSearchParams(location.search);
  const view = Object.fromEntries(Object.entries(DEFAULTS).map(([key, value]) => [key, query.get(key) || value]));
  if (/^(1|t|true|y|yes|on)$/i.test(view.keep_input)) view.keep_input = "true"; // as the server reads it
  return view;
}

// Back returns to the view before this one, unless this one `amends` it.
export function writeView(view, amends) {
  const address = new URL(location);
  address.search = new URLSearchParams(Object.entries(view).filter(([key, value]) => value !== DEFAULTS[key]));
  if (address.href !== location.href) history[amends ? "replaceState" : "pushState"](null, "", address);
}
