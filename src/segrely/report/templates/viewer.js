// The address holds every choice. A control only changes the address, and `show` draws from that alone.
const data = JSON.parse(document.getElementById("data").textContent);
const element = (id) => document.getElementById(id);
const stage = element("stage"), controls = stage.elements, main = stage.querySelector("main");
const ERRORS = data.hasReference
  ? { 1: ["correct", "#009E73"], 2: ["missed", "#56B4E9"], 3: ["invented", "#D55E00"], 4: ["another label", "#F0E442"] }
  : { 1: ["unchanged", "#009E73"], 2: ["lost", "#56B4E9"], 3: ["added", "#D55E00"], 4: ["another label", "#F0E442"] };
// Orange would not show on tissue.
if (data.isInColour) [ERRORS[3][1], ERRORS[4][1]] = ["#F0E442", "#FFFFFF"];
const Picture = data.isOfPhotos ? Photo : Planes, IN_COLOUR = "in colour";
const BOUNDS = { 1: ["outer mask", "#56B4E9"], 2: ["the model's mask", "#F0E442"], 3: ["inner mask", data.isInColour ? "#009E73" : "#D55E00"] };
const MENUS = ["region", "scan", "layer", "plane"];
// Browsers refuse an address that changes at every move of the mouse, so it is written a little later.
const WRITTEN_AFTER_MS = 150;
let address, unwritten, views, shown, isDrawing = false, isSliding = false;

const onGrid = (film, voxel) => voxel.map((index, axis) => film.first[axis] + film.step * index);
const sliceAxis = (plane) => (PLANES[plane] ?? PLANES.axial)[2];
// The only plane of a case that has one slice.
const planeOf = (film) => Object.keys(PLANES).find((plane) => sliceAxis(plane) === film.flatAxis);
const hasScan = (film, role) => (role === IN_COLOUR && data.isInColour ? data.channels.slice(1).every(([each]) => each in film.scans) : role in film.scans);

// The choices that an address makes, and the parts of it that cannot be followed.
function read(text) {
  const asked = new URLSearchParams(text), choices = {}, refused = [];
  const choose = (key, known, usual = known[0]) => {
    const given = asked.getAll(key), isKnown = given.length === 1 && known.includes(given[0]);
    if (!isKnown) refused.push(...given.map((value) => `${key} “${value}”`));
    asked.delete(key);
    choices[key] = isKnown ? given[0] : usual;
  };
  const offered = (name) => [...controls[name].options].map((option) => option.value);
  choose("case", data.films.map((each) => each.case));
  // Another patient's place means nothing in this one.
  if (refused.length) asked.delete("at");
  const film = data.films.find((each) => each.case === choices.case), scans = offered("scan").filter((role) => hasScan(film, role));
  choose("condition", film.frames.map((each) => each.condition), film.opens);
  choose("scan", scans.length ? scans : [""], hasScan(film, data.firstScan) ? data.firstScan : scans[0] ?? "");
  // As the report spells it.
  if (asked.get("region") === "all") asked.delete("region");
  for (const name of ["region", "layer", "plane"]) choose(name, offered(name));
  const plane = planeOf(film) ?? choices.plane;
  const at = asked.get("at") ?? "", place = /^\d+,\d+,\d+$/.test(at) && at.split(",").map((index, axis) => Math.floor((index - film.first[axis]) / film.step));
  const isInside = place && place.every((index, axis) => index >= 0 && index < film.shape[axis]);
  choose("at", isInside ? [at] : [], "");
  refused.push(...[...asked.keys()].map((key) => `“${key}”`));
  return {
    choices, refused, film, plane,
    frame: film.frames.find((each) => each.condition === choices.condition),
    region: data.regions.find((each) => each.name === choices.region),
    voxel: choices.at ? place : undefined,
  };
}

function write() {
  if (unwritten) history.replaceState(null, "", `#${address}`);
  unwritten = clearTimeout(unwritten);
  tellState();
}

// A step is a choice that Back undoes. A move of the cross is none.
function go(changes, isStep) {
  const { choices, film } = read(address);
  if (!choices.at && shown?.address === address) choices.at = onGrid(film, shown.voxel).join();
  const next = new URLSearchParams(Object.entries({ ...choices, ...changes }).filter(([, value]) => value)).toString().replaceAll("%2C", ",");
  if (next === address) return;
  if (isStep) {
    write();
    history.pushState(null, "", `#${next}`);
  } else unwritten ??= setTimeout(write, WRITTEN_AFTER_MS);
  address = next;
  show();
}

