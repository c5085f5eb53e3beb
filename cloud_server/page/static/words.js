// Figures and plans as text.

export const rounded = (value) => (value >= 100 ? Math.round(value) : +value.toPrecision(3)).toLocaleString("en");
export const ms = (value) => `${rounded(value)} ms`;
export const bytes = (n) => (n >= 1e6 ? `${rounded(n / 1e6)} MB` : n >= 1e3 ? `${rounded(n / 1e3)} kB` : `${n} B`);
export const percent = (share, decimals = 1) => `${+(share * 100).toFixed(decimals)}%`;
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Rounded down, so that a figure just under a level never reads as the level.
export const agreement = (share) => `${Math.floor(share * 1e4 + 1e-6) / 100}%`;

export function ago(seconds) {
  const units = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
  const [unit, length] = units.find(([, length]) => seconds >= length) ?? units.at(-1);
  return `${counted(Math.floor(seconds / length), unit)} ago`;
}

// The codec of one pass, and the precision of each end that is not float32.
export function method(pass) {
  const lowered = ["device", "server"].filter((end) => pass[`${end}_precision`] !== "float32");
  const precisions = lowered.map((end) => `${pass[`${end}_precision`]} ${end}`);
  return [...(pass.cut === "output" ? [] : [pass.codec]), ...precisions];
}

export const passName = (pass) => [pass.cut, ...method(pass)].join(", ");

export function details(choice) {
  const size = choice.bytes_sent ? `${bytes(choice.bytes_sent)}${choice.redo ? " on average" : ""}` : "nothing sent";
  return [...method(choice), size, ...(choice.redo ? [`${percent(choice.redo_share)} redone`] : [])].join(", ");
}

export function howRedone(redo) {
  if (redo.on_server) return `on the server, in ${redo.server_precision}`;
  const ends = new Map([["input", "by sending the input"], ["output", "on the device"]]);
  return `${ends.get(redo.cut) ?? `by cutting at ${redo.cut}`} (${method(redo).join(", ") || "float32"})`;
}

export const shellWord = (word) => (/^[\w.:/@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
