const collator = new Intl.Collator(undefined, { numeric: true });

function rateColumn(title, part, of, className) {
  return {
    title,
    // A prompt with no image to count has no rate, and goes last in either order.
    value: (prompt) => (prompt[of] ? prompt[part] / prompt[of] : null),
    count: (prompt) => (prompt[of] ? prompt[part] : null),
    cell: (prompt) => make("td", {},
      make("span", { className: prompt[part] ? className : "soft" }, percent(prompt[part], prompt[of])),
      make("small", {}, prompt[of] ? `${whole(prompt[part])} of ${whole(prompt[of])}` : "")),
  };
}

function sorted(prompts) {
  const value = COLUMNS.find(({ title }) => title === sorting.by)[sorting.key], sign = sorting.descending ? -1 : 1;
  return [...prompts].sort((first, second) => {
    const a = value(first), b = value(second);
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
}

// A page's own script has `COLUMNS`, the first of which is the name, and `sorting`.
// A column sorts by its `value` and, if that is a rate, by its `count` too.
function sortableTable(title, about, prompts, total = prompts.length) {
  const body = make("tbody", {}), size = make("span", {}), footer = actions();
  function sorter(by, key, text, ariaLabel) {
    function onclick() {
      const again = sorting.by === by && sorting.key === key;
      sorting = { by, key, descending: again ? !sorting.descending : by !== COLUMNS[0].title };
      fill();
    }
    return make("button", { onclick, ariaLabel, value: key }, text);
  }
  const headers = COLUMNS.map(({ title, value, count }) => make("th", { scope: "col" },
    value ? sorter(title, "value", title, title) : title,
    count ? sorter(title, "count", "by count", `${title} by count`) : null));
  function fill() {
    const order = sorting.descending ? "descending" : "ascending";
    headers.forEach((header, i) => {
      header.ariaSort = COLUMNS[i].title === sorting.by ? order : null;
      for (const button of header.children) button.className = header.ariaSort && button.value === sorting.key ? order : "";
    });
    body.replaceChildren();
    const row = (prompt) => make("tr", {}, ...COLUMNS.map(({ cell }) => cell(prompt)));
    const [shown, more] = paged("prompts", body, sorted(prompts), row, 100, 500, total);
    size.replaceChildren(shown);
    footer.replaceChildren(more);
  }
  fill();
  return section(title, size, about, panel("prompts", headers, body), footer);
}

function panel(className, headers, body) {
  return make("div", { className: "panel" },
    make("table", { className }, make("thead", {}, make("tr", {}, ...headers)), body));
}

const plainRow = ([name, ...cells]) => make("tr", {},
  make("th", { scope: "row" }, name), ...cells.map((cell) => make("td", {}, cell)));
const plainHeaders = (titles) => titles.map((title) => make("th", { scope: "col" }, title));
const plainTable = (className, titles, rows) =>
  panel(className, plainHeaders(titles), make("tbody", {}, ...rows.map(plainRow)));

function interval(figure, { change = false, lower = false } = {}) {
  if (!figure) return "";
  const text = (n) => (n === null ? "n/a" : (change && n >= 0 ? "+" : "") + n.toFixed(1));
  const clear = change && (figure.low > 0 || figure.high < 0);
  const className = clear ? (figure.value < 0 === lower ? "good" : "bad") : "";
  return make("span", {}, make(clear ? "b" : "span", { className }, text(figure.value)),
    make("small", {}, `[${text(figure.low)}, ${text(figure.high)}]`));
}

function metricTable({ title, size, arms, metrics }) {
  const titles = arms.flatMap((arm, i) => (i ? [armName(arm), "change"] : armName(arm)));
  const rows = metrics.map(({ title, lower, values, changes }) => [
    title + (lower ? " ↓" : ""),
    ...values.flatMap((value, i) => [interval(value), ...(i ? [interval(changes[i], { change: true, lower })] : [])]),
  ]);
  return section(title, null, size, plainTable("metrics", ["Metric", ...titles], rows));
}

function metricsView() {
  const { tables, plots, worst } = report.evaluation;
  const plot = ([alt, png]) =>
    section(alt, null, "", make("img", { className: "plot", alt, src: "data:image/png;base64," + png }));
  return [
    soft("Percentages, with 95% intervals. Lower is better where marked ↓. A change is coloured where its interval leaves out zero."),
    make("div", { className: "columns" }, ...tables.map(metricTable)),
    ...(worst ? [section("Worst pairs", extent(worst.rows.length, worst.total), worst.about,
      plainTable("text", worst.titles, worst.rows))] : []),
    make("div", { className: "columns" }, ...plots.map(plot)),
  ];
}
