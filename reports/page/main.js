// Keeps the address, the forms, the open view and the panel in step. The address holds the whole view.

const form = byId("filters");
const FILTERS = ["by", "library", "dtype", "family", "outcome", "new", "q"];
const PLACE = ["view", "backend", "needs"];
const DRAW = {
  findings: drawFindings,
  choose: drawChooser,
  backends: filterBackends,
  backend: drawBackend,
  matrix: drawMatrix,
  changes: filterChanges,
  about: () => {},
};
const FILTERED_VIEWS = ["findings", "backends", "matrix", "changes"];
const THEME_KEY = "attn-conformance-theme";
let current = {};
let keptFor;
let opener; // what had the focus before the panel opened
let typing = false;
let lastNeeds; // so that the chooser's tab leads back to them

function fillChoices() {
  const buckets = data.rows.flatMap((row) => row.buckets);
  const distinct = (items, key) => [...new Set(items.map((item) => item[key]))];
  const marks = MARKS.filter((mark) => distinct(buckets, "mark").includes(mark));
  const endings = distinct(buckets, "outcome").filter((outcome) => outcome !== "fail" && !MARKS.includes(outcome));
  const choices = {
    library: distinct(data.rows, "library"),
    dtype: distinct(data.cases, "dtype").sort(),
    family: families,
    outcome: [["failures", "any failure"], ...marks.map((mark) => [mark, data.looks[mark].label]), ...endings.sort()],
  };
  for (const [name, options] of Object.entries(choices)) {
    for (const option of options) {
      const [value, label] = Array.isArray(option) ? option : [option, option];
      form.elements[name].append(el("option", { value }, label));
    }
  }
}

function formView() {
  const values = new FormData(form);
  return Object.fromEntries(FILTERS.map((name) => [name, values.get(name) ?? ""]));
}

