// Unpacks what payload.py packed, and answers which cases and buckets a view keeps.

const data = await unpack(byId("data").textContent);
const rowByKey = new Map(data.rows.map((row) => [row.key, row]));
const families = [...new Set(data.cases.map((item) => item.family))].sort();
const MARKS = Object.keys(data.looks); // worst first
const isTrouble = (mark) => MARKS.indexOf(mark) < MARKS.indexOf("varies");
const DTYPE_NAMES = { bfloat16: "bf16", float16: "fp16", float32: "fp32" };

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const packed = await new Response(stream).json();
  packed.cases = packed.cases.map(([id, family, dtype]) => ({ id, family, dtype, fields: id.split(",") }));
  for (const bucket of packed.rows.flatMap((row) => row.buckets)) {
    let place = 0;
    bucket.cases = Int32Array.from(bucket.steps, (step) => (place += step));
  }
  return packed;
}

// `kv=1` is a whole field (or one length of a ragged batch), so it does not find kv=128. Other words match anywhere.
function matchesTerm(item, term) {
  const [key, value] = term.split("=");
  if (!value) return item.id.includes(term);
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

function search(query) {
  const terms = query
    .toLowerCase()
    .replace(/\s*=\s*/g, "=")
    .replace(/b?float\d\d/g, (name) => DTYPE_NAMES[name] ?? name)
    .split(/[\s,]+/)
    .filter(Boolean);
  const isWholeId = (item) => item.fields.length === terms.length && item.fields.every((f) => terms.includes(f));
  return data.cases.some(isWholeId) ? isWholeId : (item) => terms.every((term) => matchesTerm(item, term));
}

// For each case, whether the view keeps it.
function keptCases(view) {
  const found = search(view.q);
  return Uint8Array.from(
    data.cases,
    (item) =>
      (!view.dtype || item.dtype === view.dtype) && (!view.family || item.family === view.family) && found(item),
  );
}

function keepsBucket(view, bucket) {
  if (view.new && bucket.mark !== "new") return false;
  if (view.outcome === "failures") return isTrouble(bucket.mark);
  return !view.outcome || view.outcome === bucket.mark || view.outcome === bucket.outcome;
}

// For each column: the number of cases by mark, and how many were judged. A case counts once, at its worst.
function tally(row, view, kept) {
  const columns = new Map();
  const column = (name) => columns.get(name) ?? columns.set(name, { counts: {}, judged: 0 }).get(name);
  const groups = view.by
    ? [row.buckets]
    : Object.keys(data.clauses).map((c) => row.buckets.filter((f) => f.clause === c));
  for (const group of groups) {
    const counted = new Uint8Array(kept.length);
    const judged = new Uint8Array(kept.length);
    for (const bucket of [...group].sort(worstFirst)) {
      const wanted = keepsBucket(view, bucket);
      for (const place of bucket.cases) {
        if (!kept[place]) continue;
        const cell = column(view.by ? data.cases[place].family : bucket.clause);
        if (bucket.mark !== "unsupported" && !judged[place]++) cell.judged++;
        if (wanted && !counted[place]++) cell.counts[bucket.mark] = (cell.counts[bucket.mark] ?? 0) + 1;
      }
    }
  }
  return columns;
}

function worstFirst(a, b) {
  return MARKS.indexOf(a.mark) - MARKS.indexOf(b.mark);
}

// The buckets of one cell. `picks` are the positions, within each, of the cases that the view keeps.
function bucketsIn(row, view, kept) {
  const inCell = (place) => kept[place] && (!view.by || data.cases[place].family === view.cell);
  return row.buckets
    .filter((bucket) => view.by || bucket.clause === view.cell)
    .map((bucket) => ({ ...bucket, picks: [...bucket.cases.keys()].filter((i) => inCell(bucket.cases[i])) }))
    .filter((bucket) => bucket.picks.length);
}
