// Every hallucination and miss, doubtful phrase or flip, whether it has a picture or not.
// A page's own script has `FINDINGS`, and a test in `GALLERIES` for each list that is made of them.
const HAS_FINDINGS = report.findings.count > 0 && report.findings.rows !== null;
const TOO_MANY = "They are too many for a page: “unghost report --csv FILE” writes them all, and -p those of one prompt.";
const FINDING_COLUMNS = report.findings.columns.map(([name]) => name);
let decoded, decodedImages;

function findings() {
  const { columns, texts, rows } = report.findings;
  const finding = (row) => Object.fromEntries(
    columns.map(([name, isText], i) => [name, isText && row[i] !== null ? texts[row[i]] : row[i]]));
  return (decoded ??= (rows ?? []).map(finding).sort((a, b) => FINDINGS.badness(b) - FINDINGS.badness(a)));
}
const findingImages = () => (decodedImages ??= [...new Set(findings().map(({ image }) => image))]);
const findingsOf = (prompt, test = () => true) =>
  findings().filter((row) => (!prompt || row[NOUN] === prompt.name) && test(row));

// As `write_csv` does it: a spreadsheet must not run the text, and Excel needs the byte order mark.
function csv(rows) {
  function cell(value) {
    if (typeof value !== "string") return value ?? "";
    const text = /^[=+\-@\t\r]/.test(value) ? `'${value}` : value;
    return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  }
  const lines = [FINDING_COLUMNS, ...rows.map(Object.values)].map((row) => row.map(cell).join(",") + "\r\n");
  return new Blob(["\ufeff" + lines.join("")], { type: "text/csv;charset=utf-8" });
}

function downloadButton(rows, prompt, name) {
  const stem = prompt?.name.match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-") ?? "";
  const onclick = () => offerFile(csv(rows()), [[...stem].slice(0, 50).join(""), name].filter(Boolean).join("-") + ".csv");
  return make("button", { className: "button", onclick }, "Download CSV");
}

// The line that offers all of them, or all of one prompt's.
function allFindings(prompt) {
  const n = prompt ? FINDINGS.count(prompt) : report.findings.count;
  if (!n) return [];
  return [make("p", { className: "findings" }, `${FINDINGS.title}${prompt ? ` of this ${NOUN}` : ""}: ${whole(n)}. `,
    HAS_FINDINGS ? downloadButton(() => findingsOf(prompt), prompt, FINDINGS.file) : TOO_MANY)];
}

function findingsTable(title, rows, prompt, name) {
  const cell = (value) => (typeof value === "number" ? value.toFixed(3) : value ?? "");
  const line = (row) => plainRow([make("a", { href: address({ q: row.image }) }, row.image), promptLink(row[NOUN]),
    ...FINDINGS.columns.map((column) => cell(row[column]))]);
  const titles = ["image", NOUN, ...FINDINGS.columns].map((text) =>
    text[0].toUpperCase() + text.slice(1).replace(/_[ab]$/, (run) => ` ${run[1].toUpperCase()}`));
  const body = make("tbody", {}), [size, more] = paged("findings", body, rows, line, 100, 500);
  return Object.assign(section(title, size, "Worst first.", panel("text", plainHeaders(titles), body),
    actions(more, downloadButton(() => rows, prompt, name))), { id: "findings" });
}
