// The headline figures, and two minutes of latency against each objective.

const CHART_SECONDS = 120;
const TARGET_ATTAINMENT = 0.9;

function showFigures({ window: recent, rates, status, requests_per_s: requestRate }) {
  const total = (name) => sum(Object.values(rates).map((each) => each[name] ?? 0));
  const isShort = recent.attainment !== null && recent.attainment < TARGET_ATTAINMENT;
  const figures = [
    ["Within objectives", percent(recent.attainment), isShort],
    ["Requests/s", rate(requestRate)],
    ["In flight", count(status.requests_in_flight)],
    ["Prompt tokens/s", rate(total("prompt_tokens_computed"))],
    ["Output tokens/s", rate(total("tokens_generated"))],
    ["Prefix hits", percent(recent.prefix_hits)],
  ];
  byId("figures").replaceChildren(
    ...figures.map(([name, value, missed]) =>
      html("div", {}, html("dt", {}, name), html("dd", { class: missed && "missed" }, value)),
    ),
  );
}

// `points` are [seconds ago, quantiles or null].
function showChart(name, points, recent, objective) {
  const box = byId(name);
  const [width, floor] = [box.clientWidth, box.clientHeight - 16];
  const peak = Math.max(0, ...points.map(([, quantiles]) => quantiles?.p90 ?? 0));
  const ceiling = Math.max(objective * 1.35, peak * 1.12) || 1;
  const y = (seconds) => (floor * (1 - seconds / ceiling)).toFixed(1);
  const line = (key) => {
    const steps = points.map(([ago, quantiles], index) => {
      if (!quantiles) return "";
      const at = `${(width * (1 - ago / CHART_SECONDS)).toFixed(1)},${y(quantiles[key])}`;
      return points[index - 1]?.[1] ? `L${at}` : `M${at}h0`;
    });
    return svg("path", { class: key, d: steps.join("") });
  };
  const label = `90th percentile ${duration(recent?.p90)}, objective ${duration(objective)}`;
  const hasPeakLabel = peak > objective * 1.6;
  box.replaceChildren(
    svg(
      "svg",
      { role: "img", "aria-label": recent ? label : "No requests in the last minute" },
      svg("line", { class: "axis", x2: width, y1: floor, y2: floor }),
      svg("line", { class: "objective", x2: width, y1: y(objective), y2: y(objective) }),
      svg("text", { y: floor + 14 }, "2 min ago"),
      svg("text", { x: width, y: floor + 14, "text-anchor": "end" }, "now"),
      line("p50"),
      line("p90"),
      svg("text", { y: y(objective) - 5 }, `objective ${duration(objective)}`),
      hasPeakLabel && svg("text", { y: y(peak) }, `peak ${duration(peak)}`),
    ),
  );
  byId(`${name}-note`).replaceChildren(
    ...["p50", "p90"].map((key) => {
      const value = html("span", { class: recent?.[key] > objective && "missed" }, duration(recent?.[key]));
      return html("span", { class: key }, html("i", {}), `${key} `, value);
    }),
  );
}

function showLatency({ now, history, window: recent, ttft_slo, tpot_slo }) {
  const shown = history.filter(([at]) => now - at <= CHART_SECONDS);
  showChart("ttft", shown.map(([at, ttft]) => [now - at, ttft]), recent.ttft, ttft_slo);
  showChart("tpot", shown.map(([at, , tpot]) => [now - at, tpot]), recent.tpot, tpot_slo);
}
