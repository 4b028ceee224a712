// Turns a chart's block into plotly's traces and layout.

const CARDS = JSON.parse(document.getElementById("card-list").textContent);
const LABEL_PX = 16;
const PANEL_PX = 100;
const CLEAR = "rgba(0,0,0,0)";

const tone = (name) => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
const colourName = (card, index = 0) => "c" + ((card ? CARDS.indexOf(card) : index) % 12);
const colour = (card, index) => tone(colourName(card, index));
// Plotly reads tags and entities in every label.
const inert = (label) => label.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const column = (rows, index) => rows.map((row) => row[index]);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const axis = (more) => ({ fixedrange: true, zeroline: false, automargin: true, gridcolor: tone("rule"), exponentformat: "none", ...more });
const caption = (more) => ({ showarrow: false, xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", borderpad: 0, align: "left", ...more });
const upright = (x, color, dash = "dot") => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color, width: 1, dash } });
const LOG_TICKS = Array.from({ length: 30 }, (_, index) => [+`1e${index - 12}`, +`3e${index - 12}`]).flat();
const LEGEND = { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 0.35 };

const ruler = document.createElement("canvas").getContext("2d");
function widthOf(text, style = "12px") {
  ruler.font = `${style} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

// Plotly does not wrap, and a label that is cut may lose what tells it from its neighbour.
function wrap(label, width) {
  const lines = [""];
  for (const word of label.match(/\S{1,24}\s*/g) ?? []) {
    if (lines.at(-1) && widthOf(lines.at(-1) + word.trimEnd()) > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines.map((line) => inert(line.trimEnd()));
}

const barColour = (bar) => (bar.tone ? (bar.tone === "soft" ? "rival" : bar.tone) : colourName(bar.card));
const barFigure = (bar) => (bar.doubtful ? "⚠ " : "") + bar.text;
const barLengths = ({ bars, ratios }) => bars.map((bar) => (ratios ? Math.log2(bar.value) : bar.value));

// On the page a bar is a link, whose label wraps and which needs no plotly.
function barNodes(block) {
  const lengths = barLengths(block), room = block.ratios ? 0.25 : 0;
  const low = Math.min(-room, ...lengths), span = Math.max(room, ...lengths) - low || 1;
  const percent = (length) => `${(100 * length) / span}%`;
  return block.bars.map((bar, index) => {
    const length = lengths[index];
    const fill = `margin-left: ${percent(Math.min(0, length) - low)}; width: ${percent(Math.abs(length))}; background: var(--${barColour(bar)})`;
    const track = element("div", { className: "track" }, element("i", { style: fill }), block.ratios && element("u", { style: `left: ${percent(-low)}` }));
    const figure = element("b", { className: bar.doubtful ? "warn" : "" }, barFigure(bar));
    return element("a", { className: "bar", href: bar.href }, element("p", {}, element("span", {}, bar.label), figure), track);
  });
}

// The same bars, for a saved picture.
function bars(block, width) {
  const labels = block.bars.map((bar) => wrap(bar.label, width / 2)), y = labels.map((_, index) => index);
  const trace = {
    type: "bar", orientation: "h", x: barLengths(block), y, marker: { color: block.bars.map((bar) => tone(barColour(bar))) },
  };
  const layout = {
    height: y.length * (LABEL_PX * most(labels.map((lines) => lines.length)) + 12), margin: { l: 0, r: 130, t: 0, b: 0 },
    annotations: block.bars.map((bar, at) => caption({ x: 1, xshift: 12, y: at, yanchor: "middle", text: `<b>${inert(barFigure(bar))}</b>` })),
    xaxis: axis({ showticklabels: false, showgrid: false, zeroline: true, zerolinecolor: tone("ink") }),
    yaxis: axis({ tickvals: y, ticktext: labels.map((lines) => lines.join("<br>")), ticklabelstandoff: 8, autorange: "reversed", showgrid: false }),
  };
  return { traces: [trace], layout };
}

const markers = (doubtful, color, size = 7) => ({
  size: doubtful.map((each) => (each ? 11 : size)), symbol: doubtful.map((each) => (each ? "triangle-up" : "circle")),
  color: doubtful.map((each) => (each ? tone("warn") : color)), opacity: 1, line: { width: 0 },
});

function lines(block, width) {
  const xs = [...new Set(block.lines.flatMap((line) => column(line.dots, 0)))].sort((a, b) => a - b);
  const log = xs[0] > 0 && xs.at(-1) >= 8 * xs[0];
  const traces = block.lines.map((line, index) => {
    const color = line.style === "dotted" ? tone("soft") : colour(line.card, index);
    const linked = line.dots.some((dot) => dot[3]);
    return {
      x: column(line.dots, 0), y: column(line.dots, 1), name: wrap(line.name, width - 70).join("<br>"),
      mode: linked ? "lines+markers" : "lines", customdata: column(line.dots, 3), hoverinfo: linked ? "text" : "skip",
      hovertext: line.dots.map((dot) => wrap(`${line.name} · ${dot[2]}`, width / 2).join("<br>")),
      line: { color, width: linked ? 2 : 1, dash: { dashed: "dash", dotted: "dot" }[line.style] ?? "solid" },
      marker: markers(column(line.dots, 4), color),
    };
  });
  const marks = (block.marks ?? []).filter(([x]) => x > xs[0] && x < xs.at(-1));
  const tickvals = xs.filter((_, index) => index % Math.ceil((xs.length * 52) / width) === 0);
  const layout = {
    height: 290, showlegend: traces.length > 1, legend: LEGEND, hovermode: "closest", margin: { l: 8, r: 16, t: 12, b: 8 },
    shapes: marks.map(([x]) => upright(x, tone("soft"))),
    annotations: marks.map(([x, text]) => caption({ xref: "x", x: log ? Math.log10(x) : x, xshift: 4, yref: "paper", y: 0, text })),
    xaxis: axis({
      title: { text: inert(block.x) }, type: log ? "log" : "linear",
      tickvals, ticktext: tickvals.map((x) => `${Number.isInteger(x) ? x : +x.toPrecision(2)}`),
    }),
    yaxis: axis({ title: { text: inert(block.y) }, ...(block.log_y ? { type: "log", tickvals: LOG_TICKS, ticktext: LOG_TICKS.map(String) } : { rangemode: "tozero" }) }),
  };
  return { traces, layout };
}

// At least 5% either way, so that a steady line looks steady.
function steady(values) {
  const [low, high] = [least(values), most(values)];
  const pad = Math.max(0.05 * Math.abs(high), 0.1 * (high - low), 1e-12);
  return [low < 0 ? low - pad : Math.max(0, low - pad), high + pad];
}

function trend(block, width) {
  const points = trendPoints(block), color = colour(block.card), x = points.map((_, index) => index);
  const adjusted = points.some((point) => point.adjusted), size = points.length > 80 ? 4 : 7;
  const range = steady(points.flatMap((point) => [point.value, point.adjusted]).filter((value) => value !== null));
  const hovertext = points.map((point) => [`${point.revision} ${point.date}`, point.subject, point.text].filter(Boolean).map(inert).join("<br>"));
  const shared = { x, hovertext, hoverinfo: "text", customdata: points.map((point) => point.href), line: { color, width: 1.5 } };
  const traces = [{
    ...shared, name: "as measured", y: points.map((point) => point.value), mode: adjusted ? "markers" : "lines+markers",
    marker: markers(points.map((point) => point.doubtful), adjusted ? tone("rival") : color, size),
  }];
  if (adjusted) traces.push({ ...shared, name: "without the host", y: points.map((point) => point.adjusted), mode: "lines" });
  if (points.some((point) => point.value === null)) {
    const y = points.map((point) => (point.value === null ? range[0] + 0.04 * (range[1] - range[0]) : null));
    traces.push({ ...shared, name: "failed", y, mode: "markers", marker: { symbol: "x", size: 9, color: tone("bad") } });
  }
  const tickvals = x.filter((index) => index % Math.ceil((x.length * 125) / width) === 0);
  const label = ({ revision, date }) => inert(revision.startsWith(date) ? revision.slice(11) : revision.replace(/(?<=^\w{7})\w+/, ""));
  const layout = {
    height: 300, showlegend: traces.length > 1, legend: LEGEND, hovermode: "closest", margin: { l: 8, r: 24, t: 12, b: 8 },
    shapes: block.changes.map(([index, , name]) => upright(index - 0.5, tone(name))),
    annotations: block.changes.map(([index, text, name], order) => caption({
      xref: "x", x: index - 0.5, yref: "paper", y: 1, yanchor: "top", yshift: -16 * (order % 3), text: `<b>${text}</b>`, font: { color: tone(name) },
      ...(index > 0.7 * x.length ? { xanchor: "right", xshift: -4 } : { xshift: 4 }),
    })),
    xaxis: axis({ tickvals, ticktext: tickvals.map((index) => `${label(points[index])}<br>${inert(points[index].date)}`), tickangle: 0, showgrid: false, range: [-0.5, x.length - 0.5] }),
    yaxis: axis({ title: { text: inert(block.unit) }, range }),
  };
  return { traces, layout };
}

function samples({ values, value, unit, card }) {
  const traces = [{ x: values.map((_, index) => index + 1), y: values, mode: "markers", hoverinfo: "y", marker: { color: colour(card), size: values.length > 200 ? 3 : 7 } }];
  const layout = {
    height: 240, margin: { l: 8, r: 16, t: 12, b: 8 }, hovermode: "closest",
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: value, y1: value, line: { color: tone("soft"), width: 1, dash: "dot" } }],
    xaxis: axis({ title: { text: "sample" }, showgrid: false, ...(values.length < 8 && { dtick: 1 }) }),
    yaxis: axis({ title: { text: inert(unit) }, range: steady(values) }),
  };
  return { traces, layout };
}

function timeline({ panels, card }) {
  const layout = {
    height: PANEL_PX * panels.length + 48, annotations: [], margin: { l: 8, r: 8, t: 4, b: 8 }, hovermode: "x",
    xaxis: axis({ title: { text: "seconds" }, anchor: "y" + (panels.length > 1 ? panels.length : "") }),
  };
  const traces = panels.map(([name, points], index) => {
    const id = index ? index + 1 : "", share = 1 / panels.length, top = 1 - (index + 0.27) * share, y = column(points, 1);
    layout["yaxis" + id] = axis({ domain: [Math.max(0, top - 0.73 * share), top], range: steady(y), nticks: 4 });
    layout.annotations.push(caption({ yref: "paper", y: top, text: inert(name), font: { color: tone("ink") } }));
    return { x: column(points, 0), y, yaxis: "y" + id, mode: "lines", hoverinfo: "x+y", line: { color: colour(card), width: 1.6 } };
  });
  return { traces, layout };
}

const CHARTS = { bars, lines, trend, samples, timeline };

function figureOf(block, width) {
  const { traces, layout } = CHARTS[block.kind](block, width);
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: tone("soft") };
  return { data: traces, layout: { width, font, dragmode: false, showlegend: false, paper_bgcolor: CLEAR, plot_bgcolor: CLEAR, ...layout } };
}

// It takes most of a second to start, so it waits until a view needs it.
function plotly() {
  if (!window.Plotly) document.head.append(element("script", {}, document.getElementById("plotly").textContent));
  return window.Plotly;
}

function drawChart(plot) {
  const { data, layout } = figureOf(plot.block, plot.clientWidth);
  plotly().newPlot(plot, data, layout, { displayModeBar: false });
  plot.on("plotly_click", ({ points }) => points[0].customdata && (location.hash = points[0].customdata));
}

// A picture that leaves the page takes its title and a background with it.
function saveChart(block, format) {
  const { data, layout } = figureOf(block, 760);
  const { l, r, t, b } = layout.margin;
  const title = { text: `<b>${inert(block.title)}</b>  ${inert(block.about)}`, x: 0.025, y: 1, yanchor: "top", pad: { t: 18 }, font: { size: 14, color: tone("ink") } };
  const [width, height] = [800, layout.height + 70];
  Object.assign(layout, { width, height, title, paper_bgcolor: tone("tile"), margin: { l: l + 20, r: r + 20, t: t + 54, b: b + 16 } });
  plotly().downloadImage({ data, layout }, { format, width, height, scale: format === "png" ? 2 : 1, filename: fileName(block.title) });
}
