// One job as the dashboard tells it, or as a report holds it.

const PATIENCE_MS = 5000; // for the dashboard's answer
const LAG_MS = 2000; // for the history to catch up with the job

// Undefined if the dashboard does not answer.
async function ask(path, query = {}) {
  try {
    const answer = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return await answer.json();
  } catch {
    return undefined;
  }
}

class Feed {
  // `job` is an id, or null for the fleet's latest.
  constructor(job) {
    Object.assign(this, { job, rounds: new Rounds(), news: { source: "live", key: null }, known: null, final: null, behindSince: null });
  }

  async update() {
    const { rounds } = this, held = rounds.rows.length;
    const news = await ask("live", { job: this.job ?? "", key: this.news.key, held });
    if (rounds !== this.rounds || held !== rounds.rows.length) return; // another answer came first
    if (news) this.take(news);
    else this.news = { ...this.news, source: "no dashboard", more: false };
  }

  take(news) {
    if (news.key !== this.news.key || news.start !== this.rounds.rows.length) this.rounds = new Rounds();
    news.rounds.forEach((row) => this.rounds.add(row));
    this.news = news;
    const known = (this.known = news.status?.leader ? news.status : news.status?.last_known);
    // A job may end on an earlier round's model, so its last line need not have the final scores.
    this.final = known?.phase === "finished" ? { round: known.final_round, metrics: new Map(Object.entries(labelled(known.metrics, this.rounds.ofTraining))) } : null;
    this.behindSince = this.rounds.last < news.last_round && !news.rounds.length ? (this.behindSince ?? Date.now()) : null;
  }

  // How many of the job's rounds the history lacks.
  unread() {
    const isBehind = this.behindSince && (Date.now() - this.behindSince > LAG_MS || !this.news.status.leader);
    return (isBehind ? this.news.last_round : this.rounds.last) - this.rounds.rows.length;
  }

  // Of one metric, for a chart.
  series(name) {
    const { metrics, gaps } = this.rounds;
    return { points: metrics.get(name) ?? [], gaps, final: this.final ? (this.final.metrics.get(name) ?? null) : undefined };
  }
}
