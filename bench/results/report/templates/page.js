// Shows the view that the address names. A table's filter follows the `?`.

const MAX_PRINTED_ROWS = 500;
const [lead, blocks, doubted] = ["lead", "blocks", "doubted"].map((id) => document.getElementById(id));

function partsOf(href) {
  return href.slice(1).split("?")[0].split("/").map((part) => {
    try { return decodeURIComponent(part); } catch { return part; }
  });
}

const keyOf = (href) => JSON.stringify(partsOf(href));
const VIEWS = new Map([...document.querySelectorAll("[data-view]")].map((script) => [keyOf(script.dataset.view), script]));
// `#baseline` alone is that question's front page.
const FRONTS = new Map([...document.querySelectorAll("header a")].map((tab) => ["#" + partsOf(tab.hash)[0], tab.hash]));
const hasView = (href) => VIEWS.has(keyOf(href));
const tabOf = (href) => ({ run: "runs", figure: "figures" })[partsOf(href)[0]] ?? partsOf(href)[0];

async function viewAt(href) {
  const [kind, ...rest] = partsOf(href);
  const view = hasView(href) ? JSON.parse(VIEWS.get(keyOf(href)).textContent)
    : kind === "run" ? await runView(...rest) : kind === "figure" ? await figureView(...rest) : null;
  return view ?? { answer: "This report has nothing at that address.", notes: ["It may be of a report with other runs."], blocks: [] };
}

function pickerNode([label, options], href) {
  const here = partsOf(href);
  const fits = options.filter(([, value]) => partsOf(value).every((part, index) => part === here[index]));
  const select = element("select", { onchange: () => (location.hash = select.value) }, ...options.map(([text, value]) => element("option", { value }, text)));
  select.value = (fits.at(-1) ?? options[0])[1];
  return element("label", {}, label, select);
}

function gaugeNode([cell, share, floor, source]) {
  const track = element("div", { className: "track" }, element("i", { style: `width: ${Math.min(100, 100 * share)}%` }), floor && element("u", { style: `left: ${100 * floor}%` }));
  const top = element("p", {}, cellNode(cell), element("b", {}, `${(100 * share).toFixed(0)}%`));
  return element("div", { className: `gauge ${cell.tone === "bad" ? "low" : ""}` }, top, track, element("small", {}, source));
}

function blockNode(block) {
  const heading = element("h2", {}, block.title, block.about && element("span", {}, " " + block.about));
  if (block.kind === "table") return element("section", { className: "table" }, heading, element("table", { block }));
  if (block.kind === "gauges") return element("section", { className: "whole" }, heading, element("div", { className: "gauges" }, ...block.gauges.map(gaugeNode)));
  if (block.kind === "facts") {
    const facts = block.facts.map(([title, cell]) => element("div", {}, element("dt", {}, title), element("dd", {}, cellNode(cell))));
    return element("section", { className: block.whole ? "whole" : "" }, heading, element("dl", {}, ...facts));
  }
  const save = ["png", "svg"].map((format) => element("button", { onclick: () => saveChart(block, format), title: "Save this chart" }, format.toUpperCase()));
  const plot = block.kind === "bars" ? element("div", { className: "bars" }, ...barNodes(block)) : element("div", { className: "plot", block, role: "img", ariaLabel: `${block.title}, ${block.about}` });
  return element("section", { className: block.kind === "trend" ? "chart whole" : "chart" }, element("div", { className: "save" }, ...save), heading, plot);
}

const plots = () => [...blocks.querySelectorAll(".plot")];
let tables = [];
let turn = 0;

async function show() {
  const mine = ++turn, asked = location.hash, href = FRONTS.get(asked) ?? (asked || document.body.dataset.first);
  delete document.body.dataset.shown;
  const [view, { jQuery }] = await Promise.all([viewAt(href), library]);
  if (mine !== turn) return;
  tables.forEach((table) => table.destroy(true));
  plots().forEach((plot) => window.Plotly?.purge(plot));
  document.title = `${view.answer} · gpubench`;
  for (const tab of document.querySelectorAll("header a")) tab.ariaCurrent = tabOf(tab.hash) === tabOf(href) ? "page" : null;
  doubted.hidden = ["doubts", "run", "figure"].includes(partsOf(href)[0]);
  const notes = (view.notes ?? []).map((note) => element("p", { className: note.startsWith("⚠") ? "note warn" : "note" }, note));
  const pickers = element("div", { className: "pickers" }, ...(view.pickers ?? []).map((each) => pickerNode(each, href)));
  lead.replaceChildren(element("div", {}, element("h1", {}, view.answer), ...notes), pickers);
  const all = view.blocks.flatMap((block) => (block.listed ? [block, trendTable(block)] : [block]));
  blocks.replaceChildren(...all.map(blockNode), element("p", { className: "note whole" }, view.method));
  const charts = blocks.querySelectorAll("section:not(.table, .whole)");
  // A chart that would stand alone in its row takes all of it.
  if (charts.length % 2) charts[charts.length > 2 && all[0].kind === "bars" && all[0].ratios ? 0 : charts.length - 1].classList.add("whole");
  const filters = new URLSearchParams(href.split("?")[1]);
  tables = [...blocks.querySelectorAll("table")].map((node, index) => drawTable(jQuery, node, node.block, filters.get(`q${index}`) ?? "", (text) => {
    text ? filters.set(`q${index}`, text) : filters.delete(`q${index}`);
    history.replaceState(history.state, "", href.split("?")[0] + (filters.size ? `?${filters}` : ""));
  }));
  if (plots().length && !window.Plotly) await new Promise((painted) => setTimeout(painted, 30));
  if (mine !== turn) return;
  plots().forEach(drawChart);
  scrollTo(0, history.state?.scrolled ?? 0);
  document.body.dataset.shown = asked;
}

// Paper is white and narrow, and has no next page of a table.
function fitPaper(on) {
  document.documentElement.classList.toggle("paper", on);
  plots().forEach(drawChart);
  tables.forEach((table) => table.page.len(on ? MAX_PRINTED_ROWS : pageRows()).draw());
}

let shownWidth = innerWidth;
history.scrollRestoration = "manual";
addEventListener("hashchange", show);
addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""), true);
addEventListener("beforeprint", () => fitPaper(true));
addEventListener("afterprint", () => fitPaper(false));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots().forEach(drawChart));
addEventListener("resize", () => {
  // A phone's address bar changes the height on every scroll.
  if (innerWidth !== shownWidth) plots().forEach(drawChart);
  shownWidth = innerWidth;
});
show();
