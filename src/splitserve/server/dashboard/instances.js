// The instances by role, and the KV that flows from prefill to decode.

const MOST_CARDS = 3; // of one role; more become small tiles
const ROLE_NAMES = { prefill: "Prefill", decode: "Decode", both: "Prefill and decode" };

const TIER_NAMES = { ram: "RAM", disk: "Disk", mooncake: "Mooncake" };

const isUp = (instance) => ["ready", "draining"].includes(instance.state);
const kvUse = (instance) => instance.kv_blocks_in_use / (instance.kv_blocks_total || 1);
const kvMeter = (instance) =>
  html("div", { class: "meter" }, html("i", { width: `${kvUse(instance) * 100}%` }));

function instanceFacts(instance, rates) {
  const { role, running, waiting, importing, leased, swapped, restarts, tokens_drafted: drafted } = instance;
  return [
    ["KV in use", percent(kvUse(instance))],
    ["Running", count(running)],
    ["Waiting", count(waiting + importing)],
    (role === "prefill" || leased > 0) && ["Held for decode", count(leased)],
    role === "decode" && ["KV arriving", `${size(rates.handoff_bytes ?? 0)}/s`],
    swapped > 0 && ["Swapped out", count(swapped)],
    (role !== "decode" || rates.prompt_tokens_computed > 0) &&
      ["Prompt tokens/s", rate(rates.prompt_tokens_computed ?? 0)],
    role !== "prefill" && ["Output tokens/s", rate(rates.tokens_generated ?? 0)],
    drafted > 0 && ["Drafted tokens/s", rate(rates.tokens_drafted ?? 0)],
    drafted > 0 && ["Drafts accepted", percent(instance.tokens_accepted / drafted)],
    restarts > 0 && ["Restarts", count(restarts)],
    ...tierFacts(instance, rates),
    ...expertFacts(instance, rates),
  ].filter(Boolean);
}

function tierFacts(instance, rates) {
  return Object.entries(instance.kv_store).flatMap(([tier, stats]) => {
    const name = TIER_NAMES[tier];
    const [read, written] = ["read_bytes", "written_bytes"].map((key) => size(rates[`${tier}:${key}`] ?? 0));
    const failures = stats.errors + stats.timeouts;
    return [
      [`${name} hits`, plural(stats.hit_tokens, "token")],
      stats.used_bytes > 0 && [`${name} holds`, size(stats.used_bytes)],
      [`${name} reads`, `${read}/s`],
      [`${name} writes`, `${written}/s`],
      stats.is_backing_off && [name, "paused"],
      failures > 0 && [`${name} failures`, count(failures)],
    ];
  });
}

function layoutName({ tp, pp, dp, expert_parallel: hasEp }) {
  if (dp === 1 && !hasEp) return tp * pp > 1 ? `TP ${tp} × PP ${pp}` : "";
  const sizes = Object.entries({ DP: dp, TP: tp, PP: pp }).filter(([, value]) => value > 1);
  const parts = [sizes.map((each) => each.join(" ")).join(" × "), hasEp && dp * tp > 1 && `EP ${dp * tp}`];
  return parts.filter(Boolean).join(" · ");
}

function instanceCard(instance, rates) {
  const facts = instanceFacts(instance, rates);
  const tag = instance.state === "ready" ? layoutName(instance) : instance.state;
  return [
    html("div", { class: "head" }, html("b", {}, instance.id), html("span", { class: "note" }, tag)),
    kvMeter(instance),
    isUp(instance)
      ? html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]))
      : instance.error && html("p", { class: "failure" }, instance.error.slice(0, 240)),
    isUp(instance) && expertBars(instance, rates),
    // Brief waits are normal, and a line that came and went would shake the page.
    isUp(instance) && instance.waiting_for && Object.keys(rates).length === 0 &&
      html("p", { class: "note" }, `Waiting for ${instance.waiting_for}`),
  ];
}

function instanceTile(instance) {
  const load = `${instance.running} + ${instance.waiting + instance.importing}`;
  return [
    html("b", {}, instance.id),
    instance.state === "ready"
      ? html("span", { class: "note" }, load)
      : html("span", { class: instance.state === "failed" ? "failure" : "note" }, instance.state),
    kvMeter(instance),
  ];
}

