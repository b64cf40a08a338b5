// Tests' text reaches the page only as text nodes and attribute values.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const { nights, totals } = data;
const newestFirst = [...nights.keys()].reverse();
const PAGE = 100;
const STATUSES = { p: "passed", k: "flaky", f: "failed", s: "skipped", "-": "not run" };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const number = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${+(100 * share).toPrecision(2)}%`;
const quoted = (word) => (/^[\w/.:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const link = (url, text) => (/^https?:\/\//.test(url ?? "") ? element("a", { href: url }, text) : text);
const commit = (sha) => element("code", {}, link(data.commits && data.commits + sha, sha.slice(0, 12)));
const when = (night) => [`${nights[night].date} (`, commit(nights[night].sha), nights[night].unverified ? ", unverified)" : ")"];
const jobsOf = (night, category) => nights[night].jobs.filter((job) => job.category === category);

// Data

const loaded = new Map();
function load(file) {
  const read = async () => {
    const script = element("script", { src: file });
    await new Promise((onload, onerror) => document.head.append(Object.assign(script, { onload, onerror })));
    script.remove();
    const text = atob(script.packed);
    const bytes = new Uint8Array(text.length).map((_, place) => text.charCodeAt(place));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  };
  const fail = () => {
    loaded.delete(file);
    throw new Error(`${file} cannot be loaded. Reload the page, or copy the whole site.`);
  };
  if (!loaded.has(file)) loaded.set(file, read().catch(fail));
  return loaded.get(file);
}

// Rows by kind. "all" has each test once, and stops where a kind is cut short, so that the order never changes.
function unpack(table) {
  const culprits = table.culprits.map((pairs) => new Map(pairs));
  const words = culprits.map((own) => [...new Set(own.values())].map(({ blame }) => `${blame.commit} #${blame.pull_request ?? ""}`));
  const kinds = { all: [] };
  const seen = new Set();
  let isWhole = true;
  for (const [kind, rows] of Object.entries(table.rows)) {
    kinds[kind] = rows.map(([category, number, id, variant, trend, culprit, slower]) => ({
      category, number, id, variant, slower, trend: table.trends[trend], culprits: culprits[culprit],
      text: `${id} ${variant} ${category} ${[...new Set(words[culprit])].join(" ")}`.toLowerCase(),
    }));
    for (const row of isWhole ? kinds[kind] : []) {
      const key = row.slower && `${row.category} ${row.number}`;
      if (!seen.has(key)) kinds.all.push(row);
      if (key) seen.add(key);
    }
    isWhole &&= rows.length === totals[kind];
  }
  return { kinds, isWhole };
}

let table = unpack(data.first);

async function loadAll() {
  if (table.isWhole) return;
  $("#count").textContent = "Loading every test…";
  const all = await load(data.all);
  if (!table.isWhole) table = unpack(all);
}

// The grid

let kind = "all";
let limit = PAGE;
let shown = [];
let chosen = null;

function remark({ trend, slower }) {
  if (trend.failing_since !== null && kind !== "slower") {
    const streak = trend.row.slice(trend.failing_since).split("f").length - 1;
    return ["failing", `failing ${plural(streak, "night")}`];
  }
  if (slower && (kind === "slower" || !trend.flake_rate)) return ["", `${slower.before} s → ${slower.after} s`];
  if (trend.flake_rate) return ["", `flaky ${percent(trend.flake_rate)}`];
  return ["", trend.failures ? `failed ${plural(trend.failures, "night")}` : ""];
}

const titleOf = (row) => row.id + (row.variant && ` [${row.variant}]`);
const heading = (...parts) => element("th", { scope: "row" }, element("div", {}, ...parts));