function follow() {
  unwritten = clearTimeout(unwritten);
  address = location.hash.slice(1);
  show();
}

function tellState() {
  document.body.dataset.state = stage.hidden ? "still" : isDrawing || unwritten ? "busy" : "ready";
}

function setControls({ choices, refused, film, frame }) {
  for (const radio of stage.querySelectorAll("[name=case]")) radio.checked = radio.value === choices.case;
  data.channels.forEach(([role, name], at) => {
    const disabled = !hasScan(film, role), option = controls.scan.options[at], text = disabled ? `${name} (not available)` : name;
    if (option.text !== text) Object.assign(option, { disabled, text });
  });
  for (const name of MENUS) controls[name].value = choices[name];
  for (const each of stage.querySelectorAll(".of-slices")) each.hidden = Boolean(planeOf(film));
  Object.assign(controls.condition, { max: film.frames.length - 1, value: film.frames.indexOf(frame) });
  controls.condition.setAttribute("aria-valuetext", (element("condition-name").value = frame.condition));
  element("fallback").hidden = !refused.length;
  element("fallback").textContent = `The address asks for what this viewer does not have: ${refused.join(", ")}. It shows ${film.case} under ${frame.condition}, with the choices below.`;
  main.classList.toggle("stale", film !== shown?.film);
}

// What is not at hand from the last view is unpacked.
async function volumesOf({ film, frame, choices }) {
  const isSameFilm = film === shown?.film, volumes = isSameFilm ? { ...shown.volumes, blanks: undefined } : {};
  const smooth = (text, kind) => text && smoothVoxelsOf(text, film.shape, film.grains[kind]);
  if (!isSameFilm) {
    const file = await unpacked(film.reference);
    volumes.reference = file.subarray(HEADER_BYTES);
    volumes.nothing = new Uint8Array(volumes.reference.length);
    volumes.blanks = await Promise.all(views.map(() => Picture.blank(file)));
  }
  if (!isSameFilm || choices.scan !== shown.choices.scan) {
    const roles = choices.scan === data.firstScan && data.isInColour ? data.channels.slice(1).map(([role]) => role) : [choices.scan];
    const planes = await Promise.all(roles.map(async (role) => (await smooth(film.scans[role], "scans")) ?? volumes.nothing));
    volumes.scan = planes[1] ? new Uint8Array(await new Blob(planes).arrayBuffer()) : planes[0];
    // The colours of uncertainty could be taken for the photograph's own.
    volumes.grey = planes[1] ?? planes[0];
  }
  if (frame !== shown?.frame) {
    volumes.mask = await voxelsOf(frame.volumes.mask);
    volumes.bounds = frame.volumes.bounds && (await voxelsOf(frame.volumes.bounds));
    volumes.uncertainty = await smooth(frame.volumes.uncertainty, "uncertainty");
  }
  return volumes;
}

// The values to draw over the scan, their names and colours, and what the legend adds.
function layer({ choices, region, volumes: { reference, mask, bounds, nothing } }) {
  if (choices.layer === "errors") return [errors(reference, mask, region), ERRORS, ""];
  if (choices.layer === "none") return [nothing, {}, `Nothing is drawn over the ${data.words.image}.`];
  if (choices.layer === "bounds") {
    if (!bounds) return [nothing, {}, "This case has no inner and outer masks, as the audit found drift."];
    const number = data.regions.indexOf(region);
    if (number < 0) return [nothing, {}, "Choose a region to see its inner and outer masks."];
    if (number >= data.boundedRegions) return [nothing, {}, `The viewer has inner and outer masks only for the first ${data.boundedRegions} regions.`];
    return [bounds.map((bits) => (bits >> (2 * number)) & 3), BOUNDS, ` of ${region.title}. The outer mask is meant to cover the true region, and the inner to lie within it.`];
  }
  const table = inRegion(region, false);
  return [(choices.layer === "mask" ? mask : reference).map((label) => table[label]), data.labels, ""];
}

