// Unpacks what payload.py packed, and answers which cases and findings a view keeps.

const data = await unpack(byId("data").textContent);
const rowByKey = new Map(data.rows.map((row) => [row.key, row]));
const families = [...new Set(data.cases.map((item) => item.family))].sort();
const STATUSES = Object.keys(data.looks); // worst first
const isTrouble = (status) => STATUSES.indexOf(status) < STATUSES.indexOf("pass");
const DTYPE_NAMES = { bfloat16: "bf16", float16: "fp16", float32: "fp32" };

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const packed = await new Response(stream).json();
  packed.cases = packed.cases.map(([id, family, dtype]) => ({ id, family, dtype, fields: id.split(",") }));
  for (const finding of packed.rows.flatMap((row) => row.findings)) {
    let place = 0;
    finding.cases = Int32Array.from(finding.steps, (step) => (place += step));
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

function keepsFinding(view, finding) {
  if (view.new && finding.status !== "new") return false;
  if (view.outcome === "failures") return isTrouble(finding.status);
  return !view.outcome || view.outcome === finding.status || view.outcome === finding.outcome;
}

// For each column: the number of cases by status, and how many were judged. A case counts once, at its worst.
function tally(row, view, kept) {
  const columns = new Map();
  const column = (name) => columns.get(name) ?? columns.set(name, { counts: {}, judged: 0 }).get(name);
  const groups = view.by
    ? [row.findings]
    : Object.keys(data.clauses).map((c) => row.findings.filter((f) => f.clause === c));
  for (const group of groups) {
    const counted = new Uint8Array(kept.length);
    const judged = new Uint8Array(kept.length);
    for (const finding of [...group].sort(worstFirst)) {
      const wanted = keepsFinding(view, finding);
      for (const place of finding.cases) {
        if (!kept[place]) continue;
        const cell = column(view.by ? data.cases[place].family : finding.clause);
        if (finding.status !== "unsupported" && !judged[place]++) cell.judged++;
        if (wanted && !counted[place]++) cell.counts[finding.status] = (cell.counts[finding.status] ?? 0) + 1;
      }
    }
  }
  return columns;
}

function worstFirst(a, b) {
  return STATUSES.indexOf(a.status) - STATUSES.indexOf(b.status);
}

// The findings of one cell. `picks` are the positions, within each, of the cases that the view keeps.
function findingsIn(row, view, kept) {
  const inCell = (place) => kept[place] && (!view.by || data.cases[place].family === view.cell);
  return row.findings
    .filter((finding) => view.by || finding.clause === view.cell)
    .map((finding) => ({ ...finding, picks: [...finding.cases.keys()].filter((i) => inCell(finding.cases[i])) }))
    .filter((finding) => finding.picks.length);
}
