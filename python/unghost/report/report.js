// The frame of every report. The page's own script, which comes before it, has the views.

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

function promptTitle(prompt, noun) {
  const order = sorted(report.prompts), at = order.indexOf(prompt);
  const neighbour = (other, text) =>
    other ? make("a", { href: promptLink(other.name).hash, title: other.name }, text) : null;
  return make("div", { className: "title" }, make("h2", { className: "name" }, prompt.name),
    neighbour(order[at - 1], `← Previous ${noun}`), neighbour(order[at + 1], `Next ${noun} →`));
}

function searchView(terms) {
  const matches = (item) => terms.every((term) => (item.key ??= fold(item.name)).includes(term));
  const prompts = report.prompts.filter(matches), named = new Set(photos.filter(matches));
  const found = examples.filter(({ photo }) => named.has(photo))
    .sort((a, b) => (LOWEST_FIRST ? -1 : 1) * (b[report.score] - a[report.score]));
  $("status").textContent = `${count(prompts.length, NOUN)} and ${count(named.size, "image")} match.`;
  const about = `Among the ${count(photos.length, "image")} in this page. ${LOWEST_FIRST ? "Lowest" : "Highest"} ${report.score} first.`;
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

function listed(title, { count: all, first }) {
  const cut = first.length < all ? `, the first ${whole(first.length)} listed` : "";
  details(`${title} (${whole(all)}${cut})`, first);
}

for (const note of report.notes) $("notes").append(make("p", {}, note));
details("Model and settings", report.facts);
listed("Skipped", report.skipped);
$("tabs").append(...setUpHeader().map(([id, title]) => make("a", { href: `#${id}` }, title)));
document.querySelector("nav").hidden = !hasRows;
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
