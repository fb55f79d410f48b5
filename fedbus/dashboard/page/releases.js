// Each model's releases, how many devices hold them, and the models that were held back.

const HELD_BACK_SHOWN = 3; // of each model. The list of jobs marks them all.

function audience({ tags, share }) {
  const tagged = tags.length ? ` with the tag${tags.length > 1 ? "s" : ""} ${tags.join(" and ")}` : "";
  return `${share === 1 ? "all" : `${percent(share)} of the`} devices${tagged}`;
}

function showReleases({ releases, held_back, counted, age }) {
  const models = [...new Set([...releases, ...held_back].map(({ model }) => model))].sort();
  const cards = models.map((model) => {
    const own = releases.filter((row) => row.model === model), held = held_back.filter((job) => job.model === model);
    return card(
      "model", model, asOf(age),
      ...own.map((row) => releaseRow(row, counted)),
      !own.length && quiet("It has no release."),
      ...held.slice(0, HELD_BACK_SHOWN).map((job) => element("p", "notice warn", element("b", "", "Held back: "), withId(jobLink(job), job.id), `, since ${job.held_back}.`)),
      held.length > HELD_BACK_SHOWN && quiet(`The list of jobs has ${whole(held.length - HELD_BACK_SHOWN)} more that were held back.`),
    );
  });
  fill(find("#releases"), ...cards, !cards.length && quiet("No release is known."));
}

function releaseRow(row, counted) {
  const { job, name, round, scores, current, devices } = row;
  const origin = element("span", "", name ? withId(jobLink({ id: job, name }), job) : element("code", "", job), `, round ${whole(round)}`);
  const held = !counted ? "holders not known" : `held by ${row.audience ? `${whole(devices)} of ${count(row.audience, "device")}` : count(devices, "device")}`;
  // A newer release may serve every device that this one is for.
  const offered = !current ? "no longer on offer" : counted && !row.audience ? "no known device is to get it" : `for ${audience(row)}`;
  const facts = [Object.keys(scores).length && mainScore(scores), offered, held];
  return meter(origin, devices, row.audience || Infinity, "green", facts.filter(Boolean).join(" · "));
}
