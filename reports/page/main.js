// Keeps the address, the filters, the matrix and the panel in step. The address holds the whole view.

const form = byId("filters");
const FILTERS = ["by", "library", "dtype", "family", "outcome", "new", "q"];
let current = {};
let kept;

function fillChoices() {
  const buckets = data.rows.flatMap((row) => row.buckets);
  const distinct = (items, key) => [...new Set(items.map((item) => item[key]))];
  const marks = MARKS.filter((mark) => distinct(buckets, "mark").includes(mark));
  const endings = distinct(buckets, "outcome").filter((outcome) => outcome !== "fail" && !MARKS.includes(outcome));
  const choices = {
    library: distinct(data.rows, "library"),
    dtype: distinct(data.cases, "dtype").sort(),
    family: families,
    outcome: [
      ["failures", "any failure"],
      ...marks.map((mark) => [mark, data.looks[mark].label]),
      ...endings.sort(),
    ],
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
  return { ...formView(), row: params.get("row"), cell: params.get("cell") };
}

function show(view) {
  const previous = current;
  current = view;
  if (FILTERS.some((name) => view[name] !== previous[name])) {
    kept = keptCases(view);
    drawMatrix(view, kept);
    const count = new Set(data.cases.filter((_, place) => kept[place]).map((item) => item.id)).size;
    byId("matches").textContent = view.q || view.dtype || view.family ? plural(count, "case") : "";
    byId("clear").hidden = !FILTERS.some((name) => name !== "by" && view[name]);
  }
  if (findCell(view.row, view.cell)) {
    drawPanel(rowByKey.get(view.row), view, kept);
    panel.showModal();
    panel.querySelector("button").focus();
  } else if (panel.open) {
    panel.close();
    returnFocus(previous);
  }
}

function returnFocus(view) {
  const cell = findCell(view.row, view.cell);
  if (cell) focusCell(cell);
}

function applyForm() {
  const view = formView();
  show(view);
  history.replaceState(null, "", viewLink(view));
}

function setUpTheme() {
  const button = byId("theme");
  let dark = matchMedia("(prefers-color-scheme: dark)").matches;
  const label = () => (button.textContent = dark ? "Light theme" : "Dark theme");
  button.addEventListener("click", () => {
    dark = !dark;
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    label();
  });
  label();
}

form.addEventListener("input", applyForm);
form.addEventListener("submit", (event) => event.preventDefault());
byId("clear").addEventListener("click", () => {
  form.reset();
  form.elements.by.value = current.by;
  applyForm();
  form.elements.q.focus();
});
addEventListener("hashchange", () => show(addressView()));
panel.addEventListener("click", (event) => event.target === panel && panel.close());
panel.addEventListener("close", () => {
  if (panel.open || !current.row) return;
  returnFocus(current);
  applyForm();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || panel.open || event.target.matches("input[type=search]")) return;
  event.preventDefault();
  form.elements.q.focus();
});
// A link to a section scrolls there, but must not replace the filters in the address.
addEventListener("click", (event) => {
  const section = byId(event.target.closest("a[href^='#']")?.hash.slice(1) ?? "");
  if (!section) return;
  event.preventDefault();
  if (section.matches("details")) section.open = true;
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
});

fillChoices();
setUpTheme();
for (const id of ["filters", "theme", "hint"]) byId(id).hidden = false;
show(addressView());
document.body.dataset.ready = "";
