// All that is drawn from the job's history: curves, costs, the timeline and the refusals.

const ROUNDS_SHOWN = 10;
const CURVES_SHOWN = 3;
const HEADLINE = ["accuracy", "mae", "loss"];
const DETAIL = /^(recall_|precision_|f1_|imbalance_ratio$)/; // too many, or too dull, for a chart
const SCORERS = { "": "held out", test_: "test", train_: "training", personal_: "personal" };

// Groups names such as `loss` and `test_loss` under their base name, the most telling group first.
function families(names, { details = false } = {}) {
  const known = new Set(names), bases = new Set([...known].map((name) => name.replace(/^(test|train|personal)_(?=.)/, "")));
  const others = [...bases].filter((base) => !HEADLINE.includes(base) && (details || !DETAIL.test(base)));
  return [...HEADLINE.filter((base) => bases.has(base)), ...others.sort()].map((base) => {
    const prefixes = Object.keys(SCORERS).filter((prefix) => known.has(prefix + base));
    return { base, members: prefixes.map((prefix) => ({ name: prefix + base, label: SCORERS[prefix] })) };
  });
}

const inOrder = (names) => families(names).flatMap(({ members }) => members.map(({ name }) => name));

// Gives the prefix `train_` to the metrics in `ofTraining`, since the page knows them by it.
const labelled = (metrics, ofTraining) => Object.fromEntries(
  Object.entries(metrics).map(([name, value]) => [ofTraining.has(name) ? `train_${name}` : name, value]),
);

class Rounds {
  constructor() {
    this.rows = [];
    this.metrics = new Map(); // a name's [round, value] points
    this.costs = { updates: [], refused: [], up: [], down: [], epsilon: [] };
    this.refusals = new Map();
    this.ofTraining = new Set(); // as the newest round with metrics has it
    this.gaps = []; // the first round of each stretch that the history lacks
    this.last = this.up = this.down = 0;
  }

  add(row) {
    if (row.round > this.last + 1) this.gaps.push(this.last + 1);
    if (Object.keys(row.metrics).length) this.ofTraining = new Set(row.of_training);
    row.metrics = labelled(row.metrics, this.ofTraining);
    this.rows.push(row);
    this.last = row.round;
    this.up += row.bytes_up;
    this.down += row.bytes_down;
    for (const [name, value] of Object.entries(row.metrics)) {
      if (!this.metrics.has(name)) this.metrics.set(name, []);
      this.metrics.get(name).push([row.round, value]);
    }
    const costs = { ...row, refused: refusedIn(row), up: row.bytes_up, down: row.bytes_down };
    for (const [name, points] of Object.entries(this.costs)) {
      if (name in costs) points.push([row.round, costs[name]]);
    }
    for (const [reason, number] of Object.entries(row.refused)) {
      this.refusals.set(reason, { total: number + (this.refusals.get(reason)?.total ?? 0), row });
    }
  }
}

const refusedIn = (row) => sum(Object.values(row.refused));
const firstTrigger = (row) => Math.min(row.first_trigger ?? 0, row.seconds);
const otherMetric = find("#other-metric");

function showHistory(feed) {
  const { rounds, final } = feed, all = families(rounds.metrics.keys());
  // With more metrics than charts, the last chart offers a choice.
  const rest = all.length > CURVES_SHOWN ? all.slice(CURVES_SHOWN - 1) : [];
  const other = offer(otherMetric, rest.map(({ base }) => [base, title(base)]));
  const curves = all.filter((family) => !rest.includes(family) || family.base === other).map(({ base, members }) => ({
    name: title(base),
    chooser: base === other && otherMetric,
    format: figure(base),
    kept: final?.round,
    series: members.map(({ name, label }) => ({ label, ...feed.series(name) })),
  }));
  const { updates, refused, up, down, epsilon } = rounds.costs;
  const cost = (name, format, smallest, ...series) => (
    { name, format, smallest, series: series.map((one) => ({ ...one, gaps: rounds.gaps })), fromZero: true }
  );
  const costs = [
    cost("Updates", whole, 1, { label: "counted", points: updates }, { label: "refused", points: refused, colour: "var(--red)" }),
    cost("Bytes", bytes, 1, { label: "from devices", points: up }, { label: "to devices", points: down }),
    cost("Privacy spent", short, 0, { label: "ε", points: epsilon, colour: "var(--violet)" }),
  ];
  showCharts(find("#curves"), curves, rounds.last);
  showCharts(find("#costs"), costs.filter(({ series }) => series[0].points.length), rounds.last);
  showTimeline(rounds.rows);
  showFigures(rounds.rows, +find("#figures").dataset.round);
  showRefusals(rounds);
}

