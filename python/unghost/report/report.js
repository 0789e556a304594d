const GALLERIES = {
  hallucinations: ["Worst hallucinations", `Seen, where the labels say that it is absent. Highest ${report.score} first.`],
  ghosts: ["Largest ghosts", "Absent prompts whose plain map covers the most. Switch between plain and OSP above."],
  misses: ["Misses", `Labelled, but not seen. Lowest ${report.score} first.`],
  strongest: ["Strongest", `Highest ${report.score} first.`],
  doubtful: ["Most doubtful", `${SCORE} nearest ${report.cut}.`],
};
const ONE_ROW = 6;
const hasRows = report.prompts.length > 0;

function gallery(name, [length, numbers], first) {
  const list = numbers.map((number) => examples[number]);
  const cut = list.length < length ? ` ${list.length} of ${length} fit in the page.` : "";
  const [title, about] = GALLERIES[name];
  const body = length ? cards(list, first) : [soft("None.")];
  return Object.assign(section(title, about + cut, ...body), { id: name });
}

function galleries(held, names, first) {
  return names.filter((name) => name in held).map((name) => gallery(name, held[name], first));
}

function tiles(counts, ...others) {
  const tile = (figure, text, className = "") =>
    make("div", {}, typeof figure === "string" ? make("b", { className }, figure) : figure, make("small", {}, text));
  const rate = (part, of, text, className) => JUDGED && counts[of] ? [tile(
    percent(counts[part], counts[of]), text(whole(counts[part]), whole(counts[of])), counts[part] ? className : "")] : [];
  return make("div", { className: "tiles" },
    ...others.map(([figure, text]) => tile(figure, text)),
    ...rate("seen", "rows", (n, of) => `seen: ${n} of ${of}`, ""),
    ...rate("hallucinations", "absent", (n, of) => `hallucinated: ${n} of ${of} absent`, "bad"),
    ...rate("misses", "present", (n, of) => `missed: ${n} of ${of} labelled`, "warn"),
    ...(hasUnknown && counts.unknown ? [tile(percent(counts.unknown, counts.rows),
      `unknown: ${whole(counts.unknown)} of ${whole(counts.rows)}, with ${whole(counts.unknown_seen)} seen`)] : []));
}

function overview() {
  if (!hasRows) return [soft("There are no rows to show.")];
  const [above, below] = labelled
    ? [["hallucinations", "ghosts", "misses"], ["strongest", "doubtful"]] : [["ghosts", "strongest", "doubtful"], []];
  return [
    ...galleries(report.galleries, above, ONE_ROW),
    promptTable(report.prompts),
    ...galleries(report.galleries, below, ONE_ROW),
  ];
}

function promptView(prompt) {
  const order = sorted(report.prompts), at = order.indexOf(prompt);
  const neighbour = (other, text) =>
    other ? make("a", { href: promptLink(other.name).hash, title: other.name }, text) : null;
  const names = [
    ...(prompt.absent ? ["hallucinations", "ghosts"] : []), ...(prompt.present ? ["misses"] : []),
    "strongest", "doubtful",
  ];
  const rivals = prompt.rivals.map(([word, n]) => `${word} (${count(n, "image")})`);
  return [
    make("div", { className: "title" }, make("h2", { className: "name" }, prompt.name),
      neighbour(order[at - 1], "← Previous prompt"), neighbour(order[at + 1], "Next prompt →")),
    ...(prompt.text ? [soft(`Read as “${prompt.text}”.`)] : []),
    ...(rivals.length ? [soft(`Where it is not seen, the model most often prefers ${rivals.join(", ")}.`)] : []),
    ...(prompt.removed.length ? [soft(`OSP removed: ${prompt.removed.join(", ")}`)] : []),
    tiles(prompt, [histogram(prompt.histogram), `${report.score}, 0 to 1 (log counts)`]),
    ...galleries(prompt.galleries, names, 4 * ONE_ROW),
  ];
}

