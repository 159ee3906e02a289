// The chooser. reports/choosing/ has worded and ranked every line; this shows those whose conditions hold.

const { answers } = data;
const needsForm = byId("needs");
const needPositions = new Map(answers.needs.map(([need], position) => [need, position]));
const DECLINED = answers.headings.length - 1;

function fillNeeds() {
  for (const [value, words] of answers.needs) {
    const select = needsForm.elements[`need-${value.split("=")[0]}`];
    const box = el("label", { class: "check" }, el("input", { type: "checkbox", name: "need", value }), words);
    if (value.includes("=")) select.append(el("option", { value }, words));
    else if (answers.features.includes(value)) needsForm.elements["need-dtype"].before(box);
    else byId("call-needs").append(box);
  }
  const models = Object.keys(answers.models);
  needsForm.elements["need-model"].append(...models.map((name) => el("option", { value: `model=${name}` }, name)));
  byId("model-needs").hidden = !models.length;
  needsForm.addEventListener("submit", (event) => event.preventDefault());
}

// A model settles the features, so their fields are switched off, and those give no value.
function chosenNeeds() {
  byId("feature-needs").disabled = Boolean(needsForm.elements["need-model"].value);
  return [...new FormData(needsForm).values()].filter(Boolean);
}

// Returns the needs that this report does not offer.
function setNeeds(needs) {
  for (const box of needsForm.elements.need) box.checked = needs.includes(box.value);
  for (const select of needsForm.querySelectorAll("select")) {
    select.value = [...select.options].find((option) => needs.includes(option.value))?.value ?? "";
  }
  const chosen = chosenNeeds();
  return needs.filter((need) => !chosen.includes(need));
}

// No call is both a prefill and a decode, so each ticked phase is a question of its own.
function questionsIn(needs) {
  const phases = needs.filter((need) => answers.phases.includes(need));
  const others = needs.filter((need) => needPositions.has(need) && !phases.includes(need));
  const questions = phases.length ? phases.map((phase) => [...others, phase]) : [others];
  return questions.map((question) => question.map((need) => needPositions.get(need)));
}

function isShown(line, question) {
  const isAsked = (need) => question.includes(need);
  const holds = ([needs, without]) => answers.sets[needs].every(isAsked) && !answers.sets[without].some(isAsked);
  const isWithin = (set) => question.every((need) => answers.sets[set].includes(need));
  return line.when.some(holds) && (line.onlyWithin?.some(isWithin) ?? true) && !line.unlessWithin.some(isWithin);
}

function choiceOf(row, model, questions) {
  const all = row.answers.lines[model].map((place) => answers.lines[place]);
  const shown = all.filter((line) => questions.some((question) => isShown(line, question)));
  const outside = all.filter((line) => line.fault && !shown.includes(line));
  const { modelDevices } = row.answers;
  const device = Object.hasOwn(modelDevices, model) ? modelDevices[model] : row.device;
  return { row, device, rank: Math.max(0, ...shown.map((line) => line.rank)), shown, outside };
}

function drawChooser(view) {
  const dropped = setNeeds((view.needs ?? "").split(",").filter(Boolean));
  const model = needsForm.elements["need-model"].value.replace("model=", "");
  const questions = questionsIn(chosenNeeds());
  const offered = data.rows.filter((row) => Object.hasOwn(row.answers.lines, model));
  const groups = grouped(
    offered.map((row) => choiceOf(row, model, questions)),
    (choice) => choice.rank,
  );
  const sections = answers.headings.map((heading, rank) => {
    const choices = groups.get(rank) ?? [];
    if (!choices.length && rank > 0) return null;
    const title = el("h3", { class: "tier" }, heading, " ", el("span", { class: "badge" }, number(choices.length)));
    const cards = choices.map((choice) => choiceCard(choice, view));
    return el("div", { "data-rank": rank }, title, cards.length ? cards : el("p", {}, "No backend in this report."));
  });
  const why = model ? "the model settles it, or no run here has it" : "no run here has it";
  const warning = dropped.length > 0 && el("p", { class: "banner" }, `Left out, since ${why}: ${dropped.join(", ")}.`);
  byId("choices").replaceChildren(el("div", {}, warning, model && modelNote(answers.models[model]), sections));
}

function modelNote({ title, layers, notes }) {
  const command = el("code", {}, "attn-conformance run --backend NAME --model MODEL");
  return [
    facts([["Run as", title], ...layers.map(([name, terms]) => [name, caseId(terms)]), ["Left out", notes.join("; ")]]),
    el("p", { class: "muted" }, "For another backend, model or size, use ", command, "."),
  ];
}

function faultList(lines, view) {
  const item = ({ text, fault: { mark, card, detail, link } }) => {
    const title = card ? el("a", { href: faultLink(view, { key: card[0] }, card[1]) }, sentence(text)) : sentence(text);
    const words = el("span", {}, el("span", { class: "title" }, title), el("small", {}, detail, " ", !card && upstream(link)));
    return el("li", {}, chip(mark), words);
  };
  return el("ul", { class: "faults" }, lines.map(item));
}

function choiceCard({ row, device, rank, shown, outside }, view) {
  const lines = rank === DECLINED ? shown.filter((line) => line.rank === DECLINED) : shown;
  const faults = lines.filter((line) => line.fault);
  const applying = faults.filter((line) => !line.fault.is_unusual);
  const folded = (some, words) =>
    some.length > 0 && el("details", {}, el("summary", {}, `${plural(some.length, "fault")} ${words}`), faultList(some, view));
  const name = el("a", { href: backendLink(row), class: "name" }, row.name);
  const about = [row.version, row.underneath.startsWith("cuDNN ") && row.underneath, device].filter(Boolean);
  const head = el("div", {}, name, rowBadges(row), el("div", { class: "muted" }, about.join(" · ")));
  const body = el(
    "div",
    {},
    lines.filter((line) => !line.fault).map((line) => el("div", { class: "answer" }, line.text)),
    el("div", { class: "applying" }, faultList(applying, view)),
    rank === 0 && el("div", { class: "count pass clear" }, "✓ No known fault that a model would meet."),
    folded(
      faults.filter((line) => line.fault.is_unusual),
      "on inputs that models do not send",
    ),
    rank !== DECLINED && folded(outside, "outside your needs"),
  );
  return el("article", { class: "choice", "data-row": row.key }, head, body);
}

const rowBadges = (row) =>
  row.labels.map(([word, title]) => [
    " ",
    el("span", { class: word === "partial" ? "badge warn" : "badge", title }, word),
  ]);
