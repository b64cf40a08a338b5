// Draws the history's grid and the panel for one cell.
// Tests' text reaches the page only as text nodes and attribute values.
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const { nights, totals } = data;
const newestFirst = [...nights.keys()].reverse();
const PAGE = 100;
const STATUSES = { p: "passed", k: "flaky", f: "failed", s: "skipped", c: "the file ran, and cases in it failed", "-": "not run" };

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
const keyOf = (row) => row.id + (row.variant && ` ${row.variant}`);
const pageOf = (night, name) => `nights/${nights[night].id}/${name}`;
const times = (count) => ["", "once", "twice"][count] ?? `${count} times`;
// Whether a night's tests have no result because their job was cut off or never ran.
const isLost = (night, category) => jobsOf(night, category).some((job) =>
  job.missing || ["error", "cancelled"].includes(job.conclusion) || (job.conclusion === "failure" && !job.counts.failed));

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

// Unpack the rows, by kind. "all" has each test once, and stops where a kind is cut short, so that the order never changes.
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
let open = null; // The open cell, as { job, test, night }. A job's own cell has no test.

function remark({ trend, slower }) {
  if (trend.failing_since !== null && kind !== "slower") {
    const streak = trend.row.slice(trend.failing_since).split("f").length - 1;
    return ["failing", `failing ${plural(streak, "night")}`];
  }
  if (slower && (kind === "slower" || !trend.flake_rate)) return ["", `${slower.before} s → ${slower.after} s`];
  if (trend.flake_rate) return ["", `flaky ${percent(trend.flake_rate)}`];
  return ["", trend.times_fixed > 1 ? `fixed ${times(trend.times_fixed)}` : trend.failures ? `failed ${plural(trend.failures, "night")}` : ""];
}

const titleOf = (row) => row.id + (row.variant && ` [${row.variant}]`);
const heading = (...parts) => element("th", { scope: "row" }, element("div", {}, ...parts));

// A name is never cut short at its end, where tests differ most. It wraps, after an underscore if it can.
function breakable(text) {
  const whole = text.length > 400 ? `${text.slice(0, 200)}…${text.slice(-200)}` : text;
  return whole.split(/(?<=_|::|\/)/).flatMap((part) => [part, element("wbr", {})]);
}

function testLine(row) {
  const title = titleOf(row);
  const cut = row.id.split("[")[0].lastIndexOf("::");
  const href = addressOf({ job: row.category, test: keyOf(row), night: row.trend.last_failed ?? nights.length - 1 });
  const name = element("a", { className: "name", title, href, tabIndex: -1 },
    cut > 0 && element("span", { className: "dim" }, ...breakable(title.slice(0, cut + 2))),
    element("span", {}, ...breakable(title.slice(cut > 0 ? cut + 2 : 0))));
  const [tone, text] = remark(row);
  const cells = newestFirst.map((night) => {
    const status = row.trend.row[night];
    const marks = [row.slower && night >= row.slower.night && "slow", row.culprits.has(night) && "blamed", status === "-" && isLost(night, row.category) && "lost"];
    return element("td", { className: [status, ...marks].filter(Boolean).join(" ") });
  });
  cells[0].tabIndex = 0;
  const category = data.categories.length > 1 && element("span", { className: "category" }, row.category);
  const line = element("tr", {}, heading(category, name, element("span", { className: `remark ${tone}` }, text)), ...cells);
  return Object.assign(line, { job: row.category, test: keyOf(row) });
}

function jobLine(job) {
  const cells = newestFirst.map((night) => element("td", { className: nights[night].conclusions[job] ?? "absent" }));
  cells[0].tabIndex = 0;
  return Object.assign(element("tr", {}, heading(`${job} job`), ...cells), { job, test: null });
}

const isOpen = (row) => row.category === open?.job && keyOf(row) === open.test;