function testLine(row) {
  const title = titleOf(row);
  const cut = row.id.split("[")[0].lastIndexOf("::");
  const name = element("span", { className: "name", title },
    cut > 0 && element("span", { className: "dim" }, title.slice(0, cut + 2)),
    element("span", {}, title.slice(cut > 0 ? cut + 2 : 0)));
  const [tone, text] = remark(row);
  const cells = newestFirst.map((night) => {
    const slow = row.slower && night >= row.slower.night ? " slow" : "";
    return element("td", { className: row.trend.row[night] + slow + (row.culprits.has(night) ? " blamed" : "") });
  });
  cells[0].tabIndex = 0;
  const category = data.categories.length > 1 && element("span", { className: "category" }, row.category);
  return element("tr", {}, heading(category, name, element("span", { className: `remark ${tone}` }, text)), ...cells);
}

function jobLine(category) {
  const cells = newestFirst.map((night) => element("td", { className: nights[night].conclusions[category] ?? "" }));
  cells[0].tabIndex = 0;
  return Object.assign(element("tr", {}, heading(`${category} job`), ...cells), { category });
}

async function draw() {
  const isFiltered = () => $("#filter").value.trim() || $("#category").value;
  try {
    if (isFiltered() || table.kinds[kind].length < Math.min(limit, totals[kind] ?? Infinity)) await loadAll();
  } catch (error) {
    $("#count").textContent = error.message;
    $("tbody").replaceChildren();
    return;
  }
  const [words, category] = [$("#filter").value.toLowerCase().split(/\s+/), $("#category").value];
  const rows = table.kinds[kind].filter(
    (row) => (!category || row.category === category) && words.every((word) => row.text.includes(word)));
  const total = table.isWhole ? rows.length : (totals[kind] ?? data.tests);
  shown = rows.slice(0, limit);
  $("tbody").replaceChildren(...shown.map(testLine));
  $("#count").textContent = shown.length < total ? `${number(shown.length)} of ${plural(total, "test")}` : plural(total, "test");
  $("#more").hidden = shown.length >= total;
  for (const button of $("#kinds").children) button.setAttribute("aria-pressed", button.value === kind);
}

// One cell

function describeJob(job) {
  const counts = Object.entries(job.counts).filter(([, count]) => count).map(([name, count]) => `${number(count)} ${name}`);
  const text = ` ended in ${job.conclusion}${counts.length ? `, with ${counts.join(", ")}` : ""}. ${job.reason}`;
  return element("p", { className: "dim" }, "Run ", link(job.url, job.run), job.conclusion === "running" ? " was still running." : text);
}