// Goes through the form, so a link's value that this report does not offer falls back to "all".
function addressView() {
  const params = new URLSearchParams(location.hash.slice(1));
  form.reset();
  form.elements.new.checked = params.has("new");
  for (const name of FILTERS.filter((name) => name !== "new" && params.has(name))) {
    const field = form.elements[name];
    field.value = params.get(name);
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  const [row, cell, fault, backend, needs] = ["row", "cell", "fault", "backend", "needs"].map((name) =>
    params.get(name),
  );
  // Links from before the page had views name none, and mean the matrix.
  let view = params.get("view") ?? ([...FILTERS, "row"].some((name) => params.has(name)) ? "matrix" : "findings");
  if (view === "backend" && !rowByKey.has(backend)) view = "backends";
  if (!Object.hasOwn(DRAW, view) || !document.querySelector(`[data-view="${view}"]`)) view = "findings";
  if (!FILTERED_VIEWS.includes(view)) form.reset();
  if (view !== "matrix") form.elements.by.value = "";
  return { view, backend, needs, ...formView(), row, cell, fault };
}

function show(view) {
  const previous = current;
  const differs = (name) => (view[name] ?? "") !== (previous[name] ?? "");
  current = view;
  if ([...PLACE, ...FILTERS].some(differs)) drawView(view);
  const row = rowByKey.get(view.row);
  const columns = view.by ? families : Object.keys(data.clauses);
  if (row && (view.fault ? row.buckets.some((bucket) => bucket.fault === view.fault) : columns.includes(view.cell))) {
    if (!panel.open) opener = document.activeElement;
    drawPanel(row, view, keptFor(row));
    panel.showModal();
    panel.querySelector(".body").focus();
  } else if (panel.open) {
    panel.close();
    returnFocus(previous);
  }
  if (previous.view && ["view", "backend"].some(differs)) {
    scrollTo(0, 0);
    if (!panel.open && !document.activeElement.closest("#views"))
      focusOn(document.querySelector("[data-view]:not([hidden])"));
  }
}

function drawView(view) {
  keptFor = caseFilter(view);
  if (view.view === "choose") lastNeeds = view.needs;
  for (const section of document.querySelectorAll("[data-view]")) section.hidden = section.dataset.view !== view.view;
  const filters = Object.fromEntries(FILTERS.map((name) => [name, name === "by" ? "" : view[name]]));
  for (const tab of byId("views").children) {
    const { opens } = tab.dataset;
    tab.hidden = false;
    const kept = opens === "choose" ? { needs: lastNeeds } : FILTERED_VIEWS.includes(opens) && filters;
    tab.href = viewLink({ view: opens, ...kept });
    tab.ariaCurrent = opens === (view.view === "backend" ? "backends" : view.view) ? "page" : null;
  }
  form.hidden = !FILTERED_VIEWS.includes(view.view);
  form.querySelector(".switch").hidden = view.view !== "matrix";
  const masks = [...new Set(data.rows.map(keptFor))];
  const { terms, topics } = parsedQuery(view.q);
  const countsCases = (terms.length > 0 || view.dtype || view.family) && !topics.length;
  const ids = data.cases.filter((_, place) => masks.some((kept) => kept[place])).map((item) => item.id);
  byId("matches").textContent = countsCases ? plural(new Set(ids).size, "case") : "";
  byId("clear").hidden = !isNarrowed(view);
  DRAW[view.view](view, keptFor);
}

function focusOn(node) {
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

function returnFocus(view) {
  const cell = view.view === "matrix" && findCell(view.row, view.cell);
  if (cell) focusCell(cell);
  else opener?.focus();
}

// Each step is one entry in the history, and so is all that is typed into the search box at one go.
function go(view, isTyped = false) {
  leaveEntry();
  history[isTyped && typing ? "replaceState" : "pushState"](null, "", viewLink(view));
  enterEntry();
  typing = isTyped;
  show(view);
}

function applyForm(event) {
  go({ view: current.view, ...formView() }, event?.target === form.elements.q);
}

// A page opened from a file may be denied storage.
function storedTheme(theme) {
  try {
    if (theme) localStorage.setItem(THEME_KEY, theme);
    return localStorage.getItem(THEME_KEY);
  } catch {
    return theme;
  }
}

function setUpTheme() {
  const button = byId("theme");
  const root = document.documentElement;
  const isDark = () =>
    root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  function apply(theme) {
    if (theme) root.dataset.theme = theme;
    button.textContent = isDark() ? "Light theme" : "Dark theme";
  }
  button.addEventListener("click", () => apply(storedTheme(isDark() ? "light" : "dark")));
  apply(storedTheme());
}

needsForm.addEventListener("input", () => go({ view: "choose", needs: chosenNeeds().join() }));
form.addEventListener("input", applyForm);
form.addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => {
  form.reset();
  form.elements.by.value = current.by;
  applyForm();
  form.elements.q.focus();
});
addEventListener("hashchange", () => {
  typing = false;
  leaveEntry();
  const restoreScroll = enterEntry();
  show(addressView());
  restoreScroll();
});
panel.addEventListener("click", (event) => event.target === panel && panel.close());
panel.addEventListener("close", () => {
  if (panel.open || !current.row) return;
  returnFocus(current);
  go({ ...current, row: "", cell: "", fault: "" });
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || panel.open || form.hidden || event.target.matches("input[type=search]")) return;
  event.preventDefault();
  form.elements.q.focus();
});
// A link to a part of the page opens the view that holds it.
addEventListener("click", (event) => {
  const part = byId(event.target.closest("a[href^='#']")?.hash.slice(1) ?? "");
  if (!part) return;
  event.preventDefault();
  const { view } = part.closest("[data-view]").dataset;
  form.reset();
  go({ view, ...formView() });
  if (part.matches("details")) part.open = true;
  focusOn(part);
  part.scrollIntoView();
});

fillChoices();
fillNeeds();
setUpTheme();
byId("tools").prepend(linkButton());
for (const id of ["tools", "hint"]) byId(id).hidden = false;
enterEntry();
show(addressView());
document.body.dataset.ready = "";
