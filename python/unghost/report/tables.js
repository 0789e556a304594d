const collator = new Intl.Collator(undefined, { numeric: true });

function rateColumn(title, part, of, className) {
  return {
    title,
    // A prompt with no image to count has no rate, and goes last in either order.
    value: (prompt) => (prompt[of] ? prompt[part] / prompt[of] : null),
    cell: (prompt) => make("td", {},
      make("span", { className: prompt[part] ? className : "soft" }, percent(prompt[part], prompt[of])),
      make("small", {}, prompt[of] ? `${whole(prompt[part])} of ${whole(prompt[of])}` : "")),
  };
}

function sorted(prompts) {
  const { value } = COLUMNS.find(({ title }) => title === sorting.by), sign = sorting.descending ? -1 : 1;
  return [...prompts].sort((first, second) => {
    const a = value(first), b = value(second);
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
}

// A page's own script has `COLUMNS`, the first of which is the name, and `sorting`.
function sortableTable(title, about, prompts) {
  const body = make("tbody", {}), footer = make("div", {});
  const headers = COLUMNS.map(({ title, value }) => {
    function onclick() {
      sorting = { by: title, descending: sorting.by === title ? !sorting.descending : title !== COLUMNS[0].title };
      fill();
    }
    return make("th", { scope: "col" }, value ? make("button", { onclick }, title) : title);
  });
  function fill() {
    const order = sorting.descending ? "descending" : "ascending";
    headers.forEach((header, i) => (header.ariaSort = COLUMNS[i].title === sorting.by ? order : null));
    body.replaceChildren();
    const row = (prompt) => make("tr", {}, ...COLUMNS.map(({ cell }) => cell(prompt)));
    footer.replaceChildren(paged(body, sorted(prompts), row, 100, 500));
  }
  fill();
  return section(title, about, panel("prompts", headers, body), footer);
}

function panel(className, headers, body) {
  return make("div", { className: "panel" },
    make("table", { className }, make("thead", {}, make("tr", {}, ...headers)), body));
}

function plainTable(className, titles, rows) {
  const row = ([name, ...cells]) => make("tr", {},
    make("th", { scope: "row" }, name), ...cells.map((cell) => make("td", {}, cell)));
  const headers = titles.map((title) => make("th", { scope: "col" }, title));
  return panel(className, headers, make("tbody", {}, ...rows.map(row)));
}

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
  return section(title, size, plainTable("metrics", ["Metric", ...titles], rows));
}

function metricsView() {
  const { tables, plots, worst } = report.evaluation;
  const plot = ([alt, png]) =>
    section(alt, "", make("img", { className: "plot", alt, src: "data:image/png;base64," + png }));
  return [
    soft("Percentages, with 95% intervals. Lower is better where marked ↓. A change is coloured where its interval leaves out zero."),
    make("div", { className: "columns" }, ...tables.map(metricTable)),
    ...(worst ? [section("Worst pairs", worst.about, plainTable("text", worst.titles, worst.rows))] : []),
    make("div", { className: "columns" }, ...plots.map(plot)),
  ];
}
