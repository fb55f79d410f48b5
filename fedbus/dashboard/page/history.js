// All that is drawn from the job's history: curves, costs, the timeline and the refusals.

const ROUNDS_SHOWN = 10;
const CURVES_SHOWN = 3;
const HEADLINE = ["accuracy", "mae", "loss"];
const DETAIL = /^(recall_|precision_|f1_|imbalance_ratio$)/; // too many, or too dull, for a chart
const SCORERS = { "": "held out", test_: "test", train_: "training" };

class Rounds {
  constructor() {
    this.rows = [];
    this.metrics = new Map(); // a name's [round, value] points
    this.costs = { updates: [], refused: [], up: [], down: [], epsilon: [] };
    this.refusals = new Map();
    this.up = this.down = 0;
  }

  add(row) {
    this.rows.push(row);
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

  // The metrics most worth a chart, each with the names that it has for its scorers.
  families() {
    const bases = new Set([...this.metrics.keys()].map((name) => name.replace(/^(test|train)_(?=.)/, "")));
    const others = [...bases].filter((base) => !HEADLINE.includes(base) && !DETAIL.test(base));
    return [...HEADLINE.filter((base) => bases.has(base)), ...others.sort()].slice(0, CURVES_SHOWN).map((base) => {
      const prefixes = Object.keys(SCORERS).filter((prefix) => this.metrics.has(prefix + base));
      return { base, members: prefixes.map((prefix) => ({ name: prefix + base, label: SCORERS[prefix] })) };
    });
  }
}

const refusedIn = (row) => Object.values(row.refused).reduce((sum, number) => sum + number, 0);

function showHistory(rounds) {
  const curves = rounds.families().map(({ base, members }) => ({
    name: title(base),
    format: figure(base),
    series: members.map(({ name, label }) => ({ label, points: rounds.metrics.get(name) })),
  }));
  const { updates, refused, up, down, epsilon } = rounds.costs;
  const cost = (name, format, smallest, ...series) => ({ name, format, smallest, series, fromZero: true });
  const costs = [
    cost("Updates", whole, 1, { label: "counted", points: updates }, { label: "refused", points: refused, colour: "var(--red)" }),
    cost("Bytes", bytes, 1, { label: "from devices", points: up }, { label: "to devices", points: down }),
    cost("Privacy spent", short, 0, { label: "ε", points: epsilon, colour: "var(--violet)" }),
  ];
  const lastRound = rounds.rows.at(-1)?.round;
  showCharts(find("#curves"), curves, lastRound);
  showCharts(find("#costs"), costs.filter(({ series }) => series[0].points.length), lastRound);
  showTimeline(rounds.rows);
  showRefusals(rounds);
}

function showCharts(parent, plots, lastRound) {
  const names = JSON.stringify(plots.map(({ name }) => name));
  if (parent.names !== names) {
    Object.assign(parent, { names, charts: plots.map(({ name }) => new Chart(name)) });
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
  fill(find("#timeline"), ...shown.map((row) => timelineRow(row, longest)));
}

function timelineRow(row, longest) {
  const stretch = (seconds) => styled(element("div"), { width: `${(100 * seconds) / longest}%` });
  const first = Math.min(row.first_trigger ?? 0, row.seconds), refused = refusedIn(row);
  const span = element("div", "span", stretch(first), element("i", "mark first"), stretch(row.seconds - first), element("i", "mark second"));
  const skipped = row.outcome === "skipped", timed = row.closed_by === "timer";
  const notes = [skipped ? "skipped" : count(row.updates, "update"), refused && `${whole(refused)} refused`, timed && "by timer"];
  const unbroken = notes.filter(Boolean).map((note) => note.replace(" ", "\u00a0"));
  const cells = [whole(row.round), span, duration(row.seconds), unbroken.join(", ")];
  const node = element("div", `round ${skipped ? "bad" : timed || refused ? "warn" : ""}`, ...cells.map((cell) => element("div", "", cell)));
  node.title = [
    `Round ${whole(row.round)}, ${row.outcome} at ${new Date(1000 * row.time).toLocaleString()}`,
    `Counter: ${whole(row.requests)} of ${count(row.thresholds.devices, "request")}`,
    `First trigger after ${duration(first)}, second after ${duration(row.seconds)}`,
    `Timer: ${duration(row.thresholds.seconds)} allowed`,
    `${count(row.updates, "update")}, ${whole(row.scaled)} scaled down, merged by ${row.primary}`,
  ].join("\n");
  return node;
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
