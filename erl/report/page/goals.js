// The cost of reaching a chosen success. The page holds a table and a CSV file for each goal on offer.

if (byId("goal")) {
  const choice = bind(byId("goal"), "goal");
  const options = [...choice.options].map(({ value, label }) => [value, label]);
  const usual = choice.value;
  follow(["goal"], () => {
    const goal = offer(choice, options, chosen("goal") || usual);
    for (const node of document.querySelectorAll("[data-goal]")) node.hidden = node.dataset.goal !== goal;
  });
}
