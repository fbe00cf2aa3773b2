"use strict";
// The page is drawn from its address alone. The query holds the choices and the open sections,
// which leaves the fragment to the links to headings.
(() => {
  const picker = document.getElementById("picker");
  const selects = [...(picker?.elements ?? [])];
  // By model, with the one that it submits first.
  const predictors = new Map(JSON.parse(picker?.dataset.predictors ?? "[]"));
  const picky = [...document.querySelectorAll("[data-for]")].map((each) => [each, Object.entries(JSON.parse(each.dataset.for))]);
  const sections = new Map([...document.querySelectorAll("details")].map((each, number) => [each.id || `${number}`, each]));
  const openNow = () => [...sections.keys()].filter((name) => sections.get(name).open).join(" ");
  const openAtFirst = openNow();
  const target = () => document.getElementById(location.hash.slice(1));

  // What the address asks for, where there is such a thing. A model may lack a predictor.
  function readChoices(query) {
    const chosen = {}, unknown = [];
    for (const select of selects) {
      const own = select.name === "predictor" && predictors.get(chosen.model);
      const offered = own || [...select.options].map((option) => option.value);
      for (const option of select.options) option.disabled = !offered.includes(option.value);
      chosen[select.name] = offered.includes(query.get(select.name)) ? query.get(select.name) : offered[0];
      select.value = chosen[select.name];
      const asked = query.get(select.name);
      if (asked !== null && ![...select.options].some((option) => option.value === asked)) unknown.push(`${select.name} “${asked}”`);
    }
    const notice = document.getElementById("unknown");
    if (notice) Object.assign(notice, { hidden: !unknown.length, textContent: `This page has no ${unknown.join(" and no ")}. It shows the choices above.` });
    return chosen;
  }

  function dropEmptyColumns(table) {
    const rows = [...table.tBodies[0].rows].filter((row) => !row.hidden);
    for (const { cellIndex } of table.rows[0].cells) {
      const isEmpty = rows.every((row) => row.cells[cellIndex].textContent === "–");
      for (const row of [table.rows[0], ...rows]) row.cells[cellIndex].hidden = isEmpty;
    }
    table.tFoot.hidden = rows.length > 0;
  }

  function draw() {
    const query = new URLSearchParams(location.search);
    const chosen = readChoices(query);
    for (const [each, needs] of picky) each.hidden = !needs.every(([name, values]) => !(name in chosen) || values.includes(chosen[name]));
    for (const each of document.querySelectorAll("[data-shows]")) {
      each.textContent = picker.elements[each.dataset.shows]?.selectedOptions[0].text ?? each.textContent;
    }
    document.querySelectorAll(".question table").forEach(dropEmptyColumns);
    for (const head of document.querySelectorAll("tr[data-for] > th")) {
      head.parentNode.classList.toggle("chosen", head.textContent === chosen.condition);
    }
    const open = (query.get("open") ?? openAtFirst).split(" ");
    for (const [name, section] of sections) section.open = open.includes(name) || section.contains(target());
  }

  function withOpenSections() {
    const address = new URL(location.href);
    if (openNow() === openAtFirst) address.searchParams.delete("open");
    else address.searchParams.set("open", openNow());
    if (target()?.closest("details:not([open])")) address.hash = "";
    return address;
  }

  picker?.addEventListener("change", ({ target: select }) => {
    const address = withOpenSections();
    address.searchParams.set(select.name, select.value);
    history.pushState(null, "", address);
    draw();
  });
  // Unfolding is no step of the history. A toggle does not bubble, so it is caught on its way down.
  document.addEventListener("toggle", () => {
    const address = withOpenSections();
    if (address.href !== location.href) history.replaceState(null, "", address);
  }, true);
  // A browser may restore a form as late as `pageshow`.
  for (const event of ["popstate", "pageshow"]) addEventListener(event, draw);
  draw();
})();
