// Shows the data inside a report, or else keeps asking the dashboard for the view that is open.

const LIVE_MS = 500, VIEW_MS = 1000;

const chosen = () => new URLSearchParams(location.hash.slice(1));
const comparison = new Comparison();
let feed = new Feed(null), census = { known: null }, countedAt = Date.now(), drawn = null;

const VIEWS = {
  async overview() {
    const match = find("#match").value, answer = await ask("devices", { match });
    if (match !== find("#match").value) return;
    if (answer) [census, countedAt] = [answer, Date.now()];
    const age = answer ? answer.age : (census.age ?? 0) + (Date.now() - countedAt) / 1000;
    showDevices({ ...census, age }, feed.known?.job?.id);
  },
  scores() {}, // they come with the job
  async jobs() {
    const answer = await ask("jobs");
    if (!answer) return;
    showJobs(answer);
    await comparison.show(answer.jobs, ["a", "b"].map((key) => chosen().get(key)));
  },
  async releases() {
    const answer = await ask("releases");
    if (answer) showReleases(answer);
  },
  async statistics() {
    const answer = await ask("statistics");
    if (answer !== undefined) showStatistics(answer);
  },
};
const openView = () => Object.keys(VIEWS).find((name) => name === chosen().get("view")) ?? "overview";

// A view has a tab only once the fleet has something for it.
function showTabs() {
  const has = { overview: true, scores: feed.final?.metrics.size, ...feed.news.has }, open = openView();
  const tabs = Object.keys(VIEWS).filter((name) => has[name] || name === open).map((view) => {
    const tab = link(title(view), { view, job: feed.job });
    return Object.assign(tab, { ariaCurrent: view === open ? "page" : null });
  });
  fill(find("nav"), ...(tabs.length > 1 ? tabs : []));
  for (const node of document.querySelectorAll("[data-view]")) node.hidden = node.dataset.view !== open;
}

function show() {
  if (!report) showTabs();
  showFleet(feed);
  showScores(feed);
  const { key, status } = feed.news, now = JSON.stringify([key, feed.rounds.rows.length, feed.final && status.metrics, openView(), innerWidth]);
  if (now !== drawn) showHistory(feed);
  drawn = now;
}

async function follow() {
  await feed.update();
  setTimeout(follow, feed.news.more ? 0 : LIVE_MS);
  show();
}

async function lookAtView() {
  try {
    if (!document.hidden) await VIEWS[openView()]();
  } finally {
    setTimeout(lookAtView, VIEW_MS);
  }
}

function go() {
  const job = chosen().get("job");
  if (job !== feed.job) feed = new Feed(job);
  feed.update().then(show);
  showTabs();
  VIEWS[openView()]();
}

find("#earlier").oninput = () => showTimeline(feed.rounds.rows);
find("#timeline").onclick = ({ target }) => showFigures(feed.rounds.rows, +target.closest(".round")?.value);
otherMetric.onchange = () => showHistory(feed);
addEventListener("resize", show);

const report = JSON.parse(find("#data").textContent);
if (report) {
  feed.take(report);
  find("#devices").hidden = true;
  find("#scores").hidden = !feed.final?.metrics.size;
  find("#curves").after(find("#scores"));
  show();
} else {
  find("#match").oninput = VIEWS.overview;
  addEventListener("hashchange", go);
  showHistory(feed);
  feed = new Feed(chosen().get("job"));
  showTabs();
  follow();
  lookAtView();
}
