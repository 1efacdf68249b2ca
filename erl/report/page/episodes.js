// One episode, drawn as stages side by side: attempt, feedback, lesson and retry, and a further row for each later retry.

const ENDS = { turns: "out of turns", context: "out of context" };
const CUTS = { text: "cut at the limit", thought: "cut while thinking, with no answer" };

const tag = (text, tone) => element(tone ? `span.tag.${tone}` : "span.tag", text);
const observed = (text) => text && element("div.text.observation", text);
const aside = (text) => element("p.muted", text);
const folded = (title, ...children) => element("details", element("summary", title), ...children);
const stage = (title, ...children) => element("article.card.stage", element("h3", title), ...children);
const emptyStage = (title, reason) => element("article.card.stage.empty", element("h3", title), aside(reason));

// A distilled reply is trained too, though without its lesson.
const creditTags = ({ trained, advantage }, distilled = false) => [
  advantage !== null && tag(`advantage ${advantage}`),
  trained && tag("trained"),
  distilled && tag("distilled"),
  !trained && !distilled && tag("not trained"),
];

function replyNode({ reasoning, text, calls, tokens, cut, reward, replayed }, trained) {
  const sampled = (words) => element(trained && !replayed ? "mark.trained" : "span", words);
  const notes = [plural(tokens, "token"), replayed && "replayed", CUTS[cut], reward && reward !== "0" && `reward ${reward}`];
  return element(
    "div.reply",
    reasoning && element("div.text.reasoning", element("span.muted", "thinks "), sampled(reasoning)),
    text && element("div.text", sampled(text)),
    calls && element("div.text.calls", element("span.muted", "calls "), sampled(calls)),
    !text && !calls && element("div.text", element("span.muted", "(no text)")),
    element("small", notes.filter(Boolean).join(" · ")),
  );
}

function turnNodes(turns, trained) {
  return turns.flatMap((turn, index) => {
    const before = turns[index - 1] ?? { number: 0, row: 0 };
    const skipped = turn.number - before.number - 1;
    return [
      skipped && aside(`${plural(skipped, "turn")} left out`),
      turn.row !== before.row && aside(`Context ${turn.row + 1}: this prompt does not continue the one above.`),
      replyNode(turn, trained),
      observed(turn.observation),
    ];
  });
}

function historyNode({ history, messages }) {
  const leftOut = messages > history.length && aside(`${plural(messages - history.length, "message")} left out`);
  const nodes = history.map(({ role, text }) => observed(`${role}: ${text}`));
  return messages && folded(plural(messages, "earlier message"), leftOut, nodes);
}

function attemptStage(title, attempt, credit, marked) {
  const failure = attempt.end === "error" ? "fault" : "failed";
  const tags = [
    attempt.unchecked ? tag("unchecked") : attempt.success ? tag("succeeded", "good") : tag(failure, "bad"),
    !attempt.unchecked && tag(`reward ${attempt.reward}`),
    ENDS[attempt.end] && tag(ENDS[attempt.end]),
    ...attempt.metrics.map(([name, value]) => tag(`${name} ${value}`)),
    ...credit,
  ];
  return stage(
    title,
    element("div.tags", tags),
    attempt.end === "error" && element("div.text", attempt.feedback),
    attempt.system && folded("System prompt", observed(attempt.system)),
    historyNode(attempt),
    observed(attempt.observation),
    turnNodes(attempt.turns, marked),
  );
}

function feedbackStage(attempt) {
  const given = attempt?.feedback && attempt.end !== "error";
  return given ? stage("Feedback", element("div.text", attempt.feedback)) : emptyStage("Feedback", "None was given.");
}

function lessonStage({ lesson, reflection, recalled }) {
  if (!reflection && lesson === null) return emptyStage("Lesson", "None: this was a plain retry.");
  if (!reflection) return stage("Lesson", aside(recalled ? "Recalled from the memory." : "Given with no reflection."), observed(lesson));
  const { text, malformed, leaked, trained } = reflection;
  const tags = [malformed && tag("malformed", "bad"), leaked && tag("holds the answer", "bad"), ...creditTags(reflection)];
  const taken = lesson !== null && lesson.trim() !== text.trim() && [aside("The lesson in it"), observed(lesson)];
  return stage("Reflection", element("div.tags", tags), replyNode(reflection, trained), taken);
}

function retryStage(title, { retry, distilled }) {
  if (!retry) return emptyStage(title, "There was no retry.");
  return attemptStage(title, retry, creditTags(retry, distilled), retry.trained || distilled);
}

