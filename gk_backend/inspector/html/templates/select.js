// Selecting a kernel in the picture opens its row. One listener serves all the reports of a notebook.
if (!window.graphkernelListens) {
  window.graphkernelListens = true;
  document.addEventListener("click", (event) => {
    const group = event.target.closest?.(".gk-report g[data-kernel]");
    if (!group) return;
    for (const row of group.closest("details.graph").querySelectorAll("details.kernel")) {
      row.open = row.dataset.kernel === group.dataset.kernel;
    }
    group.closest("details.graph").querySelector("details.kernel[open]").scrollIntoView({ block: "nearest" });
  });
}
