"use strict";
// Draws each chart from its data-chart attribute when it nears the screen.

const names = JSON.parse(document.body.dataset.names);
const picker = document.getElementById("card");
const plots = [...document.querySelectorAll(".plot")];
const BAR_PX = 38;
const PANEL_PX = 92;

const tone = (name) => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
const colour = (card) => tone("c" + (card % 8));
const allCards = () => picker.value === "";
// Plotly reads tags and entities in every label.
const text = (label) => label.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const clip = (label, most) => (label.length > most ? label.slice(0, Math.max(1, most - 1)) + "…" : label);
const label = (mark) => [allCards() || !mark.name ? names[mark.card] : "", mark.name].filter(Boolean).join(" · ");
const column = (points, index) => points.map((point) => point[index]);
const axis = (more) => ({
  fixedrange: true, zeroline: false, automargin: true, gridcolor: tone("rule"), exponentformat: "SI", ...more,
});
const caption = (more) => ({ showarrow: false, xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", borderpad: 0, ...more });

function logScale(base, steps) {
  const tickvals = Array.from({ length: 30 }, (_, power) => steps.map((step) => step * base ** (power - 6))).flat();
  return { type: "log", tickvals, ticktext: tickvals.map((tick) => `${+tick.toPrecision(7)}`) };
}

function bars(marks, axes, width) {
  const fill = (mark) => ({ competitor: tone("rival"), ceiling: "rgba(0,0,0,0)" })[mark.role] ?? colour(mark.card);
  const trace = {
    type: "bar", orientation: "h", width: 0.26, hoverinfo: "skip",
    x: marks.map((mark) => mark.value), y: marks.map((_, index) => index),
    marker: {
      color: marks.map(fill), cornerradius: 3,
      line: { color: tone("soft"), width: marks.map((mark) => (mark.role === "ceiling" ? 1 : 0)) },
    },
  };
  // Labels stand above their bars, which leaves the bars a phone's whole width.
  const annotations = marks.flatMap((mark, y) => {
    const figure = (mark.warned ? "⚠ " : "") + mark.text;
    const font = { color: tone(mark.warned ? "warn" : "ink"), size: 13 };
    return [
      caption({ y, yshift: 6, text: text(clip(label(mark), Math.floor((width - 8 * figure.length) / 6.6))) }),
      caption({ y, yshift: 6, x: 1, xanchor: "right", text: `<b>${text(figure)}</b>`, font }),
    ];
  });
  const layout = {
    annotations, margin: { l: 0, r: 0, t: 0, b: 0 },
    xaxis: axis({ visible: false, range: [Math.min(0, ...trace.x), Math.max(0, ...trace.x) * 1.004] }),
    yaxis: axis({ visible: false, range: [marks.length - 0.7, -0.8] }),
  };
  return { traces: [trace], layout };
}

function lines(marks, axes) {
  const traces = [], shapes = [], annotations = [];
  const xs = marks.flatMap((mark) => column(mark.points, 0));
  for (const mark of marks) {
    const points = [...mark.points].sort((a, b) => a[0] - b[0]);
    const color = mark.dashed ? tone("rival") : colour(mark.card);
    traces.push({
      x: column(points, 0), y: column(points, 1), name: text(clip(label(mark), 44)), mode: "lines+markers",
      hoverinfo: "text", hovertext: points.map((point) => text(`${label(mark)} · ${point[2]}`)),
      line: { color, width: 2, dash: mark.dashed ? "dash" : "solid" },
      marker: {
        size: points.map((point) => (point[3] ? 11 : 6)),
        symbol: points.map((point) => (point[3] ? "triangle-up" : "circle")),
        color: points.map((point) => (point[3] ? tone("warn") : color)), opacity: 1, line: { width: 0 },
      },
    });
    const line = { color, width: 1, dash: "dot" };
    if (mark.l2 > 0 && !shapes.some((shape) => shape.x0 === mark.l2)) {
      xs.push(mark.l2);
      shapes.push({ type: "line", x0: mark.l2, x1: mark.l2, yref: "paper", y0: 0, y1: 1, line });
      const side = 3 * mark.l2 > Math.max(...xs) ? { xanchor: "right", xshift: -4 } : { xshift: 4 };
      annotations.push(caption({
        xref: "x", x: Math.log10(mark.l2), ...side, yref: "paper", y: 0, yshift: 2 + 14 * (annotations.length % 6),
        text: `L2 ${+mark.l2.toPrecision(3)} MiB`, font: { color },
      }));
    }
    if (mark.slope) {
      const top = Math.max(...column(points, 1));
      const x = [points[0][0], Math.max(points[0][0], top / mark.slope), points.at(-1)[0]];
      const y = x.map((intensity) => Math.min(top, intensity * mark.slope));
      traces.push({ x, y, mode: "lines", line, hoverinfo: "skip", showlegend: false });
    }
  }
  const layout = {
    shapes, annotations, showlegend: marks.length > 1, margin: { l: 8, r: 8, t: 12, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 0.25 },
    xaxis: axis({
      ...logScale(axes.base, [1]), title: { text: text(axes.x) },
      range: [Math.log10(Math.min(...xs)) - 0.06, Math.log10(Math.max(...xs)) + 0.06],
    }),
    yaxis: axis({ ...(axes.log ? logScale(10, [1, 3]) : { rangemode: "tozero" }), title: { text: text(axes.y) } }),
  };
  return { traces, layout };
}

function timeline(marks) {
  const last = marks.length > 1 ? marks.length : "";
  const layout = {
    annotations: [], margin: { l: 8, r: 8, t: 4, b: 8 }, hovermode: "x",
    xaxis: axis({ title: { text: "seconds" }, anchor: "y" + last }),
  };
  const traces = marks.map((mark, index) => {
    const id = index ? index + 1 : "", share = 1 / marks.length, top = 1 - (index + 0.27) * share;
    const y = column(mark.points, 1), low = Math.min(...y), high = Math.max(...y);
    // At least 5% either way, so that a steady line looks steady.
    const pad = Math.max(0.05 * Math.abs(high), 0.1 * (high - low), 1e-12);
    const range = [low < 0 ? low - pad : Math.max(0, low - pad), high + pad];
    layout["yaxis" + id] = axis({ domain: [Math.max(0, top - 0.73 * share), top], range, nticks: 4 });
    layout.annotations.push(caption({ yref: "paper", y: top, text: text(mark.name), font: { color: tone("ink") } }));
    return {
      x: column(mark.points, 0), y, yaxis: "y" + id, mode: mark.dots ? "markers" : "lines", hoverinfo: "x+y",
      line: { color: colour(mark.card), width: 1.6 }, marker: { color: colour(mark.card), size: 3 },
    };
  });
  return { traces, layout };
}

const KINDS = {
  bars: { build: bars, height: (count) => BAR_PX * count + 6 },
  lines: { build: lines, height: () => 290 },
  timeline: { build: timeline, height: (count) => PANEL_PX * count + 48 },
};

function chartOf(plot) {
  const { kind, marks, axes } = JSON.parse(plot.dataset.chart);
  return { ...KINDS[kind], axes, marks: marks.filter((mark) => (allCards() ? mark.lead : mark.card === +picker.value)) };
}

function draw(plot) {
  watcher.unobserve(plot);
  const { build, marks, axes } = chartOf(plot);
  const { clientWidth: width, clientHeight: height } = plot;
  if (!marks.length || !width) return;
  const { traces, layout } = build(marks, axes, width);
  const shared = {
    width, height, dragmode: false, showlegend: false, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: tone("soft") },
  };
  Plotly.newPlot(plot, traces, { ...shared, ...layout }, { displayModeBar: false, staticPlot: build === bars });
}

const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "400px" },
);

function refresh() {
  document.body.className = "scripted " + (allCards() ? "all-cards" : "one-card");
  for (const element of document.querySelectorAll("[data-cards]")) {
    element.hidden = !allCards() && !element.dataset.cards.split(" ").includes(picker.value);
  }
  for (const section of document.querySelectorAll("section:not([id=results])")) {
    section.hidden = !section.querySelector(".tile:not([hidden])");
  }
  for (const plot of plots) {
    const { marks, height } = chartOf(plot);
    if (plot.data) Plotly.purge(plot);
    plot.style.height = marks.length ? height(marks.length) + "px" : 0;
    watcher.unobserve(plot);
    watcher.observe(plot);
  }
}

let shownWidth = innerWidth;
picker.hidden = names.length < 2;
picker.addEventListener("change", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);
addEventListener("beforeprint", () => plots.forEach(draw));
addEventListener("resize", () => {
  // A phone's address bar changes the height on every scroll.
  if (innerWidth !== shownWidth) refresh();
  shownWidth = innerWidth;
});
refresh();