function trainingStages({ first, rounds, teacher }) {
  const credit = [...creditTags(first), teacher !== undefined && tag("taught")];
  const [firstTitle, retryTitle] = first.logged ? ["Logged reply", "Revision"] : ["First attempt", "Retry"];
  const opening = attemptStage(firstTitle, first, credit, first.trained);
  if (teacher) opening.append(folded("What the teacher read", observed(teacher)));
  if (!rounds.length) {
    const reason = first.success ? "None: the first attempt succeeded." : "None was written.";
    return element("div.stages", opening, feedbackStage(first), emptyStage("Reflection", reason), retryStage(retryTitle, {}));
  }
  const later = rounds.flatMap((round, index) => {
    const feedback = feedbackStage(index ? rounds[index - 1].retry : first);
    feedback.classList.add("opens-round");
    return [feedback, lessonStage(round), retryStage(rounds.length > 1 ? `${retryTitle} ${index + 1}` : retryTitle, round)];
  });
  return element("div.stages", opening, later);
}

const evaluationStages = ({ first }) => element("div.stages.two", attemptStage("Evaluation", first, [], false), feedbackStage(first));

// Two evaluations of one task, with the same seed.
function comparedStages(...episodes) {
  const stages = episodes.map(({ step, first }) => {
    const node = attemptStage(`At step ${step}`, first, [], false);
    if (first.feedback && first.end !== "error") node.append(aside("Feedback"), element("div.text", first.feedback));
    return node;
  });
  return element("div.stages.pair", stages);
}

// The episode viewer: filters, a pager, and an address for each episode.

const retriesOf = ({ rounds }) => rounds.map(({ retry }) => retry).filter(Boolean);
const reflectionsOf = ({ rounds }) => rounds.map(({ reflection }) => reflection).filter(Boolean);
const attemptsOf = (episode) => [episode.first, ...retriesOf(episode)];
const repliesOf = (episode) => [...attemptsOf(episode).flatMap(({ turns }) => turns), ...reflectionsOf(episode)];
const idOf = ({ step, slot, member }) => `${step}-${slot}-${member}`;
const isSameTask = (one, other) => one.task === other.task && one.source === other.source;
const scoreText = ([solved, attempts]) => `${solved}/${attempts}`;

const OUTCOMES = {
  any: () => true,
  "first attempt succeeded": ({ first }) => first.success,
  "retry succeeded": (episode) => retriesOf(episode).some(({ success }) => success),
  "never succeeded": (episode) => !attemptsOf(episode).some(({ success, unchecked }) => success || unchecked),
  distilled: ({ rounds }) => rounds.some(({ distilled }) => distilled),
  truncated: (episode) => repliesOf(episode).some(({ cut }) => cut) || attemptsOf(episode).some(({ end }) => end in ENDS),
  "malformed reflection": (episode) => reflectionsOf(episode).some(({ malformed }) => malformed),
  "leaked answer": (episode) => reflectionsOf(episode).some(({ leaked }) => leaked),
  fault: (episode) => attemptsOf(episode).some(({ end }) => end === "error"),
};

// By the name of their folder in the run.
const PARTS = {
  episodes: { label: "training", member: "member", stages: trainingStages },
  evaluations: { label: "evaluation", member: "sample", stages: evaluationStages },
};

function searchedText(episode) {
  const attempts = attemptsOf(episode);
  const prompts = attempts.flatMap(({ system, observation, feedback }) => [system, observation, feedback]);
  const history = attempts.flatMap(({ history }) => history.map(({ text }) => text));
  const replies = repliesOf(episode).flatMap(({ reasoning, text, calls, observation }) => [reasoning, text, calls, observation]);
  const lessons = episode.rounds.map(({ lesson }) => lesson);
  return [episode.task, episode.kind, ...prompts, ...history, ...replies, ...lessons].join("\n").toLowerCase();
}

// Leads to an episode, with the viewer narrowed to its task. Its address is made when it is used, to keep other choices.
function followLink(label, run, part, episode) {
  const { task, source } = episode;
  const place = { run, from: part, task, source, episode: idOf(episode), step: "", outcome: "", text: "" };
  const link = element("a", label);
  link.href = addressWith(place);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    choose(place);
    byId("episodes").scrollIntoView();
  };
  return link;
}

// A button for each evaluation of the episode's task, with how many of its attempts succeeded there.
function trackButtons(episode, sameSeed, goTo) {
  return sameSeed.map((other) => {
    const [solved, attempts] = other.score;
    const tone = solved === attempts ? ".good" : solved ? "" : ".bad";
    const button = element(`button.tag${tone}`, `step ${other.step}: ${scoreText(other.score)}`);
    button.ariaPressed = String(other === episode);
    button.onclick = () => {
      goTo(other);
      byId("episode-track").querySelector("[aria-pressed=true]").focus({ preventScroll: true });
    };
    return button;
  });
}

function episodeHeading(episode, run, part, address) {
  const { step, source, kind, task, member } = episode;
  const facts = [source, kind, `task ${task}`, `${PARTS[part].member} ${member}`].filter(Boolean);
  const link = element("a", "Link to this episode");
  link.href = address;
  const title = element("p", element("b", `Step ${step}`), element("span.muted", ` · ${facts.join(" · ")}`));
  return element("div.heading", title, link, !chosen("task") && followLink("Follow this task", run, part, episode));
}