function paintMasks(view) {
  const [values, key, note] = layer(view), seen = new Uint8Array(256);
  for (let at = 0; at < values.length; at++) seen[values[at]] = 1;
  views[0].paint(view.volumes.scan, values, (value) => key[value] && [key[value][1], key === ERRORS && value === 1 && !data.isInColour ? 0.3 : 0.8]);
  const entries = Object.entries(key).filter(([value]) => key !== data.labels || seen[value]).map(([, [name, colour]]) => {
    const entry = document.createElement("span"), swatch = Object.assign(document.createElement("span"), { className: "swatch" });
    swatch.style.background = colour;
    entry.append(swatch, name);
    return entry;
  });
  element("legend").replaceChildren(...entries, note || (entries.length ? "" : "This mask is empty here."));
}

function paintDoubts({ volumes: { grey, uncertainty, nothing } }) {
  const { colours, steps } = data.uncertainty;
  views[1]?.paint(grey, uncertainty ?? nothing, (value) => colours[value] && [colours[value], Math.min(value / (0.15 * steps), 1)]);
}

function describeScores({ film, frame, region }) {
  const clean = film.frames[0], predictor = data.predictors[frame.predictor];
  const score = (name, of) => (of(frame) === null ? "" : `${name}: ${of(frame).toFixed(3)}`
    + (frame === clean || of(clean) === null ? ". " : `, against ${of(clean).toFixed(3)} under ${clean.condition}. `));
  const partner = data.hasReference ? "" : " with the clean mask", isEmpty = frame.regionDice.every((each) => each === null);
  const dice = region
    ? score(`Dice of ${region.title}${partner}`, (each) => each.regionDice[data.regions.indexOf(region)]) || `${region.title} has no Dice, as ${film.unscored?.[data.regions.indexOf(region)] ? "nobody contoured it" : "it is in neither mask"}. `
    : isEmpty ? "There is no Dice, as both masks are empty. " : score(`Mean Dice of all regions${partner}`, (each) => each.dice);
  element("scores").textContent = `Predictor: ${predictor}. ${frame.isMissing ? "The prediction is missing, and is drawn as an empty mask. " : ""}${dice}`
    + score("Mean uncertainty of all regions", (each) => each.uncertainty);
}

function describePictures({ film, frame, region, choices, volumes }) {
  const scan = data.channels.find(([role]) => role === choices.scan)?.[1] ?? `no ${data.words.image}`;
  const grey = data.isInColour && choices.scan === IN_COLOUR ? data.channels[2][1] : scan;
  const subjects = [
    choices.layer === "none" ? scan : `${controls.layer.querySelector(`[value=${choices.layer}]`).text}, ${region?.title ?? "all regions"}, on ${scan}`,
    volumes.uncertainty ? `Uncertainty, all regions, on ${grey}` : "This prediction has no map of uncertainty",
  ];
  main.querySelectorAll("figcaption").forEach((caption, at) => {
    caption.replaceChildren(Object.assign(document.createElement("b"), { textContent: film.case }), ` · ${frame.condition} · ${subjects[at]}`);
  });
  const cut = frame.outside ? [`${frame.outside} of the mask's ${data.words.element}s lie outside the pictures, and count in the scores.`] : [];
  element("omissions").hidden = !(element("omissions").textContent = [...film.omissions, ...cut].join(" "));
  document.title = `${film.case}, ${frame.condition}: segrely viewer`;
}

function describeVoxel({ film, voxel, choices, volumes: { reference, mask, uncertainty } }) {
  const at = placeOf(film.shape, voxel), place = onGrid(film, voxel), axis = sliceAxis(choices.plane);
  const mm = film.affine.slice(0, 3).map((row) => (row[3] + place.reduce((sum, index, each) => sum + index * row[each], 0)).toFixed(1));
  const where = data.isOfPhotos ? `Pixel ${place[0]}, ${place[1]}` : `Voxel ${place.join(", ")}, at ${mm.join(", ")} mm in RAS`;
  const named = (label) => `${label} (${label ? data.labels[label][0] : "background"})`;
  const [unit, stride] = film.grains.uncertainty, rough = stride > 1 ? " nearby" : unit > 1 ? ", roughly" : "";
  element("voxel").textContent = `${where}. ${data.reference}: ${named(reference[at])}. Mask: ${named(mask[at])}.`
    + (uncertainty ? ` Uncertainty${rough}: ${(uncertainty[at] / data.uncertainty.steps).toFixed(unit > 1 ? 2 : 3)}.` : "");
  Object.assign(controls.slice, { max: film.shape[axis] - 1, value: voxel[axis] });
  controls.slice.setAttribute("aria-valuetext", (element("slice-name").value = `${choices.plane === "all" ? "axial" : choices.plane} ${place[axis]}`));
}

