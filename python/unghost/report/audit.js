// The views of an audit. Its "prompts" are the things that were spoken of.
const NOUN = "thing", NO_MAP = "No map", WORST_FIRST = "Lowest grounding first.";
const examples = report.examples.map(([photo, thing, claim, grounding, doubtful, question, said, maps]) => (
  { photo: photos[photo], thing, claim, grounding, doubtful, question, said, maps }));
const ONCE = "A claim that an answer repeats is pictured once.";
const GALLERIES = {
  doubted: ["Most doubtful statements",
    `Grounding below ${report.cut}, lowest first. A map is dark where the model does not see the phrase. ${ONCE}`,
    () => true],
  grounded: ["Best grounded", `Highest grounding first. ${ONCE}`],
};
const badness = ({ grounding }) => 1 - grounding;
const FINDINGS = {
  title: "Doubtful phrases", file: "doubtful", columns: ["phrase", "grounding"], badness, count: ({ doubted }) => doubted,
};
const EXCERPT = 70; // characters on each side of a card's phrase
let sorting = { by: "Times doubted", key: "value", descending: true };
const COLUMNS = [
  { title: "Thing", value: ({ name }) => name, cell: ({ name }) => make("th", { scope: "row" }, promptLink(name)) },
  { title: "Times doubted", value: ({ doubted }) => doubted,
    cell: ({ doubted }) => make("td", {}, make("span", { className: doubted ? "bad" : "soft" }, whole(doubted))) },
  { ...rateColumn("Share doubted", "doubted", "rows", ""), count: null },
  { title: "Grounding, 0 to 1", cell: (thing) => make("td", {}, histogram(thing.histogram)) },
];

function marked({ doubtful, said }, excerpt = false) {
  let [before, phrase, after] = said;
  if (excerpt) {
    const [head, tail] = [[...before], [...after]];
    if (head.length > EXCERPT) before = "…" + head.slice(-EXCERPT).join("").replace(/^\S{0,20}\s/, "");
    if (tail.length > EXCERPT) after = tail.slice(0, EXCERPT).join("").replace(/\s\S{0,20}$/, "") + "…";
  }
  return make("blockquote", {}, before, make("mark", { className: doubtful ? "bad" : "good" }, phrase), after);
}

function card(list, rank) {
  const example = list[rank], name = example.photo.name;
  const button = make("button",
    { ariaLabel: `Enlarge ${example.claim} in ${name}`, onclick: () => enlarge(list, rank) },
    picture(example), picture(example, example.maps[0]));
  const score = make("span", { title: SCORE, className: example.doubtful ? "bad" : "good" }, decimal(example.grounding));
  return make("article", {}, button,
    make("p", {}, Object.assign(promptLink(example.thing), { textContent: example.claim }), score),
    make("p", { className: "soft" }, make("span", { title: example.question }, example.question)),
    marked(example, true),
    make("p", { className: "soft" }, make("span", { title: name }, name)));
}

function closeUp(example) {
  return [example.claim, [[example.maps[0], `The map of “${example.claim}”`]], [
    ...fact(SCORE, `${decimal(example.grounding)}, ${example.doubtful ? "doubtful" : "grounded"}`),
    ...fact("Question", example.question),
    ...fact(report.given ? "Given answer" : "Answer", marked(example))]];
}

function promptTable(things, total) {
  const about = "A phrase counts for the thing that it is about: “red” and “red bus” for the bus. Bars are on a log scale.";
  return sortableTable("Most often doubted", about, things, total);
}

function tiles({ rows, doubted, histogram: bins }, ...others) {
  return make("div", { className: "tiles" }, ...others,
    tile(percent(doubted, rows), `doubtful: ${whole(doubted)} of ${count(rows, "phrase")}`, doubted ? "bad" : ""),
    tile(histogram(bins), "grounding, 0 to 1 (log counts)"));
}

function overview() {
  if (!hasRows) return [soft("No phrase was judged.")];
  return [
    ...galleries(report.galleries, ["doubted"], 2 * ONE_ROW),
    ...(report.totals.doubted ? [promptTable(report.prompts.filter(({ doubted }) => doubted), report.doubted_things)] : []),
    ...galleries(report.galleries, ["grounded"], ONE_ROW),
  ];
}

function promptView(thing) {
  return [promptTitle(thing, NOUN), tiles(thing), ...allFindings(thing),
    ...galleries(thing.galleries, ["doubted", "grounded"], 4 * ONE_ROW, thing)];
}

// Gives the tabs.
function setUpHeader() {
  const { totals, unjudged } = report;
  const number = (n, one, many) => tile(whole(n), n === 1 ? one : many);
  $("totals").append(tiles({ ...totals, histogram: report.histogram },
    number(totals.images, "image", "images"), number(totals.prompts, "thing", "things"),
    ...(unjudged.count ? [number(unjudged.count, "answer not judged", "answers not judged")] : [])));
  $("method").textContent = `· ${report.given ? "given answers" : "its own answers"}, judged by ${report.method}`;
  listed("Answers not judged", unjudged);
  return [["examples", "Overview"], ["prompts", "Things"]];
}
