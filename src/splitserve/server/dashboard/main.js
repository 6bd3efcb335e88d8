// Polls the server while the page is in view: connecting -> (locked ->) live <-> paused or away.

const POLL_MS = 1000;
const PATIENCE_MS = 8000;

let latest = null;
let heardAt = null;
let isPaused = false;
let said = "";

// Only a change is written, since a screen reader speaks each one.
function say(level, sentence) {
  byId("verdict").dataset.level = level;
  if (sentence === said) return;
  said = sentence;
  const parts = sentence.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
  byId("sentence").replaceChildren(...parts);
}

function show(overview) {
  const { status, model_name: model } = overview;
  const backends = new Set(status.instances.map((instance) => instance.backend));
  document.title = `${model} · splitserve`;
  byId("model").textContent = model;
  const kv = status.kv_cache_dtype === "auto" ? [] : [`${status.kv_cache_dtype} KV`];
  byId("setup").textContent = [`${status.mode} mode`, status.dtype, ...kv, ...backends].join(" · ");
  byId("board").hidden = byId("pause").hidden = false;
  for (const part of [showFigures, showInstances, showLatency, showRequests, showPromptBox]) part(overview);
}

function askForKey() {
  latest = null;
  byId("board").hidden = byId("pause").hidden = true;
  byId("unlock").hidden = false;
  if (apiKey.value) say("fault", "That key was refused. Try again.");
  else say("idle", "This server needs its API key.");
  apiKey.save("");
  byId("key").focus();
}

async function refresh() {
  let trouble = null;
  try {
    const response = await call("dashboard.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) return askForKey();
    if (response.ok) [latest, heardAt] = [await response.json(), new Date()];
    else trouble = ["warning", `Waiting: ${await refusalOf(response)}.`];
  } catch {
    const since = heardAt ? ` These figures are from ${heardAt.toLocaleTimeString()}.` : "";
    trouble = ["fault", `The server is not answering; trying again.${since}`];
  }
  byId("board").classList.toggle("stale", trouble !== null);
  if (trouble) return say(...trouble);
  say(latest.bottleneck.level, latest.bottleneck.sentence);
  show(latest);
}

async function poll() {
  try {
    if (!document.hidden && !isPaused && byId("unlock").hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.save(byId("key").value.trim());
  byId("key").value = "";
  byId("unlock").hidden = true;
  say("idle", "Connecting…");
});

byId("pause").addEventListener("click", () => {
  isPaused = document.body.classList.toggle("paused");
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
});

addEventListener("resize", () => latest && show(latest));
apiKey.load();
poll();
