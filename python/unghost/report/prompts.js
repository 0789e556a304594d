// The views of a run and of an evaluation.
const NOUN = "prompt", NO_MAP = "Map not kept";
const examples = report.examples.map(([photo, prompt, labelled, presence, peak, area, seen, rival, maps]) => (
  { photo: photos[photo], prompt, labelled, presence, peak, area, seen, rival, maps }));
const labelled = JUDGED && report.totals.absent + report.totals.present > 0;
const hasUnknown = JUDGED && report.labelled && report.totals.unknown > 0;
const GALLERIES = {
  hallucinations: ["Worst hallucinations", `Seen, where the labels say that it is absent. Highest ${report.score} first.`,
    ({ outcome }) => outcome === "hallucinated"],
  ghosts: ["Largest ghosts", "Absent prompts whose plain map covers the most. Switch between plain and OSP above."],
  misses: ["Misses", `Labelled, but not seen. Lowest ${report.score} first.`, ({ outcome }) => outcome === "missed"],
  strongest: ["Strongest", `Highest ${report.score} first.`],
  doubtful: ["Most doubtful", `${SCORE} nearest ${report.cut}.`],
};
const FINDINGS = {
  title: "Hallucinations and misses", file: "mistakes", columns: ["outcome", "presence", "rival"],
  badness: ({ outcome, presence }) => (outcome === "missed" ? 3 - presence : 3 + presence),
  count: ({ hallucinations, misses }) => hallucinations + misses,
};
const WORST_FIRST = `${labelled ? "Hallucinations first, then misses, then the highest" : "Highest"} ${report.score}${labelled ? "" : " first"}.`;
function badness(example) {
  const score = example[report.score], wrong = JUDGED && example.labelled === !example.seen;
  return wrong ? (example.seen ? 3 + score : 3 - score) : score;
}
let sorting = { by: labelled ? "Hallucinated" : JUDGED ? "Seen" : "Prompt", key: "value", descending: JUDGED };
const COLUMNS = [
  { title: "Prompt", value: ({ name }) => name, cell: ({ name, text }) =>
    make("th", { scope: "row" }, promptLink(name), ...(text ? [make("small", {}, ` read as “${text}”`)] : [])) },
  ...(JUDGED ? [rateColumn("Seen", "seen", "rows", "")] : []),
  ...(labelled ? [
    rateColumn("Hallucinated", "hallucinations", "absent", "bad"),
    rateColumn("Missed", "misses", "present", "warn"),
  ] : []),
  ...(hasUnknown ? [rateColumn("Unknown", "unknown", "rows", "")] : []),
  { title: `${SCORE}, 0 to 1`, cell: (prompt) => make("td", {}, histogram(prompt.histogram)) },
];

function verdict(example) {
  if (!JUDGED) return null;
  const why = example.rival === null ? [] : ["; the model prefers ", make("b", {}, example.rival)];
  return make("span", { className: "verdict" }, example.seen ? "seen" : "not seen", ...why);
}

// How the verdict compares with the image's labels.
function outcome(example) {
  const { seen } = example;
  if (!report.labelled) return null;
  if (example.labelled === null) return make("span", { className: "soft" }, "unknown");
  if (!JUDGED) return make("span", { className: "soft" }, example.labelled ? "labelled" : "absent");
  if (example.labelled) return make("span", { className: seen ? "good" : "warn" }, seen ? "labelled" : "missed");
  return make("span", { className: seen ? "bad" : "soft" }, seen ? "hallucinated" : "absent");
}

function card(list, rank) {
  const example = list[rank], name = example.photo.name;
  const button = make("button",
    { ariaLabel: `Enlarge ${example.prompt} in ${name}`, onclick: () => enlarge(list, rank) });
  const area = make("span", { className: "soft" });
  const article = make("article", {}, button,
    make("p", {}, promptLink(example.prompt), make("span", { title: SCORE }, decimal(example[report.score]))),
    make("p", {}, verdict(example)),
    make("p", {}, outcome(example), area),
    make("p", { className: "soft" }, make("span", { title: name }, name)));
  article.refresh = () => {
    const map = example.maps[shownArm];
    button.replaceChildren(picture(example, map));
    area.textContent = `area ${percent(map ? map[4] : example.area)}`;
  };
  article.refresh();
  return article;
}

function closeUp(example) {
  const overlays = report.arms.map((arm, i) => {
    const map = example.maps[i], [peak, area] = map ? map.slice(3) : [example.peak, example.area];
    return [map, `${armName(arm)}: peak ${peak ?? "n/a"}, area ${percent(area)}`];
  });
  return [example.prompt, overlays, [
    ...fact(SCORE, make("span", {}, decimal(example[report.score]), JUDGED ? ", " : null, verdict(example))),
    ...(report.labelled ? fact("Labels", outcome(example)) : [])]];
}

function promptTable(prompts, total) {
  const rates = labelled ? " Hallucinated is a share of the images known to lack it; missed, of those labelled with it." : "";
  const unknown = hasUnknown ? " It is unknown where the labels say neither, as for a prompt that is no class." : "";
  const seen = JUDGED ? `A prompt is seen where its presence is at least ${report.cut}.${rates}${unknown} ` : "";
  return sortableTable("Prompts", `${seen}Bars are on a log scale.`, prompts, total);
}

function tiles(counts, ...others) {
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
    promptTable(report.prompts, report.totals.prompts),
    ...galleries(report.galleries, below, ONE_ROW),
  ];
}

function promptView(prompt) {
  const names = [
    ...(prompt.absent ? ["hallucinations", "ghosts"] : []), ...(prompt.present ? ["misses"] : []),
    "strongest", "doubtful",
  ];
  const words = ([all, first], noun) => first.join(", ") + (first.length < all ? `: ${someOf(first.length, all)} ${noun}` : "");
  const rivals = [prompt.rivals[0], prompt.rivals[1].map(([word, n]) => `${word} (${count(n, "image")})`)];
  return [
    promptTitle(prompt, NOUN),
    ...(prompt.text ? [soft(`Read as “${prompt.text}”.`)] : []),
    ...(rivals[0] ? [soft(`Where it is not seen, the model most often prefers ${words(rivals, "rivals")}.`)] : []),
    ...(prompt.removed[0] ? [soft(`OSP removed: ${words(prompt.removed, "words")}`)] : []),
    tiles(prompt, [histogram(prompt.histogram), `${report.score}, 0 to 1 (log counts)`]),
    ...allFindings(prompt),
    ...galleries(prompt.galleries, names, 4 * ONE_ROW, prompt),
  ];
}

// Gives the tabs.
function setUpHeader() {
  const { totals, method, scale, arms } = report;
  const sizes = [[totals.images, "image"], ...(hasRows ? [[totals.prompts, "prompt"]] : [])];
  $("totals").append(tiles(totals, ...sizes.map(([n, noun]) => [whole(n), noun + (n === 1 ? "" : "s")])));
  const arm = arms[0] === "osp" ? "with OSP" : "without OSP";
  $("method").textContent = report.evaluation ? (hasRows ? `· overlays: ${method}, ${scale}` : "")
    : `· ${method} ${arm}, ${scale}`;
  return [
    ...(report.evaluation ? [["metrics", "Metrics"]] : []),
    ...(hasRows ? [["examples", report.evaluation ? "Examples" : "Overview"], ["prompts", "Prompts"]] : []),
  ];
}