function absenceOf(id, runName, part) {
  const [step, slot, member] = id.split("-");
  const file = `${runName}/${part}/step-${step.padStart(6, "0")}.jsonl`;
  return `This page does not hold that episode. If the run has it, it is in ${file}, with slot ${slot} and member ${member}.`;
}

if (byId("episodes")) {
  const partsOf = (run) => Object.keys(PARTS).filter((part) => run[part].steps);
  const runs = allRuns.filter((run) => partsOf(run).length);
  const filters = ["run", "from", "step", "outcome", "source", "task", "text"];
  const cleared = (name) => (name === "from" ? { episode: "", task: "" } : { episode: "" }); // the two parts' ids differ
  const controls = Object.fromEntries(filters.map((name) => [name, bind(byId(`episode-${name}`), name, cleared(name))]));
  const pick = (name, options) => offer(controls[name], options, chosen(name));

  // Sets the controls from the address, and gives the episodes that pass them.
  function filtered(shown) {
    const values = (field) => [["", "any"], ...unique(shown.map((episode) => episode[field])).map((value) => [value, value])];
    const step = pick("step", values("step"));
    const source = pick("source", values("source"));
    controls.source.parentNode.hidden = controls.source.length <= 2;
    const text = typed(controls.text, "text");
    typed(controls.task, "task");
    byId("episode-tasks").replaceChildren(...unique(shown.map(({ task }) => task)).map((task) => new Option(task)));
    const candidates = shown
      .filter((episode) => !chosen("task") || episode.task === chosen("task"))
      .filter((episode) => !step || String(episode.step) === step)
      .filter((episode) => !source || episode.source === source)
      .filter((episode) => !text || searchedText(episode).includes(text));
    const outcomes = Object.entries(OUTCOMES).map(([name, fits]) => [name, `${name} (${candidates.filter(fits).length})`]);
    return candidates.filter(OUTCOMES[pick("outcome", outcomes)]);
  }

  // Unasked, the page opens on an episode that has all four stages, if there is one.
  function opening(matches) {
    if (["step", "outcome", "source", "task", "text"].some(chosen)) return matches[0];
    return matches.find(OUTCOMES["retry succeeded"]) ?? matches.find((episode) => retriesOf(episode).length) ?? matches[0];
  }

  function showPager(matches, index, goTo) {
    byId("episode-position").value = `${index + 1} of ${matches.length}`;
    for (const [name, neighbour] of [["previous", matches[index - 1]], ["next", matches[index + 1]]]) {
      byId(`episode-${name}`).disabled = !neighbour;
      byId(`episode-${name}`).onclick = () => goTo(neighbour);
    }
  }

  follow([...filters, "episode"], () => {
    const name = pick("run", runs.map(({ name }) => [name, name]));
    const run = runs.find((run) => run.name === name);
    const part = pick("from", partsOf(run).map((part) => [part, PARTS[part].label]));
    controls.from.parentNode.hidden = partsOf(run).join() === "episodes";
    const { shown, steps } = run[part];
    const matches = filtered(shown);

    // A page of one run answers to any name, since its folder may have been renamed.
    const askedRun = allRuns.length > 1 && chosen("run") ? chosen("run") : name;
    const askedPart = chosen("from") || part;
    const asked = chosen("episode");
    const held = askedRun === name && askedPart === part ? shown : [];
    const episode = asked ? held.find((episode) => idOf(episode) === asked) : opening(matches);
    const placeOf = (episode) => ({ run: name, from: part, episode: idOf(episode) });

    const followed = episode?.score && chosen("task") === episode.task;
    const sameSeed = followed ? shown.filter((other) => isSameTask(other, episode) && other.member === episode.member) : [];
    byId("episode-track").replaceChildren(...trackButtons(episode, sameSeed, (other) => choose({ ...placeOf(other), step: "", outcome: "", text: "" })));

    if (episode) {
      const stages = sameSeed.indexOf(episode) > 0 ? comparedStages(sameSeed[0], episode) : PARTS[part].stages(episode);
      byId("episode").replaceChildren(episodeHeading(episode, name, part, addressWith(placeOf(episode))), stages);
    } else {
      const reason = asked ? absenceOf(asked, askedRun, askedPart) : "No episode in the sample fits these filters.";
      byId("episode").replaceChildren(element("p.card", reason));
    }
    showPager(matches, matches.indexOf(episode), (neighbour) => choose(placeOf(neighbour)));
    byId("episode-sample").textContent =
      `This page holds a sample: ${plural(shown.length, "episode")} from ${controls.step.length - 1} of ` +
      `${plural(steps, "recorded step")}, with very long texts shortened. The run's ${part}/ folder has them all.` +
      (part === "evaluations" ? " Each of these steps has the same tasks here. Those that changed are favoured, so the counts are no score." : "");
  });
}
