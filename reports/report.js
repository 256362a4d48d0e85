const order = new Intl.Collator(undefined, { numeric: true });
for (const button of document.querySelectorAll("table.people th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    const text = (row) => row.cells[header.cellIndex].textContent.trim();
    const compare = header.classList.contains("n") ? (a, b) => a - b : order.compare;
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    body.append(...[...body.rows].sort((a, b) => sign * compare(text(a), text(b))));
  });
}
