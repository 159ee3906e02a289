// Redraws the matrix for a view, and moves through it by keyboard.

const table = byId("matrix");
const clauseHead = [...table.tHead.rows];

const chip = (mark) => el("span", { class: `chip ${mark}` }, data.looks[mark].symbol);
const viewLink = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;

function drawMatrix(view, keptFor) {
  const columns = view.by ? families.filter((name) => !view.family || name === view.family) : Object.keys(data.clauses);
  const heads = ["Backend", ...columns].map((name, i) => el("th", { scope: "col", class: i ? "" : "corner" }, name));
  table.tHead.replaceChildren(...(view.by ? [el("tr", {}, heads)] : clauseHead));
  table.classList.toggle("by-family", Boolean(view.by));
  byId("family-note").hidden = !view.by;
  const shown = new Set();
  for (const line of table.querySelectorAll("tr[data-row]")) {
    const row = rowByKey.get(line.dataset.row);
    const cells = tally(row, view, keptFor(row));
    const empty = ![...cells.values()].some((cell) => Object.keys(cell.counts).length);
    line.hidden = isNarrowed(view) && empty;
    if (!line.hidden) shown.add(row.key);
    for (const old of line.querySelectorAll("td[data-column]")) old.remove();
    line.querySelector(".name").tabIndex = -1; // keeps the matrix one tab stop; a cell's panel has the same link
    line.cells[0].after(...columns.map((name) => drawCell(view, row, name, cells.get(name))));
  }
  for (const body of table.tBodies) {
    body.hidden = !body.querySelector("tr[data-row]:not([hidden])");
    body.rows[0].cells[0].colSpan = columns.length + (view.by ? 1 : 2);
  }
  byId("nothing").hidden = shown.size > 0 || !data.rows.length;
  table.querySelector("tr:not([hidden]) a.cell")?.setAttribute("tabindex", 0);
  fitMatrix();
}

// The same markup as cell_body in parts.html.
function drawCell(view, row, column, cell) {
  const present = MARKS.filter((mark) => cell?.counts[mark]);
  const worst = present[0] ?? "none";
  const shown = present.filter((mark) => isTrouble(mark) || mark === worst);
  const counts = shown.map((mark) => {
    const text = `${data.looks[mark].symbol} ${number(cell.counts[mark])}${mark === "new" ? " new" : ""}`;
    return el("span", { class: `count ${mark}` }, text);
  });
  // A cell whose verdicts are all filtered out stays blank, because it is not "not run".
  const words = present.map((mark) => `${data.looks[mark].label}: ${number(cell.counts[mark])}`).join(", ");
  const summary = words || (cell ? "filtered out" : data.looks.none.label);
  const attributes = {
    class: `cell ${worst}`,
    href: viewLink({ ...view, row: row.key, cell: column }),
    tabindex: -1,
    title: summary,
    "aria-label": `${row.name} ${row.version ?? ""}, ${column}: ${summary}`,
  };
  const body = cell ? counts : el("span", { class: "count none" }, data.looks.none.symbol);
  const judged = (isTrouble(worst) || worst === "varies") && el("small", {}, `of ${number(cell.judged)}`);
  return el("td", { "data-column": column }, el("a", attributes, body, judged));
}

// A table that needs sideways scrolling gets a frame that scrolls both ways, so that its header still sticks.
function fitMatrix() {
  const frame = byId("matrix-frame");
  frame.classList.toggle("fits", table.offsetWidth <= frame.clientWidth);
}

// The matrix is one tab stop; the arrow keys move inside it.
function focusCell(cell) {
  table.querySelector('a.cell[tabindex="0"]')?.setAttribute("tabindex", -1);
  cell.setAttribute("tabindex", 0);
  cell.focus();
}

function findCell(key, column) {
  const line = [...table.querySelectorAll("tr[data-row]")].find((item) => item.dataset.row === key);
  return [...(line?.cells ?? [])].find((item) => item.dataset.column === column)?.firstChild;
}

table.addEventListener("keydown", (event) => {
  if (!event.target.matches("a.cell") || event.altKey || event.ctrlKey || event.metaKey) return;
  const grid = [...table.querySelectorAll("tr[data-row]:not([hidden])")].map((line) => [
    ...line.querySelectorAll("a.cell"),
  ]);
  const y = grid.findIndex((line) => line.includes(event.target));
  const x = grid[y].indexOf(event.target);
  const moves = {
    ArrowUp: grid[y - 1]?.[x],
    ArrowDown: grid[y + 1]?.[x],
    ArrowLeft: grid[y][x - 1],
    ArrowRight: grid[y][x + 1],
    Home: grid[y][0],
    End: grid[y].at(-1),
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  focusCell(moves[event.key] ?? event.target);
});
addEventListener("resize", fitMatrix);