// It never waits, so the pictures, their names and their scores change as one.
function draw(view) {
  const { film, choices, plane, volumes } = view, differs = (...keys) => keys.some((key) => choices[key] !== shown?.choices[key]);
  view.voxel ??= largestError(errors(volumes.reference, volumes.mask, view.region), film.shape);
  volumes.blanks?.forEach((blank, at) => views[at].hold(blank, film.shape));
  if (differs("case", "condition", "scan")) paintDoubts(view);
  if (differs("case", "condition", "scan", "region", "layer")) {
    paintMasks(view);
    describeScores(view);
    describePictures(view);
  }
  describeVoxel(view);
  main.className = plane === "all" ? "" : "one";
  for (const each of views) each.draw(plane, view.voxel);
  shown = view;
}

// While volumes are unpacked the address may move on, and then only the last one is drawn.
async function show() {
  if (stage.hidden) return;
  setControls(read(address));
  if (isDrawing) return;
  isDrawing = true;
  tellState();
  try {
    const boxes = element("doubts").hidden ? ["masks"] : ["masks", "uncertainty"];
    const moved = (voxel) => read(address).film === shown.film && go({ at: onGrid(shown.film, voxel).join() });
    views ??= await Promise.all(boxes.map((id) => new Picture(element(id), moved).open()));
    while (shown?.address !== address) {
      const view = { address, ...read(address) };
      view.volumes = await volumesOf(view);
      if (view.address === address) draw(view);
    }
  } catch (error) {
    console.error(error);
    giveUp("broken");
  }
  isDrawing = false;
  tellState();
}

function giveUp(notice) {
  stage.hidden = element("fallback").hidden = element("stills").open = true;
  element(notice).hidden = !data.films.length;
  tellState();
}

function listen() {
  stage.addEventListener("change", ({ target: { name, value } }) => {
    isSliding = false;
    if (name === "case") {
      const film = data.films.find((each) => each.case === value), { scan } = read(address).choices;
      go({ case: value, condition: film.opens, scan: hasScan(film, scan) ? scan : "", at: "" }, true);
    } else if (MENUS.includes(name)) go({ [name]: value }, true);
  });
  // One drag over many conditions is one step.
  controls.condition.addEventListener("input", ({ target }) => {
    go({ condition: read(address).film.frames[target.value].condition }, !isSliding);
    isSliding = true;
  });
  controls.slice.addEventListener("input", ({ target }) => {
    const axis = sliceAxis(shown.choices.plane);
    go({ at: onGrid(shown.film, shown.voxel.map((index, each) => (each === axis ? Number(target.value) : index))).join() });
  });
  element("largest").addEventListener("click", () => go({ at: "" }, true));
  stage.addEventListener("submit", (event) => event.preventDefault());
  // A browser may put old values back into the controls just after it has told of a return.
  for (const name of ["popstate", "hashchange", "pageshow"]) {
    addEventListener(name, () => {
      if (name === "popstate" || !unwritten) follow();
      setTimeout(show);
    });
  }
  for (const name of ["click", "blur"]) addEventListener(name, write, true);
  // A page that slept may wake without its pictures.
  stage.addEventListener("webglcontextlost", (event) => {
    event.preventDefault();
    giveUp("broken");
  }, true);
  stage.addEventListener("webglcontextrestored", () => location.reload(), true);
}

if (data.films.length && (data.isOfPhotos || document.createElement("canvas").getContext("webgl2"))) {
  stage.hidden = element("stills").open = false;
  element("doubts").hidden = !data.films.some((each) => each.frames.some((one) => one.volumes.uncertainty));
  element("scale").style.background = `linear-gradient(to right, ${data.uncertainty.colours.join()})`;
  listen();
  follow();
} else giveUp("no-webgl");
