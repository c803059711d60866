// Search, zoom and the links to kernels. One set of listeners serves all the reports of a notebook.
if (!window.graphkernelPage) {
  window.graphkernelPage = true;
  const ZOOM_STEP = 1.25;
  const all = (element, selector) => [...element.querySelectorAll(selector)];
  const on = (type, handle) => document.addEventListener(type, (event) => {
    const report = event.target.closest?.(".gk-report");
    if (report) handle(event, report);
  }, { capture: true, passive: false });

  const reveal = (element, within) => {
    for (let outer = element; outer !== within; outer = outer.parentElement) {
      outer.classList.remove("missed");
      if (outer !== element && outer.matches("details:not([open])")) {
        outer.open = true;
        outer.classList.add("opened");
      }
    }
  };

  const search = (report) => {
    const words = report.querySelector("[type=search]").value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (text) => words.length > 0 && words.every((word) => text.toLowerCase().includes(word));
    const textOf = (row) => `${row.dataset.find} ${(row.matches("details") ? row.firstElementChild : row).textContent}`;
    for (const opened of all(report, ".opened")) {
      opened.open = false;
      opened.classList.remove("opened");
    }
    for (const view of all(report, ".view")) {
      const rows = all(view, "[data-find]"), boxes = all(view, ".drawing g");
      const found = rows.filter((row) => matches(textOf(row)));
      for (const row of rows) row.classList.toggle("missed", words.length > 0);
      for (const box of boxes) box.classList.toggle("found", matches(box.textContent));
      // What lies within a match stays as it was.
      const matched = new Set(found), outermost = found.filter((row) => !matched.has(row.parentElement.closest("[data-find]")));
      for (const row of outermost) all(row, ".missed").forEach((inner) => inner.classList.remove("missed"));
      for (const each of [...outermost, ...all(view, "g.found")]) reveal(each, view);
      const count = report.querySelector(`[value=${view.dataset.view}] + output`);
      count.value = words.length ? `(${outermost.length})` : "";
    }
  };

  const zoom = (figure, key) => {
    const canvas = figure.querySelector(".canvas"), drawing = canvas.querySelector("svg");
    const before = drawing.getBoundingClientRect().width, fitting = canvas.clientWidth - 12;
    const after = key === "0" ? Math.min(fitting, drawing.viewBox.baseVal.width) : before * ZOOM_STEP ** (key === "-" ? -1 : 1);
    drawing.style.setProperty("--zoomed", `${after}px`);
    const kept = (offset, extent) => (offset + extent / 2) * (after / before) - extent / 2;
    canvas.scrollTo(kept(canvas.scrollLeft, canvas.clientWidth), kept(canvas.scrollTop, canvas.clientHeight));
  };

  const showKernel = (report, link) => {
    const graph = link.closest("details.graph") ?? report.querySelector(`details[data-graph="${link.dataset.graph}"]`);
    report.querySelector("[value=graphs]").checked = true;
    for (const row of all(graph, "details.kernel")) row.open = row.dataset.kernel === link.dataset.kernel;
    const shown = graph.querySelector("details.kernel[open]") ?? graph;
    graph.open = true;
    reveal(shown, report);
    shown.scrollIntoView({ block: "nearest" });
    shown.firstElementChild.focus({ preventScroll: true });
  };

  on("input", (event, report) => event.target.type === "search" && search(report));
  on("click", (event, report) => {
    const button = event.target.closest("[data-zoom]"), link = event.target.closest(":is(g, button)[data-kernel]");
    if (button) zoom(button.closest("figure"), button.dataset.zoom);
    if (link) showKernel(report, link);
  });
  on("wheel", (event) => {
    if (!event.ctrlKey || !event.target.closest(".canvas")) return;
    event.preventDefault();
    zoom(event.target.closest("figure"), event.deltaY < 0 ? "+" : "-");
  });
  const onKey = (event, report) => {
    const { key, target } = event, box = report.querySelector("[type=search]");
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (key === "/" && target !== box) {
      box.focus();
    } else if (key === "Escape" && box.value) {
      box.value = "";
      search(report);
    } else if (target.matches(".canvas") && ["+", "=", "-", "0"].includes(key)) {
      zoom(target.closest("figure"), key);
    } else if (target.matches("summary") && ["ArrowLeft", "ArrowRight"].includes(key)) {
      target.parentElement.open = key === "ArrowRight";
    } else if (target.matches("summary") && ["ArrowUp", "ArrowDown"].includes(key)) {
      const rows = all(report, "summary").filter((row) => row.checkVisibility());
      rows[rows.indexOf(target) + (key === "ArrowUp" ? -1 : 1)]?.focus();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  };
  on("keydown", onKey);
  // In a file of its own, the report has the keys before anything is selected.
  document.addEventListener("keydown", (event) => {
    const report = document.querySelector("body > .gk-report");
    if (report && event.target === document.body) onKey(event, report);
  });
}
