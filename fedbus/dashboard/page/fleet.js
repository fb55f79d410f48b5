// All that is drawn from the fleet's present state: notices, its members and its devices.

const SOURCES = {
  live: ["Live", "good"],
  "no dashboard": ["Offline", "bad"],
  ended: ["Run ended", "info"],
  report: ["Report", "info"],
};
const OUTAGES = { broker: "No broker", leader: "No leader", server: "No server", quorum: "No quorum" };

function showFleet(feed) {
  const { news, rounds, known } = feed, { source, status, failure } = news;
  const fresh = Boolean(status?.leader) && source !== "no dashboard";
  const outage = source === "live" && OUTAGES[status?.waiting_code];
  const [label, tone] = outage ? [outage, "bad"] : failure ? ["Run failed", "bad"] : SOURCES[source];
  Object.assign(find("#source"), { textContent: label, className: `pill ${tone}` });
  fill(find("#place"), source === "report" ? date(news.time) : status && `${status.fleet} at ${status.broker}`);
  document.body.classList.toggle("stale", !fresh);
  document.title = known?.job ? `${known.job.name} · Fedbus` : "Fedbus";
  fill(find("#notices"), ...notices(feed));
  showJob(known, fresh, news);
  showTiles(known, fresh, feed);
  showImportances(known?.importances);
  showMembers(known, status?.gone ?? [], rounds.rows.at(-1));
}

function showImportances(shares) {
  const rows = Object.entries(shares ?? {}).sort((a, b) => b[1] - a[1]).map(([name, share]) => [name, percent(share)]);
  find("#importances").hidden = !rows.length;
  fill(find("#importances .scroll"), table(["Feature", "Share of the gain"], rows, ""));
}

const notice = (tone, lead, rest = "") => element("p", `notice ${tone}`, element("b", "", ...withCode(lead)), " ", ...withCode(rest));
const goneNotice = ({ role, id, cure }) => notice("warn", `${title(role)} ${id} is gone.`, cure ? `${cure}.` : "");

function notices(feed) {
  const { source, status, failure } = feed.news, unread = feed.unread(), shown = feed.known?.job;
  const sentences = (tone, text) => notice(tone, ...text.split(/(?<=\.) (.*)/s));
  if (failure) return [notice("bad", "The run failed.", failure)];
  if (source === "no dashboard") return [notice("bad", "The dashboard does not answer.", "This is the last that it showed. Check the link to it, or start it again with `fedbus dashboard`.")];
  if (!status) return [];
  const tone = !status.leader ? "bad" : status.phase === "idle" ? "info" : "warn";
  const isUntold = status.held_back && !status.warnings.some((text) => text.includes(status.held_back));
  return [
    lasting(status) && sentences(tone, `Waiting for ${status.waiting}.`),
    // One that went before the dashboard started may be gone for good. It is only in the table.
    ...status.gone.filter(({ seen }) => seen).map(goneNotice),
    ...status.warnings.map((text) => sentences(status.phase === "finished" ? "info" : "warn", text)),
    isUntold && notice("info", "This job's model was held back:", `${status.held_back}.`),
    feed.job && shown && feed.job !== shown.id && notice("info", "The job in this page's address is not known.", "This is the fleet's latest."),
    unread > 0 && notice("info", `The history lacks ${count(unread, "round")}.`, "No server has sent them, so the charts and totals leave them out."),
  ];
}

function showMembers(status, gone, lastRound) {
  const primary = status?.primary ?? lastRound?.primary;
  const isGone = (role, id) => gone.some((daemon) => daemon.id === id && (daemon.role === role || !status.leader));
  const servers = Object.entries(status?.servers ?? {}).filter(([id]) => !isGone("server", id));
  const lines = servers.map(([id, { trouble, site, round, digest }]) => {
    const role = trouble ? pill("out", "bad") : id === primary ? pill("primary", "info") : pill("server");
    return [id, role, site, digest ? whole(round) : "–", digest ? element("code", "", digest.slice(0, 8)) : "–"];
  });
  for (const id of status?.coordinators ?? []) {
    if (!isGone("coordinator", id)) lines.push([id, id === status.leader ? pill("leader", "good") : pill("standby"), "", "", ""]);
  }
  lines.push(...gone.map(({ id, role }) => [id, pill(`${role}, gone`, "bad"), "", "", ""]));
  const cures = new Set(gone.filter(({ seen, cure }) => cure && !seen).map(({ cure }) => `${cure}.`));
  fill(find("#members .scroll"), table(["Id", "Role", "Site", "Round", "Model"], lines, "None has been heard."), ...[...cures].map(quiet));
}

function showDevices({ known, offline, failing, matching, devices = [], age, error }, job) {
  const roundOf = (of) => (of ? `round ${whole(of.round)}${of.job === job ? "" : ` of ${of.job}`}` : "–");
  const holding = (device) => Object.entries(device.holds).map(([model, of]) => (
    `${model === "model" ? "" : `${model}: `}${roundOf(of)}${device.personal.includes(model) ? " (personal)" : ""}`
  ));
  const lines = devices.map((device) => {
    const heard = device.heard === null ? null : device.heard + (age ?? 0);
    const presence = device.online ? !device.error && pill("online", "good") : pill("offline", "warn");
    return [
      device.id,
      element("span", "pills", presence, device.error && pill(`failing: ${device.error}`, "bad")),
      heard === null ? "–" : heard < 1 ? "now" : `${duration(Math.round(heard))} ago`,
      device.site,
      device.version ?? "–",
      device.tags.join(", ") || "–",
      roundOf(device.counted),
      holding(device).join(", ") || "–",
    ];
  });
  const parts = [`${whole(known)} known`, offline && `${whole(offline)} offline`, failing && `${whole(failing)} failing`];
  if (matching > devices.length) parts.push(`the first ${whole(devices.length)} of ${whole(matching)} are shown`);
  fill(find("#census"), known && [...parts, error].filter(Boolean).join(" · "));
  fill(find("#devices .age"), asOf(age));
  find("#devices").classList.toggle("stale", Boolean(age));
  const heads = ["Id", "State", "Heard", "Site", "Version", "Tags", "Last counted", "Released model"];
  const otherwise = known === null ? (error ?? "Not known: no server has listed them yet.") : known ? "None matches." : "None has said hello.";
  fill(find("#devices .scroll"), table(heads, lines, otherwise));
}

const asOf = (age) => age && `as of ${duration(Math.round(age))} ago`;
