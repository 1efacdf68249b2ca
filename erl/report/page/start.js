// Draws the page, and again whenever the address changes under it.

function arrive() {
  drawViews();
  if (history.state !== null) return; // a reload, Back or Forward, for which the browser restores the place
  history.replaceState({}, "");
  if (chosen("episode")) byId("episodes")?.scrollIntoView();
}

// A link to a section would otherwise replace the choices in the address.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const section = byId(link.hash.slice(1));
    history.pushState({}, "");
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
}

addEventListener("popstate", arrive);
arrive();
