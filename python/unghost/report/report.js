// The frame of every report. The page's own script, which comes before it, has the views.

function gallery(name, [total, numbers], first, prompt) {
  const list = numbers.map((number) => examples[number]), [title, about, test] = GALLERIES[name];
  if (!total) return Object.assign(section(title, null, about, soft("None.")), { id: name });
  const [size, grid, more] = cards(name, list, total, first), cut = list.length < total;
  const view = { list: name, ...(prompt && { prompt: promptNumbers.get(prompt.name) }) };
  const rest = test && HAS_FINDINGS ? [
    cut ? make("a", { className: "button", href: address(view) }, "List all") : null,
    downloadButton(() => findingsOf(prompt, test), prompt, name)] : [];
  const limit = cut ? ` The page has pictures of the first ${whole(list.length)}.` : "";
  return Object.assign(section(title, size, about + limit, grid, actions(more, ...rest)), { id: name });
}

function galleries(held, names, first, prompt) {
  return names.filter((name) => name in held).map((name) => gallery(name, held[name], first, prompt));
}

function listView(name, prompt) {
  const [title, , test] = GALLERIES[name];
  return [findingsTable(prompt ? `${title}: ${prompt.name}` : title, findingsOf(prompt, test), prompt, name)];
}

function promptTitle(prompt, noun) {
  const order = sorted(report.prompts), at = order.indexOf(prompt);
  const neighbour = (other, text) =>
    other ? make("a", { href: promptLink(other.name).hash, title: other.name }, text) : null;
  return make("div", { className: "title" }, make("h2", { className: "name" }, prompt.name),
    neighbour(order[at - 1], `← Previous ${noun}`), neighbour(order[at + 1], `Next ${noun} →`));
}

function searchView(terms) {
  const matches = (name) => ((folded) => terms.every((term) => folded.includes(term)))(fold(name));
  const prompts = report.prompts.filter(({ name }) => matches(name)), named = new Set(photos.filter(({ name }) => matches(name)));
  const images = new Set(findingImages().filter(matches));
  const wrong = images.size ? findingsOf(null, ({ image }) => images.has(image)) : [];
  const found = examples.filter(({ photo }) => named.has(photo)).sort((a, b) => badness(b) - badness(a));
  const unpictured = new Set(images);
  for (const { name } of named) unpictured.delete(name);
  const known = new Set([...findingImages(), ...photos.map(({ name }) => name)]).size, all = report.totals.images;
  const lower = FINDINGS.title.toLowerCase();
  $("status").textContent = [
    `${count(prompts.length, NOUN)} and ${count(named.size + unpictured.size, "image")} match.`,
    known < all ? `The page knows ${someOf(known, all)} images: those pictured${HAS_FINDINGS ? `, and all with ${lower}` : ""}.` : "",
    unpictured.size ? `The page has no picture of ${whole(unpictured.size)} that ${unpictured.size === 1 ? "matches" : "match"}.` : "",
    report.findings.rows ? "" : `Some of an image's ${lower} may be left out. ${TOO_MANY}`,
  ].filter(Boolean).join(" ");
  const rows = [...named].reduce((sum, photo) => sum + photo.rows, 0), most = report.worst_per_photo;
  const held = found.length === rows ? "" : most ? ` Each image's ${most} worst rows are among them.`
    : " The page is full, so an image's worst rows may have no picture.";
  const [size, grid, more] = cards("images", found, rows, 4 * ONE_ROW);
  return [
    ...(prompts.length ? [promptTable(prompts)] : []),
    ...(found.length ? [section("Rows of these images", size, WORST_FIRST + held, grid, actions(more))] : []),
    ...(wrong.length ? [findingsTable(`${FINDINGS.title} in these images`, wrong, null, "search")] : []),
  ];
}

// The address holds the view, so that the back button and bookmarks work.
function render() {
  const state = new URLSearchParams(location.hash.slice(1));
  const prompt = report.prompts[Number.parseInt(state.get("prompt"))];
  const list = HAS_FINDINGS && GALLERIES[state.get("list")]?.[2] ? state.get("list") : null;
  const query = state.get("q") ?? "", terms = fold(query).split(/\s+/).filter(Boolean);
  const home = report.evaluation && !state.has("examples") && !state.has("prompts") ? "metrics" : "examples";
  const tab = prompt || list || terms.length ? null : state.has("prompts") ? "prompts" : home;
  if ($("search").value !== query) $("search").value = query;
  $("status").textContent = "";
  painter.disconnect();
  $("main").replaceChildren(...(
    list ? listView(list, prompt) : prompt ? promptView(prompt) : terms.length ? searchView(terms)
      : tab === "metrics" ? metricsView()
        : tab === "prompts" ? [promptTable(report.prompts, report.totals.prompts)] : overview()));
  for (const link of $("tabs").children) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  $("controls").hidden = !document.querySelector("article");
}

function details(title, pairs) {
  if (!pairs.length) return;
  const list = make("dl", {}, ...pairs.flatMap(([term, value]) => fact(term, value)));
  $("about").append(make("details", {}, make("summary", {}, title), list));
}

function listed(title, { count: all, first }) {
  details(`${title} (${first.length < all ? `${someOf(first.length, all)} listed` : whole(all)})`, first);
}

for (const note of report.notes) $("notes").append(make("p", {}, note));
details("Model and settings", report.facts);
listed("Skipped", report.skipped);
$("tabs").append(...setUpHeader().map(([id, title]) => make("a", { href: `#${id}` }, title)));
$("totals").append(...allFindings());
document.querySelector("nav").hidden = !hasRows;
setUpOverlays();
setUpHistory();
