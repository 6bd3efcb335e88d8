// Recent requests, each as a timeline of its phases, all on one scale.

const MOST_ROWS = 12;
const PHASES = {
  intake: "intake",
  queue: "queue",
  prefill: "prefill",
  hold: "wait for decode",
  transfer: "transfer",
  decode: "decode",
};
const OUTCOME_TAGS = { running: "running", abort: "cancelled", error: "failed" };

const wholeTime = (record) => sum(Object.values(record.spans));

function requestRow(record, longest, objectives) {
  const phases = Object.keys(PHASES).filter((phase) => record.spans[phase] > 0);
  const words = phases.map((phase) => `${PHASES[phase]} ${duration(record.spans[phase])}`).join(", ");
  const route = [...new Set([record.prefill_instance, record.decode_instance])].filter(Boolean);
  const tag = OUTCOME_TAGS[record.outcome];
  // A transfer is drawn however brief it was: it shows that the request changed instances.
  const bars = phases
    .filter((phase) => phase === "transfer" || record.spans[phase] > longest / 500)
    .map((phase) => html("i", { class: phase, width: `${(record.spans[phase] / longest) * 100}%` }));
  const timing = (seconds, objective) =>
    html("td", { class: `number ${seconds > objective ? "missed" : ""}` }, duration(seconds));
  return html(
    "tr",
    { class: record.outcome },
    html("td", { class: "id", title: record.request_id }, record.request_id),
    html("td", { class: "number tokens" }, `${count(record.prompt_tokens)} + ${count(record.output_tokens)}`),
    html(
      "td",
      { class: "time", title: [route.join(" → "), words].filter(Boolean).join("\n") },
      html(
        "div",
        { class: "timeline", role: "img", "aria-label": tag ? `${tag}: ${words}` : words },
        bars,
        tag && html("span", { class: record.outcome === "error" ? "failure" : "note" }, tag),
      ),
    ),
    timing(record.ttft, objectives.ttft_slo),
    timing(record.tpot, objectives.tpot_slo),
  );
}

function showRequests({ running, ended, ttft_slo, tpot_slo }) {
  const objectives = { ttft_slo, tpot_slo };
  const records = [...running.toReversed(), ...ended].slice(0, MOST_ROWS);
  // A row with a tag leaves room for it.
  const room = (record) => wholeTime(record) * (record.outcome in OUTCOME_TAGS ? 1.25 : 1);
  const longest = Math.max(0.001, ...records.map(room));
  byId("request-rows").replaceChildren(...records.map((record) => requestRow(record, longest, objectives)));
  byId("scale").textContent = duration(longest);
  byId("request-table").hidden = records.length === 0;
  byId("no-requests").hidden = records.length > 0;
}

byId("phases").append(
  ...Object.entries(PHASES).map(([phase, name]) => html("span", { class: phase }, html("i", {}), name)),
);