function describeCulprit({ blame, night }, shownNight) {
  return element("p", { className: "culprit" },
    element("b", {}, blame.is_proved ? "Culprit: " : "Suspect, not proved: "), commit(blame.commit),
    ` ${blame.subject.replace(` (#${blame.pull_request})`, "")} `,
    blame.pull_request && link(blame.pull_request_url, `#${blame.pull_request}`),
    night !== shownNight && element("span", { className: "dim" }, ` Found for the failure of ${nights[night].date}.`));
}

function describeTrend({ trend, slower }) {
  const parts = [];
  if (trend.failing_since !== null) {
    parts.push("Failing since ", ...when(trend.failing_since));
    parts.push(...(trend.last_passed === null ? [", with no pass in these nights. "] : ["; last passed ", ...when(trend.last_passed), ". "]));
  }
  if (trend.flake_rate) parts.push(`Flaky on ${percent(trend.flake_rate)} of ${plural(trend.executed, "night")}. `);
  if (slower) parts.push(`Slower since `, ...when(slower.night), `: from ${slower.before} s to ${slower.after} s.`);
  return parts;
}

async function describeTest(row, night) {
  const status = row.trend.row[night];
  const parts = [
    element("h2", {}, titleOf(row)),
    element("p", {}, element("i", { className: status }), element("b", {}, STATUSES[status]), " on ", ...when(night), ". ", ...describeTrend(row)),
    row.culprits.has(night) && describeCulprit(row.culprits.get(night), night),
  ];
  const jobs = jobsOf(night, row.category);
  for (const job of "fk".includes(status) ? jobs.filter((job) => job.file) : []) {
    const [message, details] = (await load(job.file))[row.number] ?? [];
    if (message === undefined) continue;
    const command = `${data.program} repro ${job.run} ${data.options} --test ${quoted(row.id)}`;
    // The traceback is last, as it can push all that follows out of sight.
    const blocks = Object.entries({ message, command, details }).map(([className, text]) => text && element("pre", { className }, text.trimEnd()));
    return [...parts, describeJob(job), ...blocks];
  }
  return [...parts, ...describeJobs(jobs)];
}

const describeJobs = (jobs) => (jobs.length ? jobs.map(describeJob) : [element("p", {}, "This job has no record on this night.")]);

async function choose(cell) {
  chosen?.classList.remove("chosen");
  chosen = cell;
  $("aside").hidden = !cell;
  if (!cell) return;
  cell.classList.add("chosen");
  const [line, night] = [cell.parentElement, newestFirst[cell.cellIndex - 1]];
  const parts = line.category
    ? [element("h2", {}, `${line.category} job on `, ...when(night)), ...describeJobs(jobsOf(night, line.category))]
    : await describeTest(shown[line.sectionRowIndex], night).catch((error) => [element("p", {}, error.message)]);
  if (chosen !== cell) return;
  $("aside").replaceChildren(...parts.filter(Boolean), element("button", { onclick: () => choose(null) }, "Close"));
  const below = cell.getBoundingClientRect().bottom - $("main").getBoundingClientRect().bottom + 20;
  $("main").scrollTop += Math.max(0, below);
}

// The address holds the filter, so that a view can be shared.

function filterChanged() {
  const given = Object.entries({ kind: kind === "all" ? "" : kind, category: $("#category").value, filter: $("#filter").value });
  history.replaceState(null, "", `#${new URLSearchParams(given.filter(([, value]) => value))}`);
  limit = PAGE;
  choose(null);
  draw();
}

function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  kind = Object.hasOwn(totals, given.get("kind")) ? given.get("kind") : "all";
  $("#category").value = data.categories.includes(given.get("category")) ? given.get("category") : "";
  $("#filter").value = given.get("filter") ?? "";
  draw();
}

function moveWithKeys(event) {
  const cell = event.target.closest("td");
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Enter: [0, 0] }[event.key];
  const next = cell && move && $("table").rows[cell.parentElement.rowIndex + move[0]]?.cells[cell.cellIndex + move[1]];
  if (next?.tagName !== "TD") return;
  event.preventDefault();
  focusOn(next);
}

function focusOn(cell) {
  if (!cell.hasAttribute("tabindex")) cell.tabIndex = -1;
  cell.focus();
  choose(cell);
}

document.title = $("h1").textContent = `Test history: ${data.title}`;
$("#notes").append(...data.notes.map((note) => element("p", {}, note)));
$("#category").append(...data.categories.map((name) => element("option", { value: name }, name)));
for (const [value, count] of Object.entries({ all: data.tests, ...totals })) {
  const onclick = () => { kind = value; filterChanged(); };
  $("#kinds").append(element("button", { value, onclick }, `${value} `, element("b", {}, number(count))));
}
if (nights.length) {
  $("#span").append(`${plural(nights.length, "night")}, newest first. The last is `, ...when(nights.length - 1), ".");
  const dates = newestFirst.map((night) =>
    element("th", { scope: "col", title: `${nights[night].date} ${nights[night].sha}` }, element("div", {}, nights[night].date.slice(5) + (nights[night].unverified ? "?" : ""))));
  const hasBrokenBuild = nights.some(({ conclusions }) => (conclusions.build ?? "success") !== "success");
  $("thead tr").append(...dates);
  $("thead").append(...[...(hasBrokenBuild ? ["build"] : []), ...data.categories].map(jobLine));
} else {
  $("#span").append("There is no night yet.");
}
$("#filter").oninput = $("#category").onchange = filterChanged;
$("#more").onclick = () => { limit += PAGE; draw(); };
$("table").addEventListener("click", ({ target }) => target.tagName === "TD" && focusOn(target));
$("table").onkeydown = moveWithKeys;
document.addEventListener("keydown", ({ key }) => key === "Escape" && choose(null));
onhashchange = followAddress;
followAddress();
