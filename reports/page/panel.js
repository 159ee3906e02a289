// The panel that a cell opens: its buckets, one card a cause.

const panel = byId("panel");
const LISTED = 100;

const caseAt = (bucket, i) => data.cases[bucket.cases[i]].id;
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
  const all = bucketsIn(row, view, kept);
  const found = all.filter((bucket) => keepsBucket(view, bucket));
  const follows = (bucket) => Number(Boolean(bucket.details[bucket.picks[0]]?.follows));
  const failures = found.filter((f) => isTrouble(f.mark)).sort((a, b) => follows(a) - follows(b) || worstFirst(a, b));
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
    failures.map((bucket) => failureCard(row, view, bucket)),
    found.filter((bucket) => bucket.mark === "varies").map((bucket) => variesCard(view, bucket)),
    found.filter((bucket) => bucket.mark === "pass").map((bucket) => passCard(view, bucket)),
    declinedCard(found.filter((bucket) => bucket.mark === "unsupported")),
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

function card(mark, label, tags, cases, ...content) {
  const head = el(
    "header",
    {},
    el("h3", {}, chip(mark), " ", label),
    tags.filter(Boolean).map((tag) => el("span", { class: "badge" }, tag)),
    el("span", { class: "cases" }, plural(cases, "case")),
  );
  return el("article", { class: `card ${mark}` }, head, content);
}

function failureCard(row, view, bucket) {
  const { known, picks, mark } = bucket;
  const smallest = caseAt(bucket, picks[0]);
  const detail = bucket.details[picks[0]];
  // Past the cases that keep their own details, the bucket's first case stands in, and is named.
  const { message, explanation, element, ratio, follows, fixup } = detail ?? bucket.details[0];
  const id = el("code", {}, smallest);
  const cellLink = (clause) => el("a", { href: viewLink({ ...view, by: "", cell: clause }) }, clause);
  const others = bucket.others.filter((clause) => clause !== follows);
  // A recorded reason explains what no hypothesis did.
  const diagnosed = !(known && bucket.diagnosis === "unexplained");
  return card(
    mark,
    data.looks[mark].label,
    [view.by && bucket.clause, bucket.outcome !== "fail" && bucket.outcome, diagnosed && bucket.diagnosis],
    picks.length,
    diagnosed && el("p", { class: "diagnosis" }, sentence(explanation) || message),
    known && el("p", { class: "known" }, el("b", {}, `Known (${mark}): `), known.reason, " ", upstream(known.link)),
    facts([
      ["Follows from", follows && ["the failure of ", cellLink(follows), " on the same case"]],
      ["Also breaks", others.length > 0 && others.flatMap((clause, i) => [i ? ", " : "", cellLink(clause)])],
      ["Smallest case", [id, " ", copyButton("Copy", id)]],
      ["Values from", !detail && el("code", {}, caseAt(bucket, 0))],
      ["Seen", explanation && message],
      ["At", element && el("code", {}, element[0])],
      ["Expected", element && el("code", { class: "expected" }, element[1])],
      ["Actual", element && el("code", { class: "actual" }, element[2])],
      ["Worst error", ratio > BUDGET_LIMIT && `${number(+(ratio / BUDGET_LIMIT).toPrecision(3))} times the limit`],
      ["LSE fix-up", fixup],
    ]),
    bucket.picture && drawPicture(bucket.picture, smallest),
    reproBlock(row, bucket.script, smallest),
    picks.length > 1 && caseList(bucket),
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

function caseList(bucket) {
  const { picks } = bucket;
  const items = picks
    .slice(0, LISTED)
    .map((i) =>
      el("li", {}, el("code", {}, caseAt(bucket, i)), el("div", { class: "muted" }, bucket.details[i]?.message)),
    );
  const title =
    picks.length > LISTED ? `The ${LISTED} smallest cases (search to find others)` : `All ${picks.length} cases`;
  return el("details", {}, el("summary", {}, title), el("ul", {}, items));
}

function passCard(view, bucket) {
  return card("pass", "pass", [view.by && bucket.clause], bucket.picks.length, drawBudget(bucket));
}

function variesCard(view, bucket) {
  const [smallest, message] = bucket.example;
  const example = el("p", {}, "On ", el("code", {}, smallest), el("span", { class: "muted" }, `: ${message}`));
  const said = el("p", {}, `Not claimed, so not a failure: ${bucket.reason}.`);
  return card("varies", data.looks.varies.label, [view.by && bucket.clause], bucket.picks.length, said, example);
}

function declinedCard(buckets) {
  if (!buckets.length) return null;
  const reasons = new Map();
  for (const bucket of buckets) {
    const text = `${bucket.outcome === "refused" ? "Refused: " : ""}${bucket.reason || "no reason given"}`;
    if (!reasons.has(text)) reasons.set(text, new Set());
    for (const i of bucket.picks) reasons.get(text).add(bucket.cases[i]);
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
