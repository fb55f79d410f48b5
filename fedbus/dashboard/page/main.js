// Shows the data inside a report, or else keeps asking the dashboard for what is new.

const LIVE_MS = 500, DEVICES_MS = 1000, PATIENCE_MS = 5000;

let rounds = new Rounds(), last = { key: null };

function show(news) {
  const anew = news.key !== last.key || news.start !== rounds.rows.length;
  if (anew) rounds = new Rounds();
  news.rounds.forEach((row) => rounds.add(row));
  last = news;
  showFleet(news, rounds);
  if (anew || news.rounds.length) showHistory(rounds);
}

// Null if the dashboard does not answer.
async function ask(path, query) {
  try {
    const answer = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return await answer.json();
  } catch {
    return null;
  }
}

async function follow() {
  const news = await ask("live", { key: last.key, held: rounds.rows.length });
  setTimeout(follow, news?.more ? 0 : LIVE_MS);
  if (news) show(news);
  else showFleet({ ...last, source: "no dashboard" }, rounds);
}

async function lookAtDevices() {
  const match = find("#match").value;
  const census = !document.hidden && (await ask("devices", { match }));
  if (census && match === find("#match").value) showDevices(census, (last.status?.job ?? last.status?.last_known?.job)?.id);
}

find("#earlier").oninput = () => showTimeline(rounds.rows);
addEventListener("resize", () => showHistory(rounds));
showHistory(rounds);

const report = JSON.parse(find("#data").textContent);
if (report) {
  find("#devices").hidden = true;
  show(report);
} else {
  find("#match").oninput = lookAtDevices;
  setInterval(lookAtDevices, DEVICES_MS);
  follow();
  lookAtDevices();
}
