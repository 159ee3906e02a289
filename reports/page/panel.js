// The panel that a cell opens: its findings, one card a cause.

const panel = byId("panel");
const LISTED = 100;

const caseAt = (finding, i) => data.cases[finding.cases[i]].id;
const shellWord = (word) => (/^[\w=,:+./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
// Diagnoses come as clauses. A first word such as dQ keeps its case.
const sentence = (text) => text?.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
const facts = (pairs) =>
  el(
    "dl",
    {},
    pairs.filter(([, value]) => value).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
  );

function drawPanel(row, view, kept) {
  const all = findingsIn(row, view, kept);
  const found = all.filter((finding) => keepsFinding(view, finding));
  const follows = (finding) => Number(Boolean(finding.details[finding.picks[0]]?.follows));
  const failures = found.filter((f) => isTrouble(f.status)).sort((a, b) => follows(a) - follows(b) || worstFirst(a, b));
  const filters = [view.dtype, view.family, view.outcome, view.new && "only new", view.q].filter(Boolean);
  const unfiltered = viewLink({ by: view.by, library: view.library, row: view.row, cell: view.cell });
  const close = el("button", { type: "button", autofocus: "", click: () => panel.close() }, "Close");
  const title = el("h2", { id: "panel-title" }, row.name, " ", el("span", { class: "muted" }, "/"), " ", view.cell);
  const body = el(
    "div",
    { class: "body" },
    el(
      "p",
      { class: "lead" },
      view.by ? `Every clause, on the ${view.cell} cases.` : `The contract: ${data.clauses[view.cell]}`,
    ),
    row.labels.map(([word, detail]) => el("p", { class: "note" }, el("span", { class: "badge" }, word), " ", detail)),
    row.warnings.map((warning) => el("p", { class: "banner" }, warning)),
    filters.length > 0 &&
      el("p", { class: "banner" }, `Filtered: ${filters.join(", ")}. `, el("a", { href: unfiltered }, "Show all")),
    !all.length && el("p", {}, "Not run: no case here was checked on this backend."),
    failures.map((finding) => failureCard(row, view, finding)),
    found.filter((finding) => finding.status === "pass").map((finding) => passCard(view, finding)),
    declinedCard(found.filter((finding) => finding.status === "unsupported")),
    el("h3", {}, "About this row"),
    facts([
      ["Entry point", row.entry_point && el("code", {}, row.entry_point)],
      ["Kernel underneath", row.underneath],
      ["Device", [row.device, row.arch !== row.device && row.arch].filter(Boolean).join(", ")],
      ["Commit", row.commit],
    ]),
    el(
      "p",
      { class: "muted" },
      "To dispute this cell, run its script and open an issue on the attn-conformance tracker with the output.",
    ),
  );
  const about = [`${row.library} ${row.version ?? ""}`, row.device].filter(Boolean).join(" · ");
  const subtitle = [about, " · ", el("span", { class: "nowrap" }, row.date)];
  panel.replaceChildren(el("header", {}, el("div", {}, title, el("div", { class: "muted" }, subtitle)), close), body);
}

function card(status, label, tags, cases, ...content) {
  const head = el(
    "header",
    {},
    el("h3", {}, chip(status), " ", label),
    tags.filter(Boolean).map((tag) => el("span", { class: "badge" }, tag)),
    el("span", { class: "cases" }, plural(cases, "case")),
  );
  return el("article", { class: `card ${status}` }, head, content);
}

function failureCard(row, view, finding) {
  const { known, picks, status } = finding;
  const smallest = caseAt(finding, picks[0]);
  const detail = finding.details[picks[0]];
  // Past the cases that keep their own details, the finding's first case stands in, and is named.
  const { message, explanation, element, ratio, follows, fixup } = detail ?? finding.details[0];
  const id = el("code", {}, smallest);
  const cause = follows && el("a", { href: viewLink({ ...view, by: "", cell: follows }) }, follows);
  // A recorded reason explains what no hypothesis did.
  const diagnosed = !(known && finding.diagnosis === "unexplained");
  return card(
    status,
    data.looks[status].label,
    [view.by && finding.clause, finding.outcome !== "fail" && finding.outcome, diagnosed && finding.diagnosis],
    picks.length,
    diagnosed && el("p", { class: "diagnosis" }, sentence(explanation) || message),
    known && el("p", { class: "known" }, el("b", {}, `Known (${status}): `), known.reason, " ", upstream(known.link)),
    facts([
      ["Follows from", cause && ["the failure of ", cause, " on the same case"]],
      ["Smallest case", [id, " ", copyButton("Copy", id)]],
      ["Values from", !detail && el("code", {}, caseAt(finding, 0))],
      ["Seen", explanation && message],
      ["At", element && el("code", {}, element[0])],
      ["Expected", element && el("code", { class: "expected" }, element[1])],
      ["Actual", element && el("code", { class: "actual" }, element[2])],
      ["Worst error", ratio > BUDGET_LIMIT && `${number(+(ratio / BUDGET_LIMIT).toPrecision(3))} times the limit`],
      ["LSE fix-up", fixup],
    ]),
    finding.picture && drawPicture(finding.picture, smallest),
    reproBlock(row, finding.script, smallest),
    picks.length > 1 && caseList(finding),
  );
}

function upstream(link) {
  return link && el("a", { href: link, target: "_blank", rel: "noreferrer", title: link }, "Upstream ↗");
}

function reproBlock(row, script, smallest) {
  const blocks = [];
  if (script) {
    const text = el("pre", { tabindex: 0 }, script.text);
    const summary = el(
      "summary",
      {},
      "Repro script",
      script.case !== smallest && [" for ", el("code", {}, script.case)],
    );
    blocks.push(el("div", { class: "repro" }, el("details", {}, summary, text), copyButton("Copy script", text)));
  }
  if (script?.case !== smallest) {
    const command = el(
      "code",
      {},
      `attn-conformance repro --backend ${shellWord(row.name)} --case ${shellWord(smallest)}`,
    );
    blocks.push(el("div", { class: "repro" }, el("p", {}, command), copyButton("Copy command", command)));
  }
  return blocks;
}

function caseList(finding) {
  const { picks } = finding;
  const items = picks
    .slice(0, LISTED)
    .map((i) =>
      el("li", {}, el("code", {}, caseAt(finding, i)), el("div", { class: "muted" }, finding.details[i]?.message)),
    );
  const title =
    picks.length > LISTED ? `The ${LISTED} smallest cases (search to find others)` : `All ${picks.length} cases`;
  return el("details", {}, el("summary", {}, title), el("ul", {}, items));
}

function passCard(view, finding) {
  return card("pass", "pass", [view.by && finding.clause], finding.picks.length, drawBudget(finding));
}

function declinedCard(findings) {
  if (!findings.length) return null;
  const reasons = new Map();
  for (const finding of findings) {
    const text = `${finding.outcome === "refused" ? "Refused: " : ""}${finding.reason || "no reason given"}`;
    if (!reasons.has(text)) reasons.set(text, new Set());
    for (const i of finding.picks) reasons.get(text).add(finding.cases[i]);
  }
  const sorted = [...reasons].sort(([, a], [, b]) => b.size - a.size);
  const lines = sorted.slice(0, LISTED).map(([text, places]) => {
    const example = `For example: ${data.cases[places.values().next().value].id}`;
    return el("tr", { title: example }, el("td", {}, number(places.size)), el("td", {}, text));
  });
  const total = new Set(sorted.flatMap(([, places]) => [...places])).size;
  const more =
    sorted.length > LISTED && el("p", { class: "muted" }, `And ${plural(sorted.length - LISTED, "more reason")}.`);
  return card("unsupported", "unsupported", [], total, el("table", { class: "reasons" }, lines), more);
}