function searchView(terms) {
  const matches = (item) => terms.every((term) => (item.key ??= fold(item.name)).includes(term));
  const prompts = report.prompts.filter(matches), named = new Set(photos.filter(matches));
  const found = examples.filter(({ photo }) => named.has(photo)).sort((a, b) => b[report.score] - a[report.score]);
  $("status").textContent = `${count(prompts.length, "prompt")} and ${count(named.size, "image")} match.`;
  const about = `Among the ${count(photos.length, "image")} in this page. Highest ${report.score} first.`;
  return [
    ...(prompts.length ? [promptTable(prompts)] : []),
    ...(found.length ? [section("Images", about, ...cards(found, 4 * ONE_ROW))] : []),
  ];
}

// The address holds the view, so that the back button and bookmarks work.
function show() {
  const state = new URLSearchParams(location.hash.slice(1));
  const prompt = report.prompts[Number.parseInt(state.get("prompt"))];
  const query = state.get("q") ?? "", terms = fold(query).split(/\s+/).filter(Boolean);
  const home = report.evaluation && !state.has("examples") && !state.has("prompts") ? "metrics" : "examples";
  const tab = prompt || terms.length ? null : state.has("prompts") ? "prompts" : home;
  if ($("search").value !== query) $("search").value = query;
  $("status").textContent = "";
  $("large").close();
  painter.disconnect();
  $("main").replaceChildren(...(
    prompt ? promptView(prompt) : terms.length ? searchView(terms)
      : tab === "metrics" ? metricsView() : tab === "prompts" ? [promptTable(report.prompts)] : overview()));
  for (const link of $("tabs").children) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  $("controls").hidden = !document.querySelector("article");
  scrollTo(0, Math.min(scrollY, document.querySelector("header").offsetHeight + 32));
}

function details(title, pairs) {
  if (!pairs.length) return;
  const list = make("dl", {}, ...pairs.flatMap(([term, value]) => fact(term, value)));
  $("about").append(make("details", {}, make("summary", {}, title), list));
}

function setUpHeader() {
  const { totals, skipped, method, scale, arms } = report;
  const sizes = [[totals.images, "image"], ...(hasRows ? [[totals.prompts, "prompt"]] : [])];
  $("totals").append(tiles(totals, ...sizes.map(([n, noun]) => [whole(n), noun + (n === 1 ? "" : "s")])));
  const arm = arms[0] === "osp" ? "with OSP" : "without OSP";
  $("method").textContent = report.evaluation ? (hasRows ? `· overlays: ${method}, ${scale}` : "")
    : `· ${method} ${arm}, ${scale}`;
  for (const note of report.notes) $("notes").append(make("p", {}, note));
  details("Model and settings", report.facts);
  const cut = skipped.first.length < skipped.count ? `, the first ${whole(skipped.first.length)} listed` : "";
  details(`Skipped (${whole(skipped.count)}${cut})`, skipped.first);
  const tabs = [
    ...(report.evaluation ? [["metrics", "Metrics"]] : []),
    ...(hasRows ? [["examples", report.evaluation ? "Examples" : "Overview"], ["prompts", "Prompts"]] : []),
  ];
  $("tabs").append(...tabs.map(([id, title]) => make("a", { href: `#${id}` }, title)));
  document.querySelector("nav").hidden = !hasRows;
}

setUpHeader();
setUpOverlays();
$("search").oninput = () => {
  // One entry in the history for a search, not one for each letter.
  const searching = new URLSearchParams(location.hash.slice(1)).has("q");
  history[searching ? "replaceState" : "pushState"](null, "", address({ q: $("search").value }));
  show();
};
addEventListener("hashchange", () => {
  show();
  // The link that was followed is gone, and the keyboard would start again from the top.
  if (document.activeElement === document.body) $("main").focus({ preventScroll: true });
});
show();
