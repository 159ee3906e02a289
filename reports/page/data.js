// Unpacks what payload.py packed, and answers which cases and buckets a view keeps.

const data = await unpack(byId("data").textContent);
const rowByKey = new Map(data.rows.map((row) => [row.key, row]));
const findingById = new Map(data.findings.map((finding) => [finding.id, finding]));
const families = [...new Set(data.cases.map((item) => item.family))].sort();
const MARKS = Object.keys(data.looks); // worst first
const isTrouble = (mark) => MARKS.indexOf(mark) < MARKS.indexOf("varies");
const isEvidence = (mark) => mark !== "unsupported" && mark !== "unjudged";
const DTYPE_NAMES = { bfloat16: "bf16", float16: "fp16", float32: "fp32" };
const SYNONYMS = { paged: "page", paging: "page", sink: "sinks", sliding: "window", mla: "latent", varlen: "ragged" };

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const packed = await new Response(stream).json();
  packed.cases = fromColumns(packed.cases).map((item) => {
    const fields = item.id.split(",");
    return { ...item, fields, terms: new Set([...item.traits, ...fields]) };
  });
  const buckets = unpackBuckets(packed.buckets);
  let start = 0;
  for (const row of packed.rows) {
    row.buckets = buckets.slice(start, (start += row.buckets));
    for (const bucket of row.buckets) bucket.model = row.model;
  }
  packed.rows.forEach((row, position) => (row.answers = packed.answers.rows[position]));
  for (const shift of packed.upgrades.flatMap((upgrade) => upgrade.shifts)) shift.cases = placesOf(shift.steps);
  return packed;
}

function placesOf(steps) {
  let place = 0;
  return Int32Array.from(steps, (step) => (place += step));
}

function everyValue({ distinct, picks }) {
  let next = 0;
  return picks.map((pick) => distinct[pick ? pick - 1 : next++]);
}

function fromColumns(columns) {
  const records = [];
  for (const [name, column] of Object.entries(columns)) {
    everyValue(column).forEach((value, i) => {
      records[i] ??= {};
      if (value !== null) records[i][name] = value;
    });
  }
  return records;
}

function unpackBuckets(packed) {
  const pieces = everyValue(packed.pieces);
  let start = 0;
  const take = (count) => pieces.slice(start, (start += count));
  const buckets = fromColumns(packed.columns);
  for (const bucket of buckets) {
    bucket.cases = placesOf(bucket.steps);
    if ("details" in bucket) bucket.details = take(bucket.details);
    for (const name of ["script", "issue"]) {
      if (bucket[name]) bucket[name] = { ...bucket[name], text: take(bucket[name].text).join("\n\n") };
    }
  }
  return buckets;
}

// `kv=1` is a whole field (or one length of a ragged batch), so it does not find kv=128. Other words match anywhere.
function matchesTerm(item, term) {
  const [key, value] = term.split("=");
  if (item.terms.has(term) || item.terms.has(SYNONYMS[term]) || item.family === term) return true;
  if (!value) return !Object.hasOwn(data.traits, term) && item.id.includes(term);
  return item.fields.some(
    (field) =>
      field === term ||
      (field.startsWith(`${key}=`) &&
        field
          .slice(key.length + 1)
          .split("+")
          .includes(value)),
  );
}

const hyphenated = (text) => text.toLowerCase().replace(/[\s_]+/g, "-");
const rowNames = (row) => hyphenated(`${row.name}/${row.library}`);
const releasesOf = (row) => [row.version ?? "", row.underneath_release.split(" ").at(-1)];
const namesRow = (row, term) =>
  rowNames(row).includes(hyphenated(term)) || (term.includes(".") && releasesOf(row).some((each) => each.startsWith(term)));

// "flash-attn 2" is one name, though "2" alone is in most case ids.
function joinedNames(words) {
  const terms = [];
  for (const word of words) {
    const joined = hyphenated(`${terms.at(-1)} ${word}`);
    const isName = (row) =>
      hyphenated(row.library).startsWith(joined) ||
      hyphenated(row.model).startsWith(joined) ||
      (/^\d+$/.test(word) && `${rowNames(row)}-`.includes(`${joined}-`));
    if (terms.length && data.rows.some(isName)) terms.push(`${terms.pop()}-${word}`);
    else terms.push(word);
  }
  return terms;
}

const diagnoses = new Set(data.rows.flatMap((row) => row.buckets.map((bucket) => bucket.diagnosis)));
const parsedQueries = new Map();

// A word that names no backend and no case is a topic: a clause, a diagnosis, a model, or a word about a fault.
// So is a diagnosis such as `nan`, though some cases have it as a value.
function parsedQuery(query = "") {
  if (!parsedQueries.has(query)) {
    const terms = joinedNames(searchWords(query));
    const isTopic = (term) =>
      !term.includes("=") &&
      !data.rows.some((row) => namesRow(row, term)) &&
      (diagnoses.has(term) || !data.cases.some((item) => matchesTerm(item, term)));
    const topics = terms.filter(isTopic);
    parsedQueries.set(query, { topics, terms: terms.filter((term) => !topics.includes(term)) });
  }
  return parsedQueries.get(query);
}

