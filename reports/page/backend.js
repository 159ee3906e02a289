// One backend's own view, and the table of all backends that leads to it.

const conventionLines = () => [...byId("conventions").querySelectorAll("tr[data-row]")];

function filterBackends(view, keptFor) {
  for (const line of conventionLines()) {
    const row = rowByKey.get(line.dataset.row);
    const kept = keptFor(row);
    const matches = (bucket) => keepsBucket(view, bucket) && bucket.cases.some((place) => kept[place]);
    line.hidden = isNarrowed(view) && !row.buckets.some(matches);
  }
}

function drawBackend(view, keptFor) {
  const row = rowByKey.get(view.backend);
  const found = sightings([row], view, keptFor);
  const missed = row.answers.missed.map((place) => answers.lines[place]);
  const block = (id, title, ...content) => el("div", { id }, el("h3", { class: "tier" }, title), content);
  const returns = conventionFacts(row);
  const summary = el(
    "div",
    { class: "columns" },
    block("supports", "What it supports", supportFacts(row)),
    el(
      "div",
      {},
      returns && block("returns", "What it returns", returns),
      block("properties", "Properties", propertyFacts(row, view)),
    ),
  );
  byId("backend").replaceChildren(
    el(
      "div",
      {},
      el("h2", {}, row.name, rowBadges(row)),
      el("p", { class: "lead" }, `${row.library} ${row.version ?? ""} · ${row.date}`),
      row.warnings.map((warning) => el("p", { class: "banner" }, warning)),
      rowFacts(row),
      el("div", { id: "relatives" }, relativeFacts(row)),
      summary,
      el("h2", {}, found.size ? plural(found.size, "distinct fault") : "No check that was made failed"),
      findingList(found, view),
      missed.length > 0 && block("missed", "Known faults that no run here met", faultList(missed, view)),
    ),
  );
}

function relativeFacts({ answers: { relatives, changes } }) {
  const rowLink = ([key, label]) => el("a", { href: backendLink({ key }) }, label);
  const changeLink = ([number, span, summary]) => el("div", {}, el("a", { href: `#change-${number}` }, span), ` ${summary}`);
  return facts([
    ["What changed", changes.length > 0 && changes.map(changeLink)],
    ...Object.entries(relatives).map(([heading, links]) => [heading, listed(links.map(rowLink))]),
  ]);
}

function supportFacts(row) {
  if (row.onlyMerges) return el("p", {}, "It merges states, and computes no attention.");
  const isDim = ([need]) => need.startsWith("d=");
  const named = ([, words, title]) => el("span", { title }, words);
  const dim = ([need, , title]) => el("span", { title }, need.slice(2));
  return facts(
    Object.entries(row.answers.support).map(([standing, supports]) => {
      const dims = supports.filter(isDim).map(dim);
      const others = supports.filter((support) => !isDim(support)).map(named);
      return [standing, [listed(others), dims.length > 0 && el("div", {}, "head dims ", listed(dims))]];
    }),
  );
}

// The row's line in the table of conventions, turned on its side.
function conventionFacts(row) {
  const [, ...heads] = byId("conventions").querySelectorAll("thead th");
  const own = conventionLines().find((line) => line.dataset.row === row.key);
  if (!own) return null; // a model's run, for which another row of the backend speaks
  const [, ...cells] = own.cells;
  let column = 0;
  return facts(
    cells.map((cell) => {
      const name = cell.colSpan > 1 ? "LSE" : heads[column].textContent;
      column += cell.colSpan;
      return [name, cell.textContent.trim() && [...cell.cloneNode(true).childNodes]];
    }),
  );
}

function propertyFacts(row, view) {
  return facts(
    Object.entries(row.answers.spotChecks).map(([clause, counts]) => {
      const said = ([mark, cases]) => [chip(mark), ` ${data.looks[mark].label} on ${plural(cases, "case")}`];
      const parts = Object.entries(counts).map(said);
      const name = el(
        "a",
        { href: viewLink({ ...view, row: row.key, cell: clause, fault: "" }), title: data.clauses[clause].promise },
        clause,
      );
      const claimed = row.claims.includes(clause) && [" ", el("span", { class: "badge" }, "claimed")];
      return [name, [parts.length ? listed(parts) : el("span", { class: "muted" }, "not tested"), claimed]];
    }),
  );
}