async function draw() {
  const isFiltered = () => $("#filter").value.trim() || $("#category").value;
  try {
    const isHidden = open?.test && !table.kinds[kind].some(isOpen);
    if (isFiltered() || isHidden || table.kinds[kind].length < Math.min(limit, totals[kind] ?? Infinity)) await loadAll();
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
  if (!shown.some(isOpen)) shown.unshift(...rows.filter(isOpen));
  $("tbody").replaceChildren(...shown.map(testLine));
  $("tbody").classList.toggle("long", shown.some((row) => titleOf(row).length > 80)); // So that rows are of one height.
  $("#count").textContent = shown.length < total ? `${number(shown.length)} of ${plural(total, "test")}` : plural(total, "test");
  $("#more").hidden = shown.length >= total;
  for (const button of $("#kinds").children) button.setAttribute("aria-pressed", button.value === kind);
}

// One cell

function describeJob(job) {
  const counts = Object.entries(job.counts).filter(([, count]) => count).map(([name, count]) => `${number(count)} ${name}`);
  const ending = { running: "was still running", cancelled: "was cancelled", skipped: "was skipped" }[job.conclusion] ?? `ended in ${job.conclusion}`;
  const isPlain = job.conclusion === "failure" && job.counts.failed; // Its reason only counts them again.
  return [
    !job.missing && element("p", { className: "dim" },
      `The ${job.category} run `, link(job.url, job.run), ` ${ending}${counts.length ? `, with ${counts.join(", ")}` : ""}.`),
    job.reason && !isPlain && element("pre", { className: `reason ${job.conclusion}` }, job.reason),
  ];
}

// The jobs to describe for a cell. If its own left no record, a failed build may say why.
function jobsToTell(night, category) {
  const own = jobsOf(night, category);
  const builds = jobsOf(night, "build").filter((job) => job.conclusion !== "success");
  return own.every((job) => job.missing) ? [...own, ...builds] : own;
}

async function describeJobs(night, category, withLogs) {
  const jobs = jobsToTell(night, category);
  const files = await Promise.all(jobs.filter((job) => withLogs && job.file).map((job) => load(job.file)));
  const logs = files.flatMap(({ logs }) => Object.values(logs)).slice(0, 5).map(([step, page]) => [`Log of ${step}`, page]);
  return [
    links(night, [["Report", "report.html"], ...logs]),
    !jobsOf(night, category).length && element("p", {}, "This job has no record on this night."),
    ...jobs.flatMap(describeJob),
  ];
}

function links(night, pages) {
  const anchors = pages.filter(Boolean).map(([text, page]) => element("a", { href: pageOf(night, page) }, text));
  return nights[night].has_report && element("p", { className: "links" }, ...anchors);
}

function copyable(command) {
  const block = element("pre", { className: "command" }, command);
  const onclick = async ({ target }) => {
    getSelection().selectAllChildren(block);
    // A page served over plain HTTP has no `clipboard`.
    await (navigator.clipboard?.writeText(command) ?? document.execCommand("copy"));
    target.textContent = "Copied";
  };
  return element("div", { className: "copy" }, block, element("button", { onclick }, "Copy"));
}

function describeCulprit({ blame, night, unchecked }, shownNight) {
  return element("p", { className: "culprit" },
    element("b", {}, `${blame.is_proved ? "Culprit" : "Suspect, not proved"}${unchecked ? ` (${unchecked})` : ""}: `), commit(blame.commit),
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
  if (trend.times_fixed > 1) parts.push(`It broke and was fixed ${times(trend.times_fixed)}. `);
  if (slower) parts.push(`Slower since `, ...when(slower.night), `: from ${slower.before} s to ${slower.after} s.`);
  return parts;
}

async function describeTest(row, night) {
  const status = row.trend.row[night];
  const parts = [
    element("h2", {}, ...breakable(titleOf(row))),
    element("p", {}, element("i", { className: status }), element("b", {}, STATUSES[status]), " on ", ...when(night), ". ", ...describeTrend(row)),
    row.culprits.has(night) && describeCulprit(row.culprits.get(night), night),
  ];
  const place = `#${encodeURIComponent(`${row.category}/${keyOf(row)}`)}`;
  for (const job of "fk".includes(status) ? jobsOf(night, row.category).filter((job) => job.file) : []) {
    const { messages, logs } = await load(job.file);
    const [message, details, step] = messages[row.number] ?? [];
    if (message === undefined) continue;
    const name = row.id.includes("::") ? `#${encodeURIComponent(row.id.split("::").at(-1))}` : "";
    const block = (className, text) => text && element("pre", { className }, text.trimEnd());
    // The traceback is last, as it can push all that follows out of sight.
    return [
      ...parts,
      links(night, [
        ["Report", `report.html${place}`],
        logs[step] && ["Log", logs[step][1] + name],
        nights[night].has_bisection && row.culprits.has(night) && ["Bisection", `bisect.html${place}`],
      ]),
      block("message", details ? message.split("\n\nTo execute this test")[0] : message), // The traceback has the rest.
      copyable(`${data.program} repro ${job.run} ${data.options} --test ${quoted(row.id)}`),
      ...describeJob(job),
      block("details", details),
    ];
  }
  return [...parts, ...(await describeJobs(night, row.category, status === "-"))];
}

async function describe({ job, test, night }) {
  if (test === null) return [element("h2", {}, `${job} job on `, ...when(night)), ...(await describeJobs(night, job, true))];
  const row = shown.find(isOpen) ?? (await loadAll(), table.kinds.all.find(isOpen));
  return row ? describeTest(row, night) : [element("h2", {}, test), element("p", {}, "This site has no row for that test.")];
}

async function showOpen() {
  const wanted = open;
  const line = wanted && [...$("table").rows].find(({ job, test }) => job === wanted.job && test === wanted.test);
  const cell = line?.cells[nights.length - wanted.night];
  $(".chosen")?.classList.remove("chosen");
  $("aside").hidden = !wanted;
  if (!wanted) return;
  if (cell) {
    cell.classList.add("chosen");
    if (!cell.hasAttribute("tabindex")) cell.tabIndex = -1;
    cell.focus({ preventScroll: true });
  }
  const parts = await describe(wanted).catch((error) => [element("p", {}, error.message)]);
  if (open !== wanted) return;
  $("aside").replaceChildren(...parts.filter(Boolean), element("button", { onclick: () => choose(null) }, "Close"));
  $("aside").scrollTop = 0;
  if (!cell) return;
  // The names and the dates stay in place, and must not cover the cell.
  Object.assign($("main").style, { scrollPaddingLeft: `${line.cells[0].offsetWidth}px`, scrollPaddingTop: `${$("thead").offsetHeight}px` });
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// The address holds the filter and the open cell, so that a view can be shared and Back returns to it.

function addressOf(cell) {
  const view = { kind: kind === "all" ? "" : kind, category: $("#category").value, filter: $("#filter").value };
  const given = Object.entries({ ...view, ...cell, night: cell && nights[cell.night].id });
  return `#${new URLSearchParams(given.filter(([, value]) => value))}`;
}

function choose(cell, isNewEntry = true) {
  if (!cell && !open) return;
  open = cell;
  if (addressOf(cell) !== location.hash) history[isNewEntry ? "pushState" : "replaceState"](null, "", addressOf(cell));
  showOpen();
}

function filterChanged() {
  if (open) choose(null);
  else history.replaceState(null, "", addressOf(null));
  limit = PAGE;
  draw();
}

async function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  kind = Object.hasOwn(totals, given.get("kind")) ? given.get("kind") : "all";
  $("#category").value = data.categories.includes(given.get("category")) ? given.get("category") : "";
  $("#filter").value = given.get("filter") ?? "";
  const night = nights.findIndex(({ id }) => id === given.get("night"));
  open = night >= 0 && given.get("job") ? { job: given.get("job"), test: given.get("test"), night } : null;
  $("#gone").hidden = night >= 0 || !given.get("night");
  await draw();
  showOpen();
}

const placeOf = (cell) => ({ job: cell.parentElement.job, test: cell.parentElement.test, night: newestFirst[cell.cellIndex - 1] });

function moveWithKeys(event) {
  const cell = event.target.closest("td");
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Enter: [0, 0] }[event.key];
  const next = cell && move && $("table").rows[cell.parentElement.rowIndex + move[0]]?.cells[cell.cellIndex + move[1]];
  if (next?.tagName !== "TD" || event.altKey || event.metaKey) return; // With those, an arrow is Back or Forward.
  event.preventDefault();
  choose(placeOf(next), !open);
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
  const dates = newestFirst.map((night) => {
    const { date, sha, unverified, has_report } = nights[night];
    const label = element(has_report ? "a" : "div", { href: pageOf(night, "report.html") }, date.slice(5) + (unverified ? "?" : ""));
    return element("th", { scope: "col", title: `${date} ${sha}${unverified ? ", unverified" : ""}` }, label);
  });
  const hasBrokenBuild = nights.some(({ conclusions }) => (conclusions.build ?? "success") !== "success");
  $("thead tr").append(...dates);
  $("thead").append(...[...(hasBrokenBuild ? ["build"] : []), ...data.categories].map(jobLine));
} else {
  $("#span").append("There is no night yet.");
}
$("#filter").oninput = $("#category").onchange = filterChanged;
$("#more").onclick = () => { limit += PAGE; draw(); };
$("table").addEventListener("click", ({ target }) => target.tagName === "TD" && choose(placeOf(target)));
$("table").addEventListener("keydown", moveWithKeys);
document.addEventListener("keydown", ({ key }) => key === "Escape" && choose(null));
onhashchange = followAddress;
followAddress();
