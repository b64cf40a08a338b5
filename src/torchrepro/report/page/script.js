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

// A page served over plain HTTP has no clipboard. A click on the command still selects it.
for (const button of navigator.clipboard ? document.querySelectorAll(".command button") : []) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
