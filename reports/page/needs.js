// Answers, from a row's verdicts, whether it was tested on a set of needs and which of its faults bear on them.

// A need is a trait of a case, a field of its id such as d=128, or a result that these clauses judge.
const RESULTS = { lse: "lse", backward: "grad" };
const NEEDS = {
  page: "paged KV",
  window: "window",
  lse: "LSE",
  sinks: "sinks",
  fp8: "fp8 KV",
  backward: "backward",
  causal: "causal",
  decode: "decode",
  prefill: "prefill",
  gqa: "GQA",
  ragged: "ragged batches",
  softcap: "softcap",
  alibi: "ALiBi",
  chunk: "chunks",
  mask: "boolean mask",
  bias: "bias",
  latent: "MLA",
  "fp8-q": "fp8 Q",
  append: "appending",
  topk: "top-k",
  dropout: "dropout",
};
// A caller meets these only by asking for them. Paging is not one: a paged kernel runs every case on pages.
const OPT_IN = [
  ...["window", "sinks", "fp8", "softcap", "alibi", "chunk", "mask", "bias"],
  ...["fp8-q", "append", "topk", "dropout"],
];

const isResult = (need) => Object.hasOwn(RESULTS, need);
const needWords = (need) => NEEDS[need] ?? data.traits[need] ?? need.replace("dtype=", "");
const fieldValues = (key) => {
  const fields = new Set(data.cases.map((item) => item.fields.find((field) => field.startsWith(`${key}=`))));
  return [...fields].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
};

const matchesByTerms = new Map();

// A paged kernel runs every case on pages, whether or not its id gives a page size.
function casesWith(row, needs) {
  const terms = needs.filter((need) => !isResult(need) && !(need === "page" && row.layout === "paged"));
  if (!matchesByTerms.has(`${terms}`)) {
    const matches = Uint8Array.from(data.cases, (item) => terms.every((term) => item.terms.has(term)));
    matchesByTerms.set(`${terms}`, matches);
  }
  return matchesByTerms.get(`${terms}`);
}

// Of the cases that have all the needs: those that passed, and how many were judged on every result.
function evidence(row, needs) {
  const matching = casesWith(row, needs);
  const clauses = ["output", ...needs.filter(isResult).map((need) => RESULTS[need])];
  const judgements = new Uint8Array(matching.length);
  const passes = new Uint8Array(matching.length);
  const failed = new Set();
  for (const bucket of row.buckets) {
    const died = bucket.clause === "completes" && bucket.fault && bucket.mark !== "error";
    if (!died && (!clauses.includes(bucket.clause) || bucket.mark === "error" || !isEvidence(bucket.mark))) continue;
    for (const place of bucket.cases) {
      if (!matching[place]) continue;
      if (died) failed.add(place);
      else judgements[place]++;
      if (bucket.mark === "pass") passes[place]++;
    }
  }
  const places = [...matching.keys()];
  const passed = places.filter((place) => passes[place] >= clauses.length && !failed.has(place));
  return {
    passed,
    judged: places.filter((place) => judgements[place] >= clauses.length || failed.has(place)).length,
  };
}

const declines = (row, clause) =>
  row.buckets.filter((bucket) => bucket.clause === clause && bucket.mark === "unsupported");

// The reason that a row gives for declining a need, if it was never judged on it. A reason that it also gives for cases
// without the need is about something else, such as the dtype that those cases happen to have.
function refusal(row, need) {
  if (evidence(row, [need]).judged) return null;
  const matching = casesWith(row, [need]);
  const general = declines(row, "completes"); // the one clause that a declined case always has
  const bucket = isResult(need)
    ? declines(row, RESULTS[need]).find(({ reason }) => !general.some((other) => other.reason === reason))
    : general.find(({ cases }) => cases.every((place) => matching[place]));
  return bucket ? bucket.reason || "no reason given" : null;
}

// Why a fault does not bear on the needs, or "" if it may. A dtype or a head dim never rules one out, since the corpus
// tries few of them on each edge.
function ruledOut(buckets, needs) {
  const lacking = (bucket) => data.clauses[bucket.clause].needs.filter((need) => !needs.includes(need));
  const bearing = buckets.filter((bucket) => !lacking(bucket).length);
  if (!bearing.length) return needWords(lacking(buckets[0])[0]);
  const cases = [...placesIn(bearing)].map((place) => data.cases[place]);
  const extra = OPT_IN.find((trait) => !needs.includes(trait) && cases.every((item) => item.terms.has(trait)));
  return extra ? needWords(extra) : "";
}

function faultsOf(row) {
  const faults = byFault(
    picked(
      row.buckets.filter((bucket) => bucket.fault),
      () => true,
    ),
  );
  return data.findings
    .filter(({ id }) => faults.has(id))
    .map((finding) => ({ finding, buckets: faults.get(finding.id) }));
}
