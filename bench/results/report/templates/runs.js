// The views of one run and of one figure, made from the run's packed record when it is opened.

const RUNS = JSON.parse(document.getElementById("run-list").textContent);
const parsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const address = (...parts) => "#" + parts.map(encodeURIComponent).join("/");

// Four significant digits, as in the tables that Python writes.
function amount(value, unit) {
  const size = Math.abs(value);
  const digits = size < 1e-3 ? `${+value.toPrecision(4)}` : value.toFixed(Math.max(0, 3 - Math.floor(Math.log10(size))));
  return `${digits} ${unit}`.trim();
}

function trendPoints({ points, unit }) {
  return points.map(([run, row, value, adjusted, doubtful]) => {
    const [name, revision, date, subject] = RUNS[run];
    const text = value === null ? "failed" : amount(value, unit) + (doubtful ? " ⚠" : "");
    return { name, revision, date, subject, value, adjusted, doubtful, text, href: address("figure", name, row) };
  });
}

function trendTable(block) {
  const changes = new Map(block.changes.map(([index, text, tone]) => [index, { text, tone }]));
  const rows = trendPoints(block).map((point, index) => [
    `${point.revision} ${point.subject}`.trim(), point.date,
    { text: point.text, href: point.href, order: point.value ?? undefined, tone: point.value === null ? "bad" : point.doubtful ? "warn" : "" },
    point.adjusted ? { text: amount(point.adjusted, block.unit), order: point.adjusted } : "",
    changes.get(index) ?? "", { text: point.name, href: address("run", point.name) },
  ]);
  return { kind: "table", title: `${block.title}, by commit`, titles: ["Commit", "Date", "Figure", "Without the host", "Change", "Run"], rows: rows.reverse() };
}

async function unpack(name) {
  const place = RUNS.findIndex((run) => run[0] === name);
  if (place < 0) return null;
  await parsed;
  const packed = Uint8Array.from(atob(document.getElementById("packed-" + place).textContent), (each) => each.charCodeAt(0));
  const bytes = new Uint8Array(await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
  const end = bytes.indexOf(10);
  const run = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  const samples = new Float32Array(bytes.slice(end + 1).buffer);
  let start = 0;
  run.rows = run.rows.map(([index, work, variant, whose, value, unit, count, findings, reason]) => ({
    index, variant, whose, value, unit, findings, reason, title: run.works[work][0], work: run.works[work][1],
    samples: samples.subarray(start, (start += count)),
  }));
  return { ...run, name, card: new Map(run.facts).get("Card"), subject: RUNS[place][3] };
}

const said = (row) => (row.value === null ? (row.reason ?? "no figure").split(":")[0] : amount(row.value, row.unit));

function rowsTable(title, run, rows) {
  return {
    kind: "table", title, titles: ["Benchmark", "Variant", "Whose", "Figure", "Notes"],
    rows: rows.map((row) => {
      const href = address("figure", run.name, row.index), doubtful = row.findings.length > 0;
      const tone = said(row) === "failed" ? "bad" : doubtful ? "warn" : "";
      const figure = { text: said(row) + (doubtful ? " ⚠" : ""), href, tone, order: row.value ?? undefined };
      return [{ text: row.title, href }, row.variant, row.whose, figure, [row.reason?.slice(0, 240), ...row.findings].filter(Boolean).join(" · ")];
    }),
  };
}

const provenance = (run) => [["Run", { text: run.name, href: address("run", run.name) }], ...run.facts, ...(run.subject ? [["Commit's subject", run.subject]] : [])];
const elsewhere = (run) => (run.details ? [] : [`The details and the card's readings of this older run are in ${run.name}/run.json.`]);
const warnings = (texts) => texts.filter(Boolean).map((text) => "⚠ " + text);

async function runView(name) {
  const run = await unpack(name);
  if (!run) return null;
  const blocks = [{ kind: "facts", title: "How it was run", facts: provenance(run) }];
  if (run.timeline?.length) blocks.push({ kind: "timeline", title: "Over time", about: "a falling clock beside a rising temperature is throttling", panels: run.timeline, card: run.card });
  if (run.row?.length) blocks.push({ kind: "facts", title: "The results row", facts: run.row, whole: true });
  if (run.rows.length) blocks.push(rowsTable("Every figure", run, run.rows));
  return { answer: `${name} on ${run.card}`, notes: [...warnings([run.trouble]), ...elsewhere(run)], blocks };
}

async function figureView(name, index) {
  const run = await unpack(name);
  const row = run?.rows.find((each) => each.index === +index);
  if (!row) return null;
  const values = [...row.samples], sorted = row.samples.toSorted(), blocks = [];
  const at = (share) => {
    const place = share * (sorted.length - 1), below = Math.floor(place);
    return sorted[below] + (place - below) * (sorted[Math.ceil(place)] - sorted[below]);
  };
  const spread = values.length < 2 || !row.value ? [] : [
    ["Range", `${amount(at(0), "")} to ${amount(at(1), row.unit)}`],
    ["Spread", `${((100 * (at(0.75) - at(0.25))) / Math.abs(row.value)).toFixed(2)}% (the middle half)`],
  ];
  if (values.length && row.value !== null) {
    blocks.push({ kind: "samples", title: "Samples", about: "the dotted line is the figure", values, value: row.value, unit: row.unit, card: run.card });
  }
  const further = [["Its history", address("history", run.card, ...row.work)], ["On other cards", address("cards", ...row.work)]];
  const links = further.filter(([, href]) => hasView(href)).map(([text, href]) => ["See also", { text, href }]);
  blocks.push({ kind: "facts", title: "How it was obtained", facts: [["Whose", row.whose], ["Samples", `${values.length}`], ...spread, ...provenance(run), ...links] });
  if (run.details?.[index].length) blocks.push({ kind: "facts", title: "Details", facts: run.details[index], whole: true });
  const beside = run.rows.filter((each) => each.work === row.work);
  if (beside.length > 1) blocks.push(rowsTable("Measured beside it", run, beside));
  if (values.length > 1) {
    const rows = values.map((value, place) => [{ text: `${place + 1}`, order: place }, { text: `${+value.toPrecision(7)}`, order: value }]);
    blocks.push({ kind: "table", title: "Every sample", titles: ["Sample", row.unit || "Value"], rows });
  }
  const answer = `${[row.title, row.variant].filter(Boolean).join(" · ")} on ${run.card}: ${said(row)}`;
  return { answer, notes: [...warnings([row.reason, ...row.findings, run.trouble]), ...elsewhere(run)], blocks };
}
