// Narrows "What changed" to the view. The lines stand in changes.html in the order of the data.

function filterChanges(view, keptFor) {
  const blocks = [...byId("changes").querySelectorAll("details")];
  data.upgrades.forEach((upgrade, position) => {
    const block = blocks[position];
    const kept = keptFor(rowByKey.get(upgrade.row));
    const counts = data.sorts.map(() => 0);
    block.querySelectorAll(".shift").forEach((line, i) => {
      const shift = upgrade.shifts[i];
      const places = keepsBucket(view, shift) ? shift.cases.filter((place) => kept[place]) : [];
      line.hidden = !places.length;
      if (line.hidden) return;
      counts[shift.sort]++;
      line
        .querySelector(".extent")
        .replaceChildren(`${plural(places.length, "case")}, from `, caseId(data.cases[places[0]].id));
    });
    // Regressions and fixes come first, and are named even when there are none.
    const parts = data.sorts.map(
      ({ one, many }, i) => (counts[i] || i < 2) && `${counts[i]} ${counts[i] === 1 ? one : many}`,
    );
    block.querySelector(".tally").textContent = parts.filter(Boolean).join(", ");
    block.hidden = isNarrowed(view) && !counts.some(Boolean);
  });
  byId("no-changes").hidden = blocks.some((block) => !block.hidden);
}