function showCharts(parent, plots, lastRound) {
  const names = JSON.stringify(plots.map(({ name, chooser }) => (chooser ? null : name)));
  if (parent.names !== names) {
    Object.assign(parent, { names, charts: plots.map(({ name }) => new Chart(name)) });
    plots.forEach(({ chooser }, at) => chooser && parent.charts[at].heading.replaceChildren(chooser));
    parent.replaceChildren(...parent.charts.map(({ node }) => node));
  }
  plots.forEach((plot, at) => parent.charts[at].draw(plot, lastRound));
}

// The slider chooses the rounds. At its end it follows the newest.
function showTimeline(rows) {
  const slider = find("#earlier"), follows = slider.value === slider.max;
  slider.max = Math.max(rows.length - ROUNDS_SHOWN, 0);
  if (follows) slider.value = slider.max;
  slider.hidden = slider.max === "0";
  find("#rounds").hidden = !rows.length;
  const shown = rows.slice(+slider.value, +slider.value + ROUNDS_SHOWN).reverse();
  const longest = Math.max(...shown.map((row) => row.seconds)) || 1;
  // The keyboard's focus stays with its round, as newer ones push that down.
  const timeline = find("#timeline"), focused = timeline.contains(document.activeElement) && document.activeElement.value;
  fill(timeline, ...shown.map((row) => timelineRow(row, longest)));
  if (focused) ([...timeline.children].find(({ value }) => value === focused) ?? timeline.lastChild)?.focus({ preventScroll: true });
}

function timelineRow(row, longest) {
  const stretch = (seconds) => styled(element("div"), { width: `${(100 * seconds) / longest}%` });
  const first = firstTrigger(row), refused = refusedIn(row);
  const span = element("div", "span", stretch(first), element("i", "mark first"), stretch(row.seconds - first), element("i", "mark second"));
  const skipped = row.outcome === "skipped", timed = row.closed_by === "timer";
  const notes = [skipped ? "skipped" : count(row.updates, "update"), refused && `${whole(refused)} refused`, timed && "by timer"];
  const unbroken = notes.filter(Boolean).map((note) => note.replace(" ", "\u00a0"));
  const cells = [whole(row.round), span, duration(row.seconds), unbroken.join(", ")];
  const node = element("button", `round ${skipped ? "bad" : timed || refused ? "warn" : ""}`, ...cells.map((cell) => element("div", "", cell)));
  return Object.assign(node, { value: row.round });
}

// Of the round whose row was last pressed.
function showFigures(rows, round) {
  const node = find("#figures"), row = rows.find((row) => row.round === round);
  node.dataset.round = row ? round : "";
  if (!row) return fill(node);
  const names = inOrder(Object.keys(row.metrics));
  const lines = [
    `Round ${whole(round)}, ${row.outcome} at ${new Date(1000 * row.time).toLocaleString()}`,
    `Counter: ${whole(row.requests)} of ${count(row.thresholds.devices, "request")}. Timer: ${duration(row.thresholds.seconds)} allowed`,
    `First trigger after ${duration(firstTrigger(row))}, second after ${duration(row.seconds)}`,
    `${count(row.updates, "update")}, ${whole(row.scaled)} scaled down, merged by ${row.primary}`,
    names.map((name) => `${title(name)} ${figure(name)(row.metrics[name])}`).join(" · "),
  ];
  fill(node, ...lines.filter(Boolean).map((line) => element("p", "", line)));
}

function showRefusals({ rows, refusals }) {
  const lines = [...refusals].sort((a, b) => b[1].total - a[1].total).map(([reason, { total, row }]) => {
    const devices = Object.keys(row.faults).filter((id) => row.faults[id] === reason);
    const named = devices.slice(0, 3).join(", ") + (row.refused[reason] > 3 && devices.length ? ", …" : "");
    return [pill(reason, "bad"), whole(total), `round ${whole(row.round)}${named && `: ${named}`}`];
  });
  find("#refusals").hidden = !rows.length;
  fill(find("#refusals .scroll"), table(["Reason", "Updates", "Last in"], lines, "None in this job."));
}
