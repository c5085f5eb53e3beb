// The controls, and the questions that they put to the server. The token is kept in memory only.

let token = "", link = null, pinned = "", model = null, view = null, asking = false, stale = false;

// Paths are relative, so that the page also works under a proxy's prefix.
async function get(path) {
  const response = await fetch(path, { headers: token ? { Authorization: `Bearer ${token}` } : {} }).catch(() => {
    throw new Error("The server does not answer. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({ message: `The server answered ${response.status}. Try again.` }));
  throw Object.assign(new Error(reply.message), { status: response.status });
}

const json = async (path) => (await get(path)).json();
const bandwidthMbps = () => +(10 ** $("bandwidth").value).toPrecision(4);
const offer = (id, names) => $(id).replaceChildren(...names.map((name) => new Option(name, name)));
const quoted = (word) => (/^[\w.:/@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function showLink() {
  $("bandwidth-text").textContent = `${rounded(bandwidthMbps())} Mbit/s`;
  $("rtt-text").textContent = `${$("rtt").value} ms`;
}

async function loadModel() {
  if (!$("model").length) offer("model", (await json("models")).map((summary) => summary.name));
  $("login").hidden = true;
  $("controls").hidden = false;
  while (model?.name !== $("model").value) {
    const path = `models/${encodeURIComponent($("model").value)}`;
    model = { ...(await json(path)), dag: await (await get(`${path}/files/dag`)).text() };
    offer("edge", model.edges);
    pinned = "";
  }
  const url = new URL(".", location).href.replace(/\/$/, "");
  $("command").textContent =
    `${token && "CUTLINE_TOKEN=... "}cutline profile --server ${quoted(url)} --model ${quoted(model.name)}`;
  $("empty").hidden = model.edges.length > 0;
}

async function loadPlan() {
  const question = {
    model: model.name, edge: $("edge").value, objective: $("objective").value, keep_input: $("keep").checked,
    ...(link ? { link } : { bandwidth_mbps: bandwidthMbps(), rtt_ms: $("rtt").value }),
    ...($("agreement").value && { min_agreement: $("agreement").value }),
  };
  const best = (more) => json(`partition/best?${new URLSearchParams({ ...question, ...more })}`);
  const plan = await best({ runners_up: 10000 });
  if (link && link === question.link) { // the server knows what a link's name stands for
    $("bandwidth").value = Math.log10(plan.link.bandwidth_mbps);
    $("rtt").value = plan.link.rtt_ms;
    showLink();
  }
  const allowed = new Set([plan, ...plan.runners_up].filter((choice) => !choice.breaks).map((choice) => choice.cut));
  if (!allowed.has(pinned)) pinned = "";
  const shown = pinned ? await best({ cut: pinned, runners_up: 0 }) : plan;
  return { plan, shown, allowed, model, graph: graphOf(shown, model.dag) };
}

function draw() {
  $("result").hidden = !view;
  if (!view) return;
  const { plan, shown, allowed, model, graph } = view;
  const action =
    plan.cut === "output" ? "Run everything on the device" : plan.cut === "input" ? "Send the input" : `Cut after ${plan.cut}`;
  const gain = plan.objective === "throughput" ? `${rounded(plan.frames_per_s)} frames/s` : ms(plan.predicted_ms.total);
  $("headline").textContent = `${action}${plan.redo ? ", as a draft" : ""}: ${gain}`;
  $("reason").textContent = plan.reason;
  const local = graph.states.filter((state) => state < 2).length - 1;
  $("inspected").textContent = `${summary(shown)}. The device runs ${local} of ${model.layers} layers.`;
  offer("cut", [...new Set([...model.cuts, plan.cut])].filter((cut) => allowed.has(cut)));
  $("cut").prepend(new Option("the best cut", ""));
  $("cut").value = pinned;
  drawRanking(plan);
  drawTimes(plan, shown, graph, inspect);
  drawGraph(graph);
  drawTrials(plan, shown, model.calibration);
}

// One question at a time: a dragged slider must not queue work on a server that is also serving.
async function update() {
  stale = true;
  if (asking) return;
  document.body.ariaBusy = asking = true;
  while (stale) {
    stale = false;
    let message = "";
    try {
      await loadModel();
      view = model.edges.length ? await loadPlan() : null;
    } catch (error) {
      view = null;
      $("login").hidden = error.status !== 401;
      message = error.status === 401 ? token && "That token is wrong. Give the server's CUTLINE_TOKEN." : error.message;
    }
    $("error").textContent = message;
    $("error").hidden = !message;
    draw();
  }
  document.body.ariaBusy = asking = false;
}

function inspect(cut) {
  pinned = cut;
  update();
}

$("controls").addEventListener("input", ({ target }) => {
  if (target.type === "range") link = null;
  showLink();
  update();
});
for (const button of $("links").children) {
  button.addEventListener("click", () => {
    link = button.textContent;
    update();
  });
}
$("cut").addEventListener("change", () => inspect($("cut").value));
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  update();
});
addEventListener("resize", draw);
showLink();
update();
