// The panel that a cell opens: its buckets, one card a cause.

const panel = byId("panel");
const LISTED = 100;

const caseAt = (bucket, i) => data.cases[bucket.cases[i]].id;
const shellWord = (word) => (/^[\w=,:+./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
// Diagnoses come as clauses. A first word such as dQ, or a result's name such as lse, keeps its case.
const sentence = (text) => text?.replace(/^(?!(?:out|lse|d[qkv]|dbias|dsinks) )[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
const facts = (pairs) =>
  el(
    "dl",
    {},
    pairs.filter(([, value]) => value).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
  );

function drawPanel(row, view, kept) {
  const all = bucketsIn(row, view, kept);
  const found = all.filter((bucket) => keepsBucket(view, bucket));
  const counted = found.filter((bucket) => !isBesideFamilies(view, bucket));
  // A clause's cell keeps each diagnosis apart. Elsewhere a fault is one card, however many clauses it breaks.
  const faults = [...byFault(found).values()];
  const failures = view.by || view.fault ? faults : faults.flat().map((bucket) => [bucket]);
  const passes = counted.filter((bucket) => bucket.mark === "pass");
  const filters = [view.dtype, view.family, view.outcome, view.new && "only new", view.q].filter(Boolean);
  const unfiltered = viewLink({ ...view, dtype: "", family: "", outcome: "", new: "", q: "" });
  const close = el("button", { type: "button", click: () => panel.close() }, "Close");
  const subject = view.cell && [" ", el("span", { class: "muted" }, "/"), " ", view.cell];
  const title = el("h2", { id: "panel-title" }, row.name, subject);
  const body = el(
    "div",
    { class: "body", tabindex: 0, autofocus: "", role: "region", "aria-labelledby": "panel-title" },
    view.cell &&
      el("p", { class: "lead" }, view.by ? familyTally(row, view, kept) : `The contract: ${data.clauses[view.cell].promise}`),
    counted.length < found.length && el("p", { class: "lead" }, byId("family-note").lastChild.textContent),
    row.labels.map(([word, detail]) => el("p", { class: "note" }, el("span", { class: "badge" }, word), " ", detail)),
    row.warnings.map((warning) => el("p", { class: "banner" }, warning)),
    filters.length > 0 &&
      el("p", { class: "banner" }, `Filtered: ${filters.join(", ")}. `, el("a", { href: unfiltered }, "Show all")),
    !all.length &&
      el("p", {}, view.fault ? "The filter has no case of it." : "Not run: no case here was checked on this backend."),
    failures.map((buckets) => failureCard(row, view, buckets)),
    found.filter((bucket) => bucket.mark === "varies").map((bucket) => variesCard(view, bucket)),
    passes.length > 0 && (view.by ? familyPasses(passes) : passes.map(passCard)),
    found.filter((bucket) => bucket.mark === "unjudged").map((bucket) => unjudgedCard(view, bucket)),
    declinedCard(found.filter((bucket) => bucket.mark === "unsupported")),
    el("h3", {}, "About this row"),
    rowFacts(row),
    el(
      "p",
      {},
      el("a", { href: backendLink(row) }, `All about ${row.name}`),
      " · ",
      el("a", { href: "#dispute" }, "Dispute this"),
    ),
  );
  const about = [`${row.library} ${row.version ?? ""}`, row.device].filter(Boolean).join(" · ");
  const subtitle = [about, " · ", el("span", { class: "nowrap" }, row.date)];
  const heading = el("div", {}, title, el("div", { class: "muted" }, subtitle));
  panel.replaceChildren(el("header", {}, heading, el("div", { class: "buttons" }, linkButton(), close)), body);
}

const backendLink = (row) => viewLink({ view: "backend", backend: row.key });

function rowFacts(row) {
  return facts([
    ["Entry point", row.entry_point && el("code", {}, row.entry_point)],
    ["Kernel underneath", row.underneath],
    ["Device", [row.device, row.arch !== row.device && row.arch].filter(Boolean).join(", ")],
    ["Commit", row.commit],
    ["Model", row.model],
    ["RMS error where the output passes", row.measured],
  ]);
}

// The numbers of the family's cell, which add up. The cards overlap, since one case can have several faults.
function familyTally(row, view, kept) {
  const counts = tally(row, view, kept).get(view.cell)?.counts ?? {};
  const parts = MARKS.filter((mark) => counts[mark]).map((mark) => `${number(counts[mark])} ${data.looks[mark].label}`);
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  if (!total) return "";
  return `${plural(total, "case")}, each at its worst: ${parts.join(" + ")}. A case can be on several cards below.`;
}

function familyPasses(buckets) {
  const lines = buckets.map((bucket) =>
    el("tr", {}, el("td", {}, number(bucket.picks.length)), el("td", {}, bucket.clause)),
  );
  return card("pass", "passes, by clause", [], 0, el("table", { class: "reasons" }, lines));
}

function card(mark, label, tags, cases, ...content) {
  const head = el(
    "header",
    {},
    el("h3", {}, chip(mark), " ", label),
    tags.filter(Boolean).map((tag) => el("span", { class: "badge" }, tag)),
    cases > 0 && el("span", { class: "cases" }, plural(cases, "case")),
  );
  return el("article", { class: `card ${mark}` }, head, content);
}

function failureCard(row, view, buckets) {
  const [bucket] = buckets;
  const { known, picks, mark } = bucket;
  const smallest = caseAt(bucket, picks[0]);
  const detail = bucket.details[picks[0]];
  // Past the cases that keep their own details, the bucket's first case stands in, and is named.
  const { message, explanation, element, error, follows, fixup } = detail ?? bucket.details[0];
  const id = caseId(smallest);
  const cellLink = (clause) => el("a", { href: viewLink({ ...view, by: "", fault: "", cell: clause }) }, clause);
  const others = bucket.others.filter((clause) => clause !== follows);
  // A recorded reason explains what no hypothesis did.
  const diagnosed = !(known && bucket.diagnosis === "unexplained");
  const scripts = buckets.map((each) => each.script).filter((script) => script && isKept(script.case, buckets));
  return card(
    mark,
    data.looks[mark].label,
    [
      (view.by || view.fault) && bucket.clause,
      bucket.outcome !== "fail" && bucket.outcome,
      diagnosed && bucket.diagnosis,
    ],
    placesIn(buckets).size,
    diagnosed && el("p", { class: "diagnosis" }, sentence(explanation) || message),
    known && el("p", { class: "known" }, el("b", {}, `Known (${mark}): `), known.headline, " ", upstream(known.link)),
    facts([
      ...(known?.facts ?? []),
      ["Follows from", follows && ["the failure of ", cellLink(follows), " on the same case"]],
      ["Also breaks", others.length > 0 && listed(others.map(cellLink))],
      ["Smallest case", [id, " ", copyButton("Copy", id)]],
      ["Values from", !detail && caseId(caseAt(bucket, 0))],
      ["Seen", explanation && message],
      ["Worst row", error],
      ["At", element && el("code", {}, element[0])],
      ["Expected", element && el("code", { class: "expected" }, element[1])],
      ["Actual", element && el("code", { class: "actual" }, element[2])],
      ["LSE fix-up", fixup],
      bucket.perhaps ? ["Perhaps part of", findingLink(view, row, bucket.fault)] : perhapsFact(buckets),
    ]),
    bucket.picture && drawPicture(bucket.picture, smallest),
    reproBlock(row, scripts[0], smallest, bucket),
    issueBlock(row, bucket.fault, smallest),
    picks.length > 1 && caseList(bucket),
  );
}

function findingLink(view, row, fault) {
  const { title } = data.findings.find((finding) => finding.id === fault);
  return el("a", { href: faultLink({ ...view, by: "" }, row, fault) }, sentence(title));
}

const isKept = (id, buckets) => buckets.some((bucket) => bucket.picks.some((i) => caseAt(bucket, i) === id));

function upstream(link) {
  const [, project, report] = link?.match(/github\.com\/[^/]+\/([^/]+)\/\w+\/(\d+)$/) ?? [];
  const label = project ? `${project} ${report} ↗` : "Upstream ↗";
  return link && el("a", { href: link, target: "_blank", rel: "noreferrer", title: link }, label);
}

function reproBlock(row, script, smallest, { clause, unscripted }) {
  if (!script && unscripted) return el("div", { class: "repro muted" }, unscripted.trial);
  const blocks = [];
  if (script) {
    const text = el("pre", { tabindex: 0 }, script.text);
    const summary = el("summary", {}, "Repro script", script.case !== smallest && [" for ", caseId(script.case)]);
    const trial = el("div", { class: "muted" }, script.trial);
    blocks.push(el("div", { class: "repro" }, el("details", {}, summary, trial, text), copyButton("Copy script", text)));
  }
  if (unscripted?.case === smallest) {
    blocks.push(el("div", { class: "repro muted" }, `On the smallest case: ${unscripted.trial}`));
  } else if (script?.case !== smallest) {
    const check = `--backend ${shellWord(row.source)} --case ${shellWord(smallest)} --clause ${clause}`;
    const command = caseId(`attn-conformance repro ${check}`);
    blocks.push(el("div", { class: "repro" }, el("p", {}, command), copyButton("Copy command", command)));
  }
  return blocks;
}

// An issue is about the whole fault, so no filter takes it away.
function issueBlock(row, fault, smallest) {
  const issue = row.buckets.find((bucket) => bucket.fault === fault && bucket.issue)?.issue;
  if (!issue) return null;
  const text = el("pre", { tabindex: 0 }, issue.text);
  const example = issue.case !== smallest && [", with the example ", caseId(issue.case)];
  const summary = el("summary", {}, "Issue text, in Markdown, for the kernel's maintainers", example);
  return el("div", { class: "repro issue" }, el("details", {}, summary, text), copyButton("Copy issue", text));
}

function caseList(bucket) {
  const { picks } = bucket;
  const items = picks
    .slice(0, LISTED)
    .map((i) => el("li", {}, caseId(caseAt(bucket, i)), el("div", { class: "muted" }, bucket.details[i]?.message)));
  const title =
    picks.length > LISTED
      ? `The ${LISTED} smallest cases (search to find others)`
      : `All ${picks.length} cases of ${bucket.clause}`;
  return el("details", {}, el("summary", {}, title), el("ul", {}, items));
}

function passCard(bucket) {
  return card("pass", "pass", [], bucket.picks.length, drawBudget(bucket));
}

function variesCard(view, bucket) {
  const [smallest, message] = bucket.example;
  const example = el("p", {}, "On ", caseId(smallest), el("span", { class: "muted" }, `: ${message}`));
  const said = el("p", {}, `Not claimed, so not a failure: ${bucket.reason}.`);
  return card("varies", data.looks.varies.label, [view.by && bucket.clause], bucket.picks.length, said, example);
}

function unjudgedCard(view, bucket) {
  const example = el("p", {}, "On ", caseId(caseAt(bucket, 0)), el("span", { class: "muted" }, `: ${bucket.reason}`));
  return card("unjudged", data.looks.unjudged.label, [view.by && bucket.clause], bucket.picks.length, example);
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
