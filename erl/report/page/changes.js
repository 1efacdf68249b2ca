// The tasks that were won and lost between a run's first evaluation and its last.

function changeItem({ task, source, kind, opening, before, after, faults }, run, mixed) {
  const last = run.evaluations.shown.findLast((episode) => episode.task === task && episode.source === source);
  const notes = [mixed && source, kind, faults && plural(faults, "fault")].filter(Boolean).join(" · ");
  return element(
    "li",
    element("span", last ? followLink(element("code", task), run.name, "evaluations", last) : element("code", task), element("span.muted", ` ${notes}`)),
    element("span", `${scoreText(before)} → ${scoreText(after)}`),
    element("span.muted.opening", opening),
  );
}

function changeList(title, { count, shown }, run, mixed) {
  const list = element("ol", shown.map((change) => changeItem(change, run, mixed)));
  const rest = count > shown.length && aside(`And ${plural(count - shown.length, "task")} more.`);
  const card = element(`article.card.${title.toLowerCase()}`, element("h3", `${title}: ${count.toLocaleString("en")}`), list, rest);
  list.tabIndex = 0; // it scrolls
  list.hidden = !shown.length;
  return card;
}

if (byId("changes")) {
  const runs = allRuns.filter(({ evaluations }) => evaluations.changes);
  const choice = bind(byId("changes-run"), "changes");

  follow(["changes"], () => {
    const name = offer(choice, runs.map(({ name }) => [name, name]), chosen("changes"));
    const run = runs.find((run) => run.name === name);
    const { from, to, tasks, won, lost } = run.evaluations.changes;
    const mixed = unique([...run.evaluations.shown, ...won.shown, ...lost.shown].map(({ source }) => source)).length > 1;
    const same = (tasks - won.count - lost.count).toLocaleString("en");
    byId("changes-count").textContent = `From step ${from} to step ${to}. Of ${plural(tasks, "task")}, ${same} stayed as they were.`;
    byId("changes-lists").replaceChildren(changeList("Won", won, run, mixed), changeList("Lost", lost, run, mixed));
  });
}
