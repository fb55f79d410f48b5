// The final model's scores: every metric, how the devices differ, and the confusion matrices.

const PER_CLASS = /^(test_|train_|personal_)?(recall|precision|f1)_(.+)$/s;

function showScores({ final, known, news: { scoring } }) {
  if (!final) return fill(find("#scores"), quiet("The final model's scores appear here when the job has finished."));
  const { metrics, round } = final;
  fill(
    find("#scores"),
    element("div", "row", metricsCard(known.job, metrics, round, scoring), scoring?.spread && spreadCard(scoring, known.secure)),
    element(
      "div", "row",
      classesCard(metrics),
      known.confusion && matrixCard("Confusion matrix, held out", known.confusion),
      known.test_confusion && matrixCard("Confusion matrix, test", known.test_confusion),
    ),
  );
}

// A row for each metric, and a column for each kind of data that it was measured on.
function byScorer(head, groups) {
  const labels = Object.values(SCORERS).filter((label) => groups.some(([, values]) => values.has(label)));
  return table([head, ...labels.map(title)], groups.map(([name, values]) => [name, ...labels.map((label) => values.get(label) ?? "–")]), "This job has none.");
}

function metricsCard(job, metrics, round, scoring) {
  const general = families([...metrics.keys()].filter((name) => !PER_CLASS.test(name)), { details: true });
  const rows = general.map(({ base, members }) => [base, new Map(members.map(({ name, label }) => [label, figure(name)(metrics.get(name))]))]);
  const by = scoring?.scored && `scored by ${whole(scoring.scored)} of ${count(scoring.invited, "device")}`;
  return card("metrics", "Final model", [`of ${jobName(job)}${round ? `, round ${whole(round)}` : ""}`, by].filter(Boolean).join(" · "), scroll(byScorer("Metric", rows)));
}

function classesCard(metrics) {
  const classes = new Map(), columns = new Set();
  for (const [name, value] of metrics) {
    const [, prefix = "", metric, label] = name.match(PER_CLASS) ?? [];
    if (!metric) continue;
    if (!classes.has(label)) classes.set(label, new Map());
    classes.get(label).set(prefix + metric, figure(name)(value));
    columns.add(prefix + metric);
  }
  const heads = [...columns].sort((a, b) => a.includes("_") - b.includes("_") || b.localeCompare(a));
  const rows = [...classes].map(([label, values]) => [label, ...heads.map((head) => values.get(head) ?? "–")]);
  return rows.length && card("classes", "Classes", "", scroll(table(["Class", ...heads.map(title)], rows)));
}

function spreadCard({ spread: { metric, devices, min, max, quantiles }, worst }, secure) {
  const format = figure(metric), [low, median, high] = ["0.25", "0.5", "0.75"].map((share) => quantiles[share]);
  const at = (value) => `${max > min ? (100 * (value - min)) / (max - min) : 50}%`;
  const box = styled(element("div", "box"), { left: at(low), right: `calc(100% - ${at(high)})` });
  const names = [...new Set(worst.flatMap(({ scores }) => Object.keys(scores)))].filter((name) => name !== "examples").slice(0, 3);
  const rows = worst.map(({ id, scores }) => [id, ...names.map((name) => (Object.hasOwn(scores, name) ? figure(name)(scores[name]) : "–")), scores.examples ? whole(scores.examples) : "–"]);
  return card(
    "spread", `${title(metric)} over ${count(devices, "device")}`, "",
    element("div", "boxplot", format(min), element("div", "range", box, styled(element("i", "median"), { left: at(median) })), format(max)),
    quiet(`The median is ${secure ? "about " : ""}${format(median)}, and the middle half has ${format(low)} to ${format(high)}.`),
    secure ? quiet("Secure aggregation hides each device's own score.") : scroll(table(["Worst devices", ...names.map(title), "Examples"], rows, "")),
  );
}

function matrixCard(name, { classes, matrix }) {
  const rows = matrix.map((row, truth) => {
    const total = sum(row) || 1;
    // The root makes a rare mistake visible.
    const shade = (number, taken) => `color-mix(in srgb, var(--${taken === truth ? "blue" : "red"}) ${35 * Math.sqrt(number / total)}%, transparent)`;
    return [classes[truth], ...row.map((number, taken) => styled(element("div", number ? "" : "quiet", whole(number)), { background: shade(number, taken) }))];
  });
  return card("matrix", name, "rows are true classes, and columns predicted ones", scroll(table(["", ...classes], rows)));
}
