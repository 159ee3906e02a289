// The findings: a card for each distinct fault, with the backends and versions that have it.

// For each fault that the view keeps, the rows that have it and their buckets.
function sightings(rows, view, keptFor) {
  const found = rows.flatMap((row) => {
    const kept = keptFor(row);
    const failures = row.buckets.filter((bucket) => bucket.fault && keepsBucket(view, bucket));
    return [...byFault(picked(failures, (place) => kept[place]))].map(([fault, buckets]) => ({ fault, row, buckets }));
  });
  return grouped(found, (sighting) => sighting.fault);
}

function drawFindings(view, keptFor) {
  const found = sightings(data.rows, view, keptFor);
  const backends = new Set([...found.values()].flat().map((sighting) => sighting.row.name));
  const matrix = el("a", { href: viewLink({ ...view, view: "matrix" }) }, "The matrix");
  const lead = found.size
    ? `${plural(found.size, "distinct fault")} on ${plural(backends.size, "backend")}. A version opens the details.`
    : [
        isNarrowed(view) ? "No fault matches these filters" : "No check failed",
        ", which clears only what was run. ",
        matrix,
        " shows what was.",
      ];
  byId("findings").replaceChildren(
    el("div", {}, el("h2", {}, "Findings"), el("p", { class: "lead" }, lead), findingList(found, view)),
  );
}

function findingList(found, view) {
  const tiers = grouped(
    data.findings.filter((finding) => found.has(finding.id)),
    (finding) => finding.tier,
  );
  return [...tiers].map(([tier, findings]) => [
    el("h3", { class: "tier" }, data.tiers[tier], " ", el("span", { class: "badge" }, number(findings.length))),
    findings.map((finding) => findingCard(finding, found.get(finding.id), view)),
  ]);
}

const faultLink = (view, row, fault) => viewLink({ ...view, row: row.key, cell: "", fault });

const smallestIn = (buckets) => data.cases[[...placesIn(buckets)].reduce((a, b) => Math.min(a, b))].id;

function perhapsFact(buckets) {
  const unsure = buckets.filter((bucket) => bucket.perhaps);
  const clauses = [...new Set(unsure.map((bucket) => bucket.clause))].join(", ");
  const extent = `${clauses} on ${plural(placesIn(unsure).size, "case")}, from `;
  return ["Perhaps the same fault", unsure.length > 0 && [extent, caseId(smallestIn(unsure))]];
}

// A filter can leave a bucket without its worst case, and the worst of the others is then not known.
function worstFact(buckets) {
  const sized = buckets.map((bucket) => bucket.worst).filter(Boolean);
  sized.sort((a, b) => b.size - a.size);
  const [worst] = sized;
  return ["Worst case", worst && isKept(worst.case, buckets) && [caseId(worst.case), `, ${worst.words}`]];
}

// One fault has another kind, report and fix in each library, so a card has only those of the rows that it lists.
function findingCard(finding, seen, view) {
  const buckets = seen.flatMap((sighting) => sighting.buckets);
  const places = placesIn(buckets);
  const sure = buckets.filter((bucket) => !bucket.perhaps);
  const smallest = smallestIn(sure.length ? sure : buckets);
  const clauses = Object.keys(data.clauses).filter((clause) => buckets.some((bucket) => bucket.clause === clause));
  const endings = new Set(
    buckets.map((bucket) => bucket.outcome).filter((outcome) => !["fail", "error"].includes(outcome)),
  );
  const pictures = buckets.map((bucket) => bucket.picture).filter((each) => each && isKept(each.case, buckets));
  const picture = pictures.find((each) => each.kind === "mask") ?? pictures[0];
  const isCounted = places.size < finding.cases && !finding.reason;
  const [{ mark }] = [...(sure.length ? sure : buckets)].sort(worstFirst);
  const recorded = (field) => [...new Set(sure.map((bucket) => bucket.known?.[field]).filter(Boolean))];
  const links = listed(recorded("link").map(upstream), " ");
  const text = el(
    "div",
    {},
    el("p", { class: "diagnosis" }, sentence(finding.title)),
    finding.reason && el("p", { class: "reason" }, finding.reason),
    facts([
      ["Backends", [...grouped(seen, ({ row }) => row.name).values()].map((group) => backendVersions(group, view))],
      ["Trigger", [finding.trigger, isCounted && " That counts every backend, unfiltered."]],
      ["Sent by models", finding.sent],
      ["Fixed in", recorded("fixedIn").join(", ")],
      ["Breaks", clauses.join(", ")],
      ["Smallest case", caseId(smallest)],
      worstFact(buckets),
      perhapsFact(buckets),
      ["Upstream", links.length ? links : mark === "bug" && "No report is linked."],
    ]),
  );
  const body = el("div", { class: "beside" }, text, picture && drawPicture(picture, smallest));
  const node = card(mark, data.looks[mark].label, [...endings], places.size, body);
  node.classList.add("finding");
  return node;
}

// A model's run is named only where no other run of that version shows the fault.
function backendVersions(all, view) {
  const isSpokenFor = (row) => all.some((other) => !other.row.model && other.row.version === row.version);
  const seen = all.filter(({ row }) => !row.model || !isSpokenFor(row));
  const versions = seen.map(({ row, fault }) => {
    const twins = seen.filter((other) => other.row.version === row.version).length > 1;
    const own = twins || row.model ? row.key.slice(row.name.length + 1).replaceAll("@", " ") : row.version || "details";
    const label = row.underneath.startsWith("cuDNN ") ? `${own} on ${row.underneath}` : own;
    return el("a", { href: faultLink(view, row, fault), "aria-label": `${row.name} ${label}: details` }, label);
  });
  const [{ row }] = seen;
  const name = el("a", { href: backendLink(seen.at(-1).row), class: "name" }, row.name);
  return el(
    "span",
    { class: "backend" },
    name,
    row.private && [" ", el("span", { class: "badge" }, "private")],
    " ",
    listed(versions),
  );
}
