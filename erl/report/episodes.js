// The episode viewer: attempt, feedback, reflection and retry side by side.

const attemptsOf = ({ first, second }) => [first, second].filter(Boolean);
const repliesOf = (episode) => [...attemptsOf(episode).flatMap(({ turns }) => turns), episode.reflection].filter(Boolean);

const OUTCOMES = {
  any: () => true,
  "first attempt succeeded": ({ first }) => first.success,
  "retry succeeded": ({ second }) => second?.success,
  "never succeeded": (episode) => !attemptsOf(episode).some(({ success }) => success),
  distilled: ({ distilled }) => distilled,
  truncated: (episode) =>
    repliesOf(episode).some(({ cut }) => cut) || attemptsOf(episode).some(({ end }) => end === "context" || end === "turns"),
  "malformed reflection": ({ reflection }) => reflection?.lesson === null,
  "leaked answer": ({ reflection }) => reflection?.leaked,
  fault: (episode) => attemptsOf(episode).some(({ end }) => end === "error"),
};
const ENDS = { turns: "out of turns", context: "out of context" };

function searchedText(episode) {
  const prompts = attemptsOf(episode).flatMap(({ observation, feedback }) => [observation, feedback]);
  const replies = repliesOf(episode).flatMap(({ text, observation }) => [text, observation]);
  return [episode.task, ...prompts, ...replies].join("\n").toLowerCase();
}

const tag = (text, tone) => element(tone ? `span.tag.${tone}` : "span.tag", text);
const observed = (text) => text && element("div.text.observation", text);
const stage = (title, ...children) => element("article.card.stage", element("h3", title), ...children);
const emptyStage = (title, reason) => element("article.card.stage.empty", element("h3", title), element("p.muted", reason));

const creditTags = ({ trained, advantage }) => [
  advantage !== null && tag(`advantage ${advantage}`),
  tag(trained ? "trained" : "not trained"),
];

function reply({ text, tokens, cut, reward }, trained) {
  const notes = [plural(tokens, "token"), cut && "cut at the limit", reward && reward !== "0" && `reward ${reward}`];
  const body = text ? element(trained ? "mark.trained" : "span", text) : element("span.muted", "(no text)");
  return element("div.reply", element("div.text", body), element("small", notes.filter(Boolean).join(" · ")));
}

function attemptStage(title, attempt, distilled) {
  const verdict = attempt.success ? tag("succeeded", "good") : tag(attempt.end === "error" ? "fault" : "failed", "bad");
  const end = ENDS[attempt.end] && tag(ENDS[attempt.end]);
  const tags = [verdict, tag(`reward ${attempt.reward}`), end, ...creditTags(attempt), distilled && tag("distilled")];
  const turns = attempt.turns.flatMap((turn, index) => {
    const skipped = turn.number - (attempt.turns[index - 1]?.number ?? 0) - 1;
    const gap = skipped && element("p.muted", `${plural(skipped, "turn")} left out`);
    return [gap, reply(turn, attempt.trained || distilled), observed(turn.observation)];
  });
  const system = attempt.system && element("details", element("summary", "System prompt"), observed(attempt.system));
  return stage(title, element("div.tags", tags), system, observed(attempt.observation), turns);
}

function reflectionStage({ first, reflection }) {
  if (!reflection) return emptyStage("Reflection", first.success ? "None: the first attempt succeeded." : "None was written.");
  const { text, lesson, leaked, trained } = reflection;
  const tags = [lesson === null && tag("malformed", "bad"), leaked && tag("holds the answer", "bad"), ...creditTags(reflection)];
  const taken = lesson !== null && lesson.trim() !== text.trim() && [element("p.muted", "The lesson in it"), observed(lesson)];
  return stage("Reflection", element("div.tags", tags), reply(reflection, trained), taken);
}

function episodeNodes(episode) {
  const { step, task, source, member, first, second, distilled } = episode;
  const heading = element("p", element("b", `Step ${step}`), element("span.muted", ` · ${source} · task ${task} · member ${member}`));
  const stages = element(
    "div.stages",
    attemptStage("First attempt", first, false),
    first.feedback ? stage("Feedback", element("div.text", first.feedback)) : emptyStage("Feedback", "None was given."),
    reflectionStage(episode),
    second ? attemptStage("Retry", second, distilled) : emptyStage("Retry", "There was no retry."),
  );
  return [heading, stages];
}

if (byId("episodes")) {
  const runs = allRuns.filter(({ episodes }) => episodes.steps);
  const [run, step, outcome, source, search] = ["run", "step", "outcome", "source", "search"].map((name) => byId(`episode-${name}`));
  offer(run, runs.map(({ name }, index) => [index, name]));

  const show = (matches, index) => {
    const nodes = matches.length ? episodeNodes(matches[index]) : [element("p.card", "No episode in the sample fits these filters.")];
    byId("episode").replaceChildren(...nodes);
    byId("episode-position").value = `${matches.length && index + 1} of ${matches.length}`;
    for (const [name, to] of [["previous", index - 1], ["next", index + 1]]) {
      byId(`episode-${name}`).disabled = !matches[to];
      byId(`episode-${name}`).onclick = () => show(matches, to);
    }
  };

  const filter = () => {
    const { shown, steps } = runs[run.value].episodes;
    const values = (field) => unique(shown.map((episode) => episode[field])).map((value) => [value, value]);
    offer(step, [["", "any"], ...values("step")]);
    offer(source, [["", "any"], ...values("source")]);
    source.parentNode.hidden = source.length <= 2;
    const wanted = search.value.trim().toLowerCase();
    const candidates = shown
      .filter((episode) => !step.value || String(episode.step) === step.value)
      .filter((episode) => !source.value || episode.source === source.value)
      .filter((episode) => !wanted || searchedText(episode).includes(wanted));
    offer(outcome, Object.entries(OUTCOMES).map(([name, fits]) => [name, `${name} (${candidates.filter(fits).length})`]));
    const matches = candidates.filter(OUTCOMES[outcome.value]);
    byId("episode-sample").textContent =
      `This page holds a sample: ${plural(shown.length, "episode")} from ${step.length - 1} of ${plural(steps, "recorded step")}, ` +
      "with very long texts shortened. The run's episodes/ folder has them all.";
    return matches;
  };

  for (const control of [run, step, outcome, source, search]) control.oninput = () => show(filter(), 0);
  // Open on an episode that has all four stages, if there is one.
  const matches = filter();
  const rescued = matches.findIndex(OUTCOMES["retry succeeded"]);
  show(matches, rescued >= 0 ? rescued : Math.max(matches.findIndex(({ second }) => second), 0));
}