function roleGroup(role, instances, allRates, isDense) {
  const items = instances.map((instance) => {
    const rates = allRates[instance.id] ?? {};
    const facts = instanceFacts(instance, rates).map((fact) => fact.join(": "));
    const sends = role !== "decode" && (rates.prompt_tokens_computed || rates.prompt_tokens_cached);
    return html(
      "li",
      {
        class: `instance ${instance.state}`,
        title: isDense && [instance.id, ...(isUp(instance) ? facts : [instance.error ?? ""])].join("\n"),
        "data-moving": isUp(instance) && Boolean(sends || rates.handoff_bytes),
      },
      isDense ? instanceTile(instance) : instanceCard(instance, rates),
    );
  });
  const title = ROLE_NAMES[role] + (instances.length > 1 ? ` × ${instances.length}` : "");
  return html("div", { class: `${role} ${isDense ? "dense" : ""}` }, html("h3", {}, title), html("ul", {}, items));
}

function hub(handoffs, bytesPerSecond) {
  return html(
    "div",
    { class: "hub" },
    html("span", { class: "note" }, handoffs.transport === "none" ? "KV" : `KV over ${handoffs.transport}`),
    html("b", {}, `${size(bytesPerSecond)}/s`),
    html("span", { class: "note" }, plural(handoffs.completed, "hand-off")),
    handoffs.failed > 0 && html("span", { class: "note failure" }, `${count(handoffs.failed)} failed`),
  );
}

// Drawn once the boxes have their places: side by side, or stacked if they lack room.
function drawLinks(pair, isFlowing) {
  const [senders, middle, receivers] = pair.children;
  const origin = pair.getBoundingClientRect();
  const isStacked = senders.offsetLeft === receivers.offsetLeft;
  const ends = (group) =>
    isStacked ? [group.querySelector("ul")] : [...group.querySelectorAll("li")];
  const link = (from, to, end) => {
    const [a, b] = [from, to].map((node) => node.getBoundingClientRect());
    const [y1, y2] = [a, b].map((box) => box.top + box.height / 2 - origin.top);
    const [x1, x2] = [a.right - origin.left + 3, b.left - origin.left - 3];
    const d = isStacked
      ? `M${origin.width / 2},${a.bottom - origin.top + 4}V${b.top - origin.top - 3}`
      : `M${x1},${y1}C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;
    const moves = isFlowing && end.matches("[data-moving], :has([data-moving])");
    return svg("path", { d, class: moves && "flowing" });
  };
  pair.append(
    svg(
      "svg",
      { "aria-hidden": "true" },
      ends(senders).map((end) => link(end, middle, end)),
      ends(receivers).map((end) => link(middle, end, end)),
    ),
  );
}

function showInstances({ status, rates }) {
  const byRole = { prefill: [], decode: [], both: [] };
  for (const instance of status.instances) byRole[instance.role].push(instance);
  const isDense = Object.values(byRole).some((group) => group.length > MOST_CARDS);
  const group = (role) => byRole[role].length > 0 && roleGroup(role, byRole[role], rates, isDense);
  const flow = sum(Object.values(rates).map((each) => each.handoff_bytes ?? 0));
  const transfers = hub(status.handoffs, flow);
  const mayHandOff = status.mode !== "colocated" && status.instances.length > 1;
  let pair = null;
  let parts;
  if (byRole.prefill.length > 0 && byRole.decode.length > 0) {
    pair = html("div", { class: isDense ? "pair stacked" : "pair" }, group("prefill"), transfers, group("decode"));
    parts = [pair, group("both")];
  } else if (mayHandOff && status.instances.length === 2) {
    // Either may hand off to the other, and the dots run the way that more KV does.
    const [left, right] = status.instances.map((each) => roleGroup(each.role, [each], rates, false));
    const [toLeft, toRight] = status.instances.map((each) => rates[each.id]?.handoff_bytes ?? 0);
    pair = html("div", { class: toLeft > toRight ? "pair backward" : "pair" }, left, transfers, right);
    parts = [pair];
  } else {
    parts = [group("prefill"), group("decode"), group("both"), mayHandOff && transfers];
  }
  if (!status.instances.length) parts.push(html("p", { class: "empty" }, "No instance has joined yet."));
  byId("fleet").replaceChildren(...parts.filter(Boolean));
  if (pair) drawLinks(pair, flow > 0);

  const ready = status.instances.filter((instance) => instance.state === "ready").length;
  byId("instances-note").textContent = [
    isDense && "running + waiting, and KV in use",
    status.failovers > 0 && plural(status.failovers, "fail-over"),
    `${ready} of ${status.instances.length} ready`,
  ].filter(Boolean).join(" · ");
}
