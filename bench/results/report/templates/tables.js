// Tables are DataTables': it sorts, filters, pages, copies and saves them.

const pageRows = () => (innerWidth < 720 ? 10 : 25);
const library = import(URL.createObjectURL(new Blob([JSON.parse(document.getElementById("datatables").textContent)], { type: "text/javascript" })));

// Text only ever enters the page through here, as text.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

const cellOf = (cell) => (typeof cell === "string" ? { text: cell } : cell);
const fileName = (title) => title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 60).replace(/^-|-$/g, "") || "gpubench";
// A spreadsheet runs a cell that starts like a formula; some split cells at semicolons.
const noFormula = (text) => (/^[+-][\d.]+%?$/.test(text) ? text : text.replace(/(^|;)(?=\s*"*[=+\-@])/g, "$1'"));

function cellNode(cell) {
  const { text, href, tone = "" } = cellOf(cell);
  return href ? element("a", { href, className: tone }, text) : element("span", { className: tone }, text);
}

function drawTable(jQuery, node, { title, titles, rows }, filter, onFilter) {
  const used = titles.map((_, index) => index).filter((index) => rows.some((row) => cellOf(row[index]).text));
  const columns = used.map((index) => {
    const numeric = rows.some((row) => row[index].order !== undefined);
    const render = (row, type) => {
      const cell = cellOf(row[index]);
      if (type === "display") return cell.text ? cellNode(cell) : "";
      return type === "sort" && numeric ? (cell.order ?? -Infinity) : cell.text;
    };
    const createdCell = (td) => (td.dataset.title = titles[index]);
    return { data: null, title: inert(titles[index]), type: numeric ? "num" : "string", render, createdCell, className: numeric ? "number" : "" };
  });
  const exportOptions = {
    orthogonal: "export", escapeExcelFormula: false,
    format: { header: (_, place) => noFormula(titles[used[place]]), body: noFormula },
  };
  const long = rows.length > 10, paged = rows.length > pageRows();
  node.classList.toggle("wide", used.length > 8);
  const table = jQuery(node).DataTable({
    data: rows, columns, order: [], autoWidth: false, pageLength: pageRows(), paging: paged, search: { search: filter },
    language: { search: "", searchPlaceholder: "Filter", info: "_START_ to _END_ of _TOTAL_", infoEmpty: "", infoFiltered: "", zeroRecords: "Nothing matches." },
    layout: {
      topStart: null, bottomStart: paged ? "info" : null, bottomEnd: paged ? { paging: { buttons: 5, firstLast: false } } : null,
      topEnd: [...(long ? ["search"] : []), {
        buttons: [{ extend: "copy", title: noFormula(title), exportOptions }, { extend: "csv", bom: true, filename: fileName(title), exportOptions }],
      }],
    },
  });
  table.on("search", () => onFilter(table.search()));
  return table;
}
