// The load on each rank's experts, for a mixture-of-experts model.

const UNEVEN = 1.5; // times the mean: the other ranks then wait for a third of the experts' time
const MOST_LABELS = 8;

// Each pipeline stage's ranks. Only they compare, since stages may differ in their layers.
function expertStages(instance, rates) {
  const ranks = instance.expert_load.map((_, rank) => ({
    rank,
    tokens: rates[`expert_tokens:${rank}`] ?? 0,
    reads: rates[`expert_reads:${rank}`] ?? 0,
  }));
  const width = ranks.length / instance.pp;
  return Array.from({ length: instance.pp }, (_, stage) => {
    const own = ranks.slice(stage * width, (stage + 1) * width);
    const mean = sum(own.map((each) => each.tokens)) / width;
    return own.map((each) => ({ ...each, share: mean ? each.tokens / mean : 0 }));
  });
}

const mostShare = (ranks) => Math.max(...ranks.map((each) => each.share));

// Without expert parallelism, a stage's ranks hold a part of every expert, and their loads are equal.
const hasExpertRanks = (instance) =>
  instance.expert_parallel && instance.expert_load.length > instance.pp;

function expertFacts(instance, rates) {
  if (!instance.expert_load.length) return [];
  const ranks = expertStages(instance, rates).flat();
  const [tokens, reads] = ["tokens", "reads"].map((name) => sum(ranks.map((each) => each[name])));
  const most = mostShare(ranks);
  return [
    ["Tokens per expert read", reads ? rate(tokens / reads) : NOTHING],
    hasExpertRanks(instance) && ["Busiest expert rank", most ? `${most.toFixed(2)} × mean` : NOTHING],
  ];
}

function expertBars(instance, rates) {
  if (!hasExpertRanks(instance)) return null;
  const stages = expertStages(instance, rates);
  const ranks = stages.flat();
  const top = Math.max(UNEVEN, mostShare(ranks));
  const describe = ({ rank, tokens }) => `rank ${rank}: ${rate(tokens)} tokens/s`;
  const bar = (each) => {
    const level = html("i", { class: each.share >= UNEVEN && "uneven" });
    level.style.height = `${(each.share / top) * 100}%`;
    const label = ranks.length <= MOST_LABELS && html("span", {}, each.rank);
    return html("div", { title: describe(each) }, html("div", { class: "track" }, level), label);
  };
  const label = `Load on each rank's experts. ${ranks.map(describe).join(", ")}`;
  const bars = html(
    "div",
    { class: ranks.length > MOST_LABELS ? "experts many" : "experts", role: "img", "aria-label": label },
    stages.map((own) => html("div", { class: "stage" }, own.map(bar))),
  );
  bars.style.setProperty("--mean", `${100 / top}%`);
  return bars;
}
