// Every job of the fleet, and two of them side by side.

const jobLink = (job) => link(jobName(job), { job: job.id });
const withId = (name, id) => element("span", "", name, " ", element("code", "", id));

// The one figure that says most of a model.
function mainScore(scores) {
  const name = families(Object.keys(scores))[0]?.members[0].name;
  return name ? `${title(name).toLowerCase()} ${figure(name)(scores[name])}` : "–";
}

function showJobs({ jobs, whole: isWhole, error }) {
  const rows = jobs.map((job) => [
    jobLink(job),
    element("span", "pills", pill(job.phase, PHASES[job.phase]), job.held_back && pill("held back", "warn")),
    element("code", "", job.id),
    mainScore(labelled(job.metrics, new Set(job.of_training))),
    job.is_query ? "–" : `${whole(job.committed)} of ${whole(job.rounds)}`,
    job.is_query ? "–" : job.model,
    job.secure ? pill("secure", "good") : "not secure",
    job.time ? date(job.time) : "–",
  ]);
  fill(find("#jobs .heading span"), isWhole ? whole(jobs.length) : (error ?? "Earlier jobs are not known yet."));
  fill(find("#jobs .scroll"), table(["Name", "Phase", "Id", "Score", "Rounds", "Model", "Aggregation", "Last round"], rows, "None is known."));
}

class Comparison {
  constructor() {
    this.feeds = [];
    this.choosers = [...document.querySelectorAll("#comparison .pair select")];
    this.metric = find("#compared-metric");
    this.chart = new Chart("");
    find("#comparison .row").prepend(this.chart.node);
    this.chart.heading.replaceChildren(this.metric);
    this.metric.onchange = () => this.draw();
    for (const chooser of this.choosers) {
      chooser.onchange = () => (location.hash = address({ view: "jobs", a: this.choosers[0].value, b: this.choosers[1].value }));
    }
  }

  // `wanted` are the two ids in the page's address. By default it is the two newest that train.
  async show(jobs, wanted) {
    const trained = jobs.filter(({ is_query }) => !is_query), ids = trained.map(({ id }) => id);
    find("#comparison").hidden = ids.length < 2;
    if (ids.length < 2) return;
    this.jobs = wanted.map((id, at) => trained[ids.includes(id) ? ids.indexOf(id) : at]);
    this.feeds = this.jobs.map(({ id }, at) => (this.feeds[at]?.job === id ? this.feeds[at] : new Feed(id)));
    this.choosers.forEach((chooser, at) => offer(chooser, trained.map((job) => [job.id, `${jobName(job)} (${job.id})`]), this.jobs[at].id));
    await Promise.all(this.feeds.map((feed) => feed.update()));
    this.draw();
  }

  draw() {
    const feeds = this.feeds, labels = this.jobs.map(jobName);
    if (labels[0] === labels[1]) this.jobs.forEach(({ id }, at) => (labels[at] += ` (${id})`));
    const names = inOrder(feeds.flatMap(({ rounds }) => [...rounds.metrics.keys()]));
    const name = offer(this.metric, names.map((name) => [name, title(name)]));
    const series = feeds.map((feed, at) => ({ ...feed.series(name), label: labels[at], colour: ["var(--blue)", "var(--amber)"][at] }));
    this.chart.node.hidden = !names.length;
    if (names.length) this.chart.draw({ name: title(name), format: figure(name), series }, Math.max(...feeds.map(({ rounds }) => rounds.last)));
    const [a, b] = feeds.map(({ news }, at) => news.settings && new Map([...Object.entries(news.settings), ["rounds", String(this.jobs[at].rounds)]]));
    const keys = a && b ? [...new Set([...a.keys(), ...b.keys()])].filter((key) => key !== "name" && a.get(key) !== b.get(key)) : [];
    const rows = keys.map((key) => [element("code", "", key), a.get(key) ?? "–", b.get(key) ?? "–"]);
    fill(find("#differences .scroll"), table(["Setting", ...labels], rows, a && b ? "None differs." : "No server has sent them yet."));
  }
}
