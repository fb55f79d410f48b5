// The head of the page: the job that is shown, its meters, and the tiles beside them.

const PHASES = { running: "good", scoring: "good", finished: "info", paused: "warn", waiting: "warn", stopped: "bad", failed: "bad" };
const STAGES = { admitting: " · admitting", collecting: " · collecting", merging: " · merging" };

const jobName = ({ name, run }) => (run ? `${name}, run ${whole(run)}` : name);
const secrecy = (secure) => (secure ? "secure aggregation" : "no secure aggregation");
// A pause that the job asks for is no cause for alarm.
const lasting = (status) => status.waiting && !["pacing", "backoff"].includes(status.waiting_code);

// `status` is the last that a leader has said, and `fresh` whether one still says it.
function showJob(status, fresh, { gauges: round, failure }) {
  const job = status?.job, now = fresh && status.progress;
  const phase = !job ? "" : failure ? "failed" : !fresh ? "last known" : status.phase === "running" && lasting(status) ? "waiting" : status.phase;
  // Without a quorum, a leader may not have heard of the fleet's jobs.
  const isEmpty = fresh && (!status.waiting || status.waiting_code === "job");
  fill(find("#name"), job ? jobName(job) : isEmpty ? "No job yet" : "The job is not known");
  fill(find("#about"), job && `${job.id} · ${secrecy(status.secure)}`);
  Object.assign(find("#phase"), { textContent: phase, className: `pill ${PHASES[phase] ?? ""}` });
  if (!job) return fill(find("#meters"), quiet(`Its rounds, curves and traffic appear here as soon as ${isEmpty ? "one is submitted" : "the fleet answers"}.`));
  if (status.phase === "finished" && !job.committed && !round) return fill(find("#meters"), quiet("This job has scored a model, and had no rounds of training."));
  const which = round && `round ${whole(round.round)}`;
  const stage = now && now.stage === "scoring" ? " · scoring the final model" : "";
  fill(
    find("#meters"),
    meter("Rounds", job.committed, job.rounds, "green", `${whole(job.committed)} of ${whole(job.rounds)} committed${status.trees ? ` · ${count(status.trees, "tree")}` : ""}${stage}`),
    round && meter(`Counter, ${which}`, round.requests, round.thresholds.devices, "blue",
      `${whole(round.requests)} of ${count(round.thresholds.devices, "request")} · ${count(round.updates, "update")}${STAGES[round.stage] ?? ""}`),
    round && meter(`Timer, ${which}`, round.elapsed, round.thresholds.seconds, "violet",
      `${duration(round.elapsed)} of ${duration(round.thresholds.seconds)}`),
  );
}

function meter(name, value, threshold, colour, text) {
  const bar = styled(element("div"), { width: `${Math.min(100, (100 * value) / (threshold || 1))}%`, background: `var(--${colour})` });
  return element("div", "meter", element("b", "", name), element("span", "", text), element("div", "track", bar));
}

function showTiles(status, fresh, feed) {
  const tile = (name, value, note) => element("div", "card tile", element("span", "", name), element("b", "", value), element("span", "", note));
  const { rounds, final } = feed, epsilon = rounds.costs.epsilon.at(-1);
  const newest = final?.metrics ?? new Map([...rounds.metrics].map(([name, points]) => [name, points.at(-1)[1]]));
  const scores = families(newest.keys()).slice(0, epsilon ? 1 : 2).map(({ members: [{ name }] }) => {
    const first = rounds.metrics.get(name)?.[0];
    return tile(title(name), figure(name)(newest.get(name)), first && `from ${figure(name)(first[1])} in round ${whole(first[0])}`);
  });
  const servers = Object.values(status?.servers ?? {}), sites = new Set(servers.map(({ site }) => site));
  const unread = feed.unread(), isIdle = fresh && !feed.news.last_round;
  fill(
    find("#tiles"),
    ...scores,
    epsilon && tile("Privacy spent", `ε ${short(epsilon[1], 3)}`, "the most of any device"),
    servers.length
      ? tile("Devices online", whole(status.devices_online), `${fresh ? "" : "last known · "}${count(servers.length, "server")} at ${count(sites.size, "site")}`)
      : tile("Devices online", "–", "not known without a server"),
    !rounds.rows.length
      ? tile("Traffic", "–", isIdle ? "no round has ended" : "not known")
      : tile("Traffic", `${unread ? "over " : ""}${bytes(rounds.up + rounds.down)}`, `${bytes(rounds.up)} up, ${bytes(rounds.down)} down`),
  );
}
