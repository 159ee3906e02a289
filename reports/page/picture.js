// Draws a verdict's picture, and how much of the error budget passing cases used.

const BUDGET_LIMIT = 200; // ratios arrive in hundredths, and a ratio above 2 fails
const BINS = 20;
const PAINTS = { seen: "attended", extra: "attended, not asked", missed: "asked, not attended", unread: "unreadable" };

const budgetShare = (ratio) => `${number(Math.round((100 * ratio) / BUDGET_LIMIT))}%`;
const swatch = (paint, text) => el("span", {}, el("i", { class: `swatch ${paint}` }), text);

function drawPicture(picture, shownCase) {
  const { rows, shape } = picture;
  const mask = picture.kind === "mask";
  const paints = mask ? { "#": "seen", "+": "extra", "-": "missed", "?": "unread" } : { x: "extra" };
  const grids = mask
    ? [drawGrid("Asked", rows, { "#": "seen", "-": "seen", "?": "unread" }), drawGrid("Actual", rows, paints)]
    : [drawGrid("Where the errors lie", rows, paints)];
  const keys = Object.entries(paints)
    .filter(([char]) => rows.some((line) => line.includes(char)))
    .map(([, paint]) => swatch(paint, mask ? PAINTS[paint] : "outside the budget"));
  const shrunk = rows.length < shape[0] || rows[0]?.length < shape[1];
  const caption = el(
    "figcaption",
    {},
    el("div", { class: "keys" }, keys),
    el("div", {}, `${picture.caption} (${shape.join(" × ")}${shrunk ? ", shrunk to fit" : ""})`),
    picture.case !== shownCase && el("div", {}, "Drawn for ", caseId(picture.case)),
  );
  return el("figure", {}, el("div", { class: "grids" }, grids), caption);
}

function drawGrid(title, rows, paints) {
  const across = Math.max(1, ...rows.map((line) => line.length));
  const down = Math.max(1, rows.length);
  const outlines = {};
  rows.forEach((line, y) => {
    for (const run of line.matchAll(/(.)\1*/g)) {
      const paint = paints[run[1]];
      if (paint) outlines[paint] = `${outlines[paint] ?? ""}M${run.index} ${y}h${run[0].length}v1h-${run[0].length}z`;
    }
  });
  const [width, height] = [Math.min(260, Math.max(64, 18 * across)), Math.min(190, 18 * down)];
  const paths = Object.entries(outlines).map(([paint, d]) => el("path", { class: paint, d }));
  if (width / across >= 6 && height / down >= 5) {
    const ruling = [
      ...Array.from({ length: across - 1 }, (_, x) => `M${x + 1} 0v${down}`),
      ...Array.from({ length: down - 1 }, (_, y) => `M0 ${y + 1}h${across}`),
    ];
    paths.push(el("path", { class: "ruling", d: ruling.join("") }));
  }
  const frame = { viewBox: `0 0 ${across} ${down}`, width, height, preserveAspectRatio: "none" };
  return el("div", {}, el("b", {}, title), el("svg", { ...frame, role: "img", "aria-label": title }, paths));
}

function drawBudget(bucket) {
  const picks = bucket.picks
    .filter((i) => bucket.ratios?.[i] != null)
    .sort((a, b) => bucket.ratios[a] - bucket.ratios[b]);
  if (!picks.length) return null;
  const [median, worst] = [picks[picks.length >> 1], picks.at(-1)];
  const bins = new Array(BINS).fill(0);
  for (const i of picks) bins[Math.min(BINS - 1, Math.floor((BINS * bucket.ratios[i]) / BUDGET_LIMIT))]++;
  const tallest = Math.max(...bins);
  const d = bins
    .map((count, x) => (count ? `M${x + 0.06} 40h.88v-${Math.max(1.5, (38 * count) / tallest)}h-.88z` : ""))
    .join("");
  const frame = {
    viewBox: `0 0 ${BINS} 40`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": "Cases by budget used",
  };
  return el(
    "div",
    { class: "budget" },
    el(
      "p",
      {},
      "Error budget used: at most ",
      el("b", {}, budgetShare(bucket.ratios[worst])),
      `, median ${budgetShare(bucket.ratios[median])}.`,
    ),
    el("svg", frame, el("path", { d })),
    el("div", { class: "axis" }, el("span", {}, "0%"), el("span", {}, "50%"), el("span", {}, "100%: fails")),
    el("p", { class: "muted" }, "Closest to the limit: ", caseId(data.cases[bucket.cases[worst]].id)),
  );
}
