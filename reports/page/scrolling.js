// Back and Forward return to where the reader was. The browser cannot do it, since it scrolls before a view is drawn.

const scrollOfEntry = new Map();
let entry;

history.scrollRestoration = "manual";

function leaveEntry() {
  const frame = byId("matrix-frame");
  scrollOfEntry.set(entry, [scrollY, frame.scrollLeft, frame.scrollTop]);
}

// Returns a function that scrolls to where this entry of the history was left, if it has been here before.
function enterEntry() {
  entry = history.state ?? Math.random();
  history.replaceState(entry, "");
  const left = scrollOfEntry.get(entry);
  return () => {
    if (!left) return;
    const [page, ...inFrame] = left;
    scrollTo(0, page);
    byId("matrix-frame").scrollTo(...inFrame);
  };
}