function isAbout(bucket, topic) {
  const finding = findingById.get(bucket.fault);
  const names = [bucket.clause, bucket.diagnosis, bucket.title ?? finding?.title, bucket.model];
  if (hyphenated(names.join("/")).includes(hyphenated(topic))) return true;
  // In longer text a topic must start a word, or "lse" would find "else".
  const longer = hyphenated(`/${finding?.sent ?? ""}/${bucket.known?.link?.split("/").at(-1) ?? ""}`);
  return longer.includes(`-${hyphenated(topic)}`) || longer.includes(`/${hyphenated(topic)}`);
}

function searchWords(query) {
  return query
    .toLowerCase()
    .replace(/\s*=\s*/g, "=")
    .replace(/flash[\s_-]?attention-?/g, "flash-attn ")
    .replace(/(?<![\w-])pytorch/g, "torch")
    .replace(/llama[.\s-]?cpp/g, "ggml")
    .replace(/b?float\d\d/g, (name) => DTYPE_NAMES[name] ?? name)
    .split(/[\s,]+/)
    .filter(Boolean);
}

function search(terms) {
  const isWholeId = (item) => item.fields.length === terms.length && item.fields.every((f) => terms.includes(f));
  return data.cases.some(isWholeId) ? isWholeId : (item) => terms.every((term) => matchesTerm(item, term));
}

// Gives, for a row, whether the view keeps each case. A word in the row's name holds for all of its cases: a paged
// kernel runs every case on pages, whether or not the id says so.
function caseFilter(view) {
  const { terms } = parsedQuery(view.q);
  const byTerms = new Map();
  const nothing = new Uint8Array(data.cases.length);
  return (row) => {
    if (view.library && view.library !== row.library) return nothing;
    const left = terms.filter((term) => !namesRow(row, term));
    const key = left.join();
    if (!byTerms.has(key)) {
      const found = search(left);
      const keeps = (item) =>
        (!view.dtype || item.dtype === view.dtype) && (!view.family || item.family === view.family) && found(item);
      byTerms.set(key, Uint8Array.from(data.cases, keeps));
    }
    return byTerms.get(key);
  };
}

const isNarrowed = (view) => ["library", "dtype", "family", "outcome", "new", "q"].some((name) => view[name]);

// These show on cases of every family, and so say nothing about any one of them.
function isBesideFamilies(view, bucket) {
  const everywhere = bucket.mark === "varies" || (bucket.clause === "lse-grad" && bucket.mark === "convention");
  return Boolean(view.by) && everywhere && view.outcome !== bucket.mark;
}

function keepsBucket(view, bucket) {
  if (view.new && bucket.mark !== "new") return false;
  if (!parsedQuery(view.q).topics.every((topic) => isAbout(bucket, topic))) return false;
  if (view.outcome === "failures") return isTrouble(bucket.mark);
  return !view.outcome || view.outcome === bucket.mark || view.outcome === bucket.outcome;
}

// For each column: the number of cases by mark, and how many were judged. A case counts once, at its worst.
function tally(row, view, kept) {
  const columns = new Map();
  const column = (name) => columns.get(name) ?? columns.set(name, { counts: {}, judged: 0 }).get(name);
  const groups = view.by
    ? [row.buckets.filter((bucket) => !isBesideFamilies(view, bucket))]
    : Object.keys(data.clauses).map((c) => row.buckets.filter((f) => f.clause === c));
  for (const group of groups) {
    const counted = new Uint8Array(kept.length);
    const judged = new Uint8Array(kept.length);
    for (const bucket of [...group].sort(worstFirst)) {
      const wanted = keepsBucket(view, bucket);
      for (const place of bucket.cases) {
        if (!kept[place]) continue;
        const cell = column(view.by ? data.cases[place].family : bucket.clause);
        if (isEvidence(bucket.mark) && !judged[place]++) cell.judged++;
        if (wanted && !counted[place]++) cell.counts[bucket.mark] = (cell.counts[bucket.mark] ?? 0) + 1;
      }
    }
  }
  return columns;
}

function worstFirst(a, b) {
  return MARKS.indexOf(a.mark) - MARKS.indexOf(b.mark);
}

// The buckets that have a case which `keeps` accepts. `picks` are the positions of those cases within each.
function picked(buckets, keeps) {
  return buckets
    .map((bucket) => ({ ...bucket, picks: [...bucket.cases.keys()].filter((i) => keeps(bucket.cases[i])) }))
    .filter((bucket) => bucket.picks.length);
}

// The buckets of the cell or the fault that the view opens.
function bucketsIn(row, view, kept) {
  if (view.fault)
    return picked(
      row.buckets.filter((bucket) => bucket.fault === view.fault),
      (place) => kept[place],
    );
  const inCell = (place) => kept[place] && (!view.by || data.cases[place].family === view.cell);
  return picked(
    row.buckets.filter((bucket) => view.by || bucket.clause === view.cell),
    inCell,
  );
}

const placesIn = (buckets) => new Set(buckets.flatMap((bucket) => bucket.picks.map((i) => bucket.cases[i])));

// Picked buckets by fault. The first of each shows it best: it is no consequence, and has the smallest case.
function byFault(buckets) {
  const follows = (bucket) => Number(Boolean(bucket.details[bucket.picks[0]]?.follows));
  const smallest = (bucket) => bucket.cases[bucket.picks[0]];
  const failures = buckets.filter((bucket) => bucket.fault);
  failures.sort(
    (a, b) => a.perhaps - b.perhaps || follows(a) - follows(b) || worstFirst(a, b) || smallest(a) - smallest(b),
  );
  return grouped(failures, (bucket) => bucket.fault);
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}
