const filter = document.getElementById("filter");
const rows = [...document.querySelectorAll(".row")].map((row) => [row, row.textContent.toLowerCase()]);

filter?.removeAttribute("hidden");
filter?.addEventListener("input", () => {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  let shown = 0;
  for (const [row, text] of rows) {
    row.hidden = !words.every((word) => text.includes(word));
    shown += !row.hidden;
  }
  for (const section of document.querySelectorAll("section")) {
    section.hidden = words.length > 0 && !section.querySelector(".row:not([hidden])");
  }
  document.getElementById("matches").textContent = words.length ? `${shown} of ${rows.length}` : "";
});

// On a narrow screen, a test's name then wraps between its words.
for (const name of document.querySelectorAll(".test > code, .blamed li > code")) {
  name.replaceChildren(...name.textContent.split(/(?<=_|::)/).flatMap((word) => [document.createElement("wbr"), word]));
}

// The address names a test: its row in a report, or its name in a log.
function followAddress() {
  const name = new URLSearchParams(`name=${location.hash.slice(1).replaceAll("+", "%2B").replaceAll("&", "%26")}`).get("name");
  const [row, log] = [document.getElementById(name), document.getElementById("log")];
  if (row?.tagName === "DETAILS") row.open = true;
  if (!log || !name) return;
  const mark = () => Object.assign(document.createElement("mark"), { textContent: name });
  const [first, ...rest] = log.textContent.split(name);
  log.replaceChildren(first, ...rest.slice(0, 999).flatMap((text) => [mark(), text]), ["", ...rest.slice(999)].join(name));
  // pytest heads a traceback with "___ name ___". The first mention may be only in a list of all tests.
  const marks = [...log.querySelectorAll("mark")];
  (marks.find(({ nextSibling }) => /^ _/.test(nextSibling?.textContent)) ?? marks[0])?.scrollIntoView({ block: "center" });
}
addEventListener("hashchange", followAddress);
followAddress();

// A page served over plain HTTP has no clipboard. A click on the command still selects it.
for (const button of navigator.clipboard ? document.querySelectorAll(".command button") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
