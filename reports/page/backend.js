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
  const siblings = data.rows.filter((other) => other.name === row.name && other !== row);
  const links = siblings.map((other) =>
    el("a", { href: backendLink(other) }, `${other.version ?? ""} on ${other.device}`),
  );
  const block = (id, title, ...content) => el("div", { id }, el("h3", { class: "tier" }, title), content);
  const summary = el(
    "div",
    { class: "columns" },
    block("supports", "What it supports", supportFacts(row)),
    el(
      "div",
      {},
      block("returns", "What it returns", conventionFacts(row)),
      block("properties", "Properties", propertyFacts(row, view, keptFor(row))),
    ),
  );
  byId("backend").replaceChildren(
    el(
      "div",
      {},
      el("h2", {}, row.name, rowBadges(row)),
      el(
        "p",
        { class: "lead" },
        `${row.library} ${row.version ?? ""} · ${row.date}`,
        links.length > 0 && [" · also run: ", listed(links)],
      ),
      row.warnings.map((warning) => el("p", { class: "banner" }, warning)),
      rowFacts(row),
      summary,
      el("h2", {}, found.size ? plural(found.size, "distinct fault") : "No check that was made failed"),
      findingList(found, view),
    ),
  );
}

function supportFacts(row) {
  const standings = [...Object.keys(NEEDS), ...fieldValues("dtype"), ...fieldValues("d")].map((need) => {
    const { passed, judged } = evidence(row, [need]);
    const reason = refusal(row, need);
    return { need, reason, standing: passed.length ? "passed" : judged ? "failed" : reason ? "declined" : "untested" };
  });
  const named = (standing) => {
    const chosen = standings.filter((each) => each.standing === standing);
    const dims = chosen.filter(({ need }) => need.startsWith("d=")).map(({ need }) => need.slice(2));
    const others = chosen.filter(({ need }) => !need.startsWith("d="));
    const words = others.map(({ need, reason }) =>
      el("span", standing === "declined" ? { title: reason } : {}, needWords(need)),
    );
    return chosen.length > 0 && [listed(words), dims.length > 0 && el("div", {}, `head dims ${dims.join(", ")}`)];
  };
  return facts([
    ["Passed cases with", named("passed")],
    ["Failed every case with", named("failed")],
    ["Declines", named("declined")],
    ["Not tested with", named("untested")],
  ]);
}

// The row's line in the table of conventions, turned on its side.
function conventionFacts(row) {
  const [, ...heads] = byId("conventions").querySelectorAll("thead th");
  const [, ...cells] = conventionLines().find((line) => line.dataset.row === row.key).cells;
  let column = 0;
  return facts(
    cells.map((cell) => {
      const name = cell.colSpan > 1 ? "LSE" : heads[column].textContent;
      column += cell.colSpan;
      return [name, cell.textContent.trim() && [...cell.cloneNode(true).childNodes]];
    }),
  );
}

function propertyFacts(row, view, kept) {
  const cells = tally(row, view, kept);
  const spotChecks = Object.keys(data.clauses).filter((clause) => data.clauses[clause].spot_check);
  return facts(
    spotChecks.map((clause) => {
      const counts = cells.get(clause)?.counts ?? {};
      const marks = MARKS.filter((mark) => counts[mark] && (mark !== "unsupported" || !cells.get(clause).judged));
      const parts = marks.map((mark) => [chip(mark), ` ${data.looks[mark].label} on ${plural(counts[mark], "case")}`]);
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
