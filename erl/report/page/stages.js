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
    attempt.success ? tag("succeeded", "good") : tag(failure, "bad"),
    tag(`reward ${attempt.reward}`),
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
  const opening = attemptStage("First attempt", first, credit, first.trained);
  if (teacher) opening.append(folded("What the teacher read", observed(teacher)));
  if (!rounds.length) {
    const reason = first.success ? "None: the first attempt succeeded." : "None was written.";
    return element("div.stages", opening, feedbackStage(first), emptyStage("Reflection", reason), retryStage("Retry", {}));
  }
  const later = rounds.flatMap((round, index) => {
    const feedback = feedbackStage(index ? rounds[index - 1].retry : first);
    feedback.classList.add("opens-round");
    return [feedback, lessonStage(round), retryStage(rounds.length > 1 ? `Retry ${index + 1}` : "Retry", round)];
  });
  return element("div.stages", opening, later);
}

const evaluationStages = ({ first }) => element("div.stages.two", attemptStage("Evaluation", first, [], false), feedbackStage(first));
