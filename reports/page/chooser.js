// The chooser: sorts the backends by what is known of them on the user's needs.

const needsForm = byId("needs");
const STANDINGS = {
  tested: "Tested with all of your needs",
  partly: "Tested on some of the model's kinds of layer",
  wrong: "Passed no case that has all of your needs",
  untested: "Not tested with these needs together: nothing is known",
  declined: "Declines one of your needs",
};

function fillNeeds() {
  const boxes = Object.entries(NEEDS).map(([value, label]) =>
    el("label", { class: "check" }, el("input", { type: "checkbox", name: "need", value }), label),
  );
  needsForm.querySelector("fieldset").append(...boxes);
  const models = Object.keys(data.models).map((name) => `model=${name}`);
  for (const value of [...models, ...fieldValues("dtype"), ...fieldValues("d")]) {
    const [key, label] = value.split("=");
    needsForm.elements[`need-${key}`].append(el("option", { value }, key === "d" ? `head dim ${label}` : label));
  }
  needsForm.addEventListener("submit", (event) => event.preventDefault());
}

const chosenNeeds = () => [...new FormData(needsForm).values()].filter(Boolean);

// Returns the needs that this report does not offer.
function setNeeds(needs) {
  for (const box of needsForm.elements.need) box.checked = needs.includes(box.value);
  for (const select of needsForm.querySelectorAll("select")) {
    select.value = [...select.options].find((option) => needs.includes(option.value))?.value ?? "";
  }
  return needs.filter((need) => !chosenNeeds().includes(need));
}

// One set of needs for each kind of the model's layers. A chosen dtype or head dim replaces the model's.
function layersOf(model, chosen) {
  const isReplaced = (need) => need.includes("=") && chosen.some((own) => own.split("=")[0] === need.split("=")[0]);
  return Object.entries(data.models[model] ?? { "": [] }).map(([name, own]) => {
    const needs = [...new Set([...chosen, ...own.filter((need) => !isReplaced(need))])];
    return { name, needs };
  });
}

function standingOn(row, { needs }) {
  const { passed, judged } = evidence(row, needs);
  if (passed.length) {
    const decodeOnly = !needs.includes("decode") && passed.every((place) => data.cases[place].terms.has("decode"));
    return [
      "tested",
      `Right on ${number(passed.length)} of ${plural(judged, "case")}${decodeOnly ? ", all of them decode" : ""}.`,
    ];
  }
  if (judged) return ["wrong", `Failed ${plural(judged, "case")} of ${number(judged)}.`];
  for (const need of needs) {
    const reason = refusal(row, need);
    if (reason) return ["declined", `Needs ${needWords(need)}, and it says: ${reason}`];
  }
  const matching = casesWith(row, needs);
  const declined = declines(row, "output").find(({ cases }) => cases.some((place) => matching[place]));
  return ["untested", `No such case was judged.${declined ? ` It declined some: ${declined.reason}` : ""}`];
}

function assess(row, layers) {
  const answers = layers.map((layer) => [layer.name, ...standingOn(row, layer)]);
  const has = (standing) => answers.some((answer) => answer[1] === standing);
  const everywhere = answers.every((answer) => answer[1] === "tested");
  const standing = everywhere ? "tested" : has("tested") ? "partly" : ["wrong", "declined", "untested"].find(has);
  const matchings = layers.map((layer) => casesWith(row, layer.needs));
  const faults = faultsOf(row).map(({ finding, buckets }) => {
    const reasons = layers.map((layer) => ruledOut(buckets, layer.needs));
    const seen = [...placesIn(buckets)].some((place) => matchings.some((matching) => matching[place]));
    return { finding, seen, onlyWith: reasons.every(Boolean) ? reasons[0] : "" };
  });
  return { row, standing, answers, faults };
}

function drawChooser(view) {
  const dropped = setNeeds((view.needs ?? "").split(",").filter(Boolean));
  const model = needsForm.elements["need-model"].value.replace("model=", "");
  const layers = layersOf(
    model,
    chosenNeeds().filter((need) => !need.startsWith("model=")),
  );
  const groups = grouped(
    data.rows.map((row) => assess(row, layers)),
    (choice) => choice.standing,
  );
  const sections = Object.entries(STANDINGS).map(([standing, heading]) => {
    const choices = groups.get(standing) ?? [];
    if (!choices.length && standing !== "tested") return null;
    const title = el("h3", { class: "tier" }, heading, " ", el("span", { class: "badge" }, number(choices.length)));
    const cards = choices.map((choice) => choiceCard(choice, view));
    return el(
      "div",
      { "data-standing": standing },
      title,
      cards.length ? cards : el("p", {}, "No backend in this report."),
    );
  });
  const warning =
    dropped.length > 0 && el("p", { class: "banner" }, `Left out, since no case here has it: ${dropped.join(", ")}.`);
  byId("choices").replaceChildren(el("div", {}, warning, model && modelNote(model, layers), sections));
}

function modelNote(model, layers) {
  return [
    facts(layers.map(({ name, needs }) => [`${name} layers`, needs.map(needWords).join(", ")])),
    el(
      "p",
      { class: "muted" },
      "Head counts, scale, lengths and the sizes of windows are not matched. To test a kernel on those, use ",
      el("code", {}, `attn-conformance run --backend NAME --model ${model}`),
      ".",
    ),
  ];
}

function choiceCard({ row, standing, answers, faults }, view) {
  const line = ({ finding, seen, onlyWith }) => {
    const how = onlyWith ? `seen only with ${onlyWith}` : seen ? "seen with your needs" : "not ruled out";
    const link = el("a", { href: faultLink(view, row, finding.id) }, sentence(finding.title));
    const odd = finding.tier === 2 ? ", on unusual inputs" : "";
    return el(
      "li",
      {},
      chip(finding.mark),
      el("span", {}, link, " ", el("small", {}, `${data.looks[finding.mark].label}${odd}; ${how}`)),
    );
  };
  const applying = faults.filter((fault) => !fault.onlyWith);
  const others = faults.filter((fault) => fault.onlyWith);
  const name = el("a", { href: backendLink(row), class: "name" }, row.name);
  const head = el(
    "div",
    {},
    name,
    rowBadges(row),
    el("div", { class: "muted" }, [row.version, row.device].filter(Boolean).join(" · ")),
  );
  const body = el(
    "div",
    {},
    answers.map(([layer, , text]) => el("div", {}, layer && `${layer} layers: `, text)),
    standing !== "declined" && [
      el("ul", { class: "faults applying" }, applying.map(line)),
      standing === "tested" &&
        !applying.length &&
        el("div", { class: "count pass" }, "✓ No fault that was found applies."),
      others.length > 0 &&
        el(
          "details",
          {},
          el("summary", {}, `${plural(others.length, "fault")} outside your needs`),
          el("ul", { class: "faults" }, others.map(line)),
        ),
    ],
  );
  return el("article", { class: "choice", "data-row": row.key }, head, body);
}

const rowBadges = (row) =>
  row.labels.map(([word, title]) => [
    " ",
    el("span", { class: word === "partial" ? "badge warn" : "badge", title }, word),
  ]);
