// The views of what changed from run A to run B.
const NOUN = "prompt", NO_MAP = "Map not kept";
const examples = report.examples.map(([photo, prompt, labelled, outcome, sides, maps]) => ({
  photo: photos[photo], prompt, labelled, outcome,
  sides: sides.map(([presence, seen, area, rival], i) => ({ name: "AB"[i], presence, seen, area, rival, map: maps[i] })),
}));
const labelled = JUDGED && report.totals.absent + report.totals.present > 0;
const hasUnlabelled = (counts) => JUDGED && counts.absent + counts.present < counts.rows;
const FLIPS = ["broken", "fixed", "appeared", "vanished"];
const flipList = (name, title, about) => [title, `${about} Largest change in presence first.`, ({ outcome }) => outcome === name];
const GALLERIES = {
  broken: flipList("broken", "Broken", "A agrees with the labels, and B does not."),
  fixed: flipList("fixed", "Fixed", "B agrees with the labels, and A does not."),
  appeared: flipList("appeared", "Appeared", "Seen only in B. No label says which is right."),
  vanished: flipList("vanished", "Vanished", "Seen only in A. No label says which is right."),
  redrawn: ["Maps that changed", "Largest change in area first, flipped or not."],
};
const WORST_FIRST = JUDGED ? "Flips first, then the largest change in presence." : "Largest change in area first.";
const rank = (outcome) => (outcome ? 2 * (FLIPS.length - FLIPS.indexOf(outcome)) : 0);
const badness = ({ outcome, sides: [a, b] }) => rank(outcome) + Math.abs(JUDGED ? b.presence - a.presence : b.area - a.area);
const FINDINGS = {
  title: "Flips", file: "flips", columns: ["outcome", "presence_a", "presence_b"], count: ({ flipped }) => flipped,
  badness: (row) => rank(row.outcome) + Math.abs(row.presence_b - row.presence_a),
};
const TONES = { broken: "bad", fixed: "good" };
const worse = (change) => (change > 0 ? "bad" : change < 0 ? "good" : "soft");
const arrow = (counts, name, text = whole) => `${text(counts[`${name}_a`])} → ${text(counts[`${name}_b`])}`;
const change = (counts, name) => counts[`${name}_b`] - counts[`${name}_a`];

const countColumn = (title, name) => ({
  title, value: (prompt) => prompt[name],
  cell: (prompt) => make("td", {}, make("span", { className: prompt[name] ? TONES[name] : "soft" }, whole(prompt[name]))),
});
const arrowColumn = (title, name, tone, text) => ({
  title, value: (prompt) => change(prompt, name),
  cell: (prompt) => make("td", {}, make("span", { className: tone(change(prompt, name)) }, arrow(prompt, name, text))),
});
const plain = (by) => (by ? "" : "soft");
let sorting = JUDGED ? { by: "Flipped", key: "count", descending: true } : { by: "Prompt", key: "value", descending: false };
const COLUMNS = [
  { title: "Prompt", value: ({ name }) => name, cell: ({ name }) => make("th", { scope: "row" }, promptLink(name)) },
  ...(JUDGED ? [rateColumn("Flipped", "flipped", "rows", "")] : []),
  ...(labelled ? [countColumn("Broken", "broken"), countColumn("Fixed", "fixed"),
    arrowColumn("Hallucinated", "hallucinations", worse), arrowColumn("Missed", "misses", worse)] : []),
  ...(JUDGED ? [arrowColumn("Seen", "seen", plain)] : []),
  arrowColumn("Mean area", "area", plain, (area) => percent(area)),
];

function verdict({ name, presence, seen, area }) {
  return JUDGED ? `${name}: ${seen ? "seen" : "not seen"}, ${decimal(presence)}` : `${name}: area ${percent(area)}`;
}

function outcome({ outcome, labelled: isThere }) {
  const labels = isThere === null ? "no label" : isThere ? "labelled" : "absent";
  const mistake = isThere ? "missed" : "hallucinated";
  const text = { broken: `now ${mistake}`, fixed: `no longer ${mistake}` }[outcome] ?? (outcome ? `${outcome}, ${labels}` : labels);
  return make("span", { className: TONES[outcome] ?? "soft" }, text);
}

function card(list, place) {
  const example = list[place], { sides, photo: { name } } = example;
  const button = make("button",
    { ariaLabel: `Enlarge ${example.prompt} in ${name}`, onclick: () => enlarge(list, place) },
    ...sides.map(({ map }) => picture(example, map)));
  const area = `area ${percent(sides[0].area)} → ${percent(sides[1].area)}`;
  return make("article", {}, button,
    make("div", { className: "sides" }, ...sides.map((side) => make("span", {}, verdict(side)))),
    make("p", {}, promptLink(example.prompt), outcome(example)),
    make("p", { className: "soft" }, make("span", { title: name }, name), JUDGED ? make("span", {}, area) : null));
}

function closeUp(example) {
  const caption = (side) => verdict(side) + (JUDGED ? `, area ${percent(side.area)}` : "")
    + (side.rival === null ? "" : `; the model prefers ${side.rival}`);
  return [example.prompt, example.sides.map((side) => [side.map, caption(side)]), fact("Labels", outcome(example))];
}

function promptTable(prompts, total) {
  const flips = JUDGED ? `A row flips if its presence reaches ${report.cut} in only one run. ` : "";
  return sortableTable("Prompts", `${flips}Columns of A → B sort by the change.`, prompts, total);
}

function tiles(counts, ...others) {
  const errors = (name, text, of, what) => (JUDGED && counts[of]
    ? [tile(arrow(counts, name), `${text}, of ${whole(counts[of])} ${what}`, worse(change(counts, name)))] : []);
  const kinds = [...(JUDGED && counts.absent + counts.present ? FLIPS.slice(0, 2) : []), ...(hasUnlabelled(counts) ? FLIPS.slice(2) : [])];
  return make("div", { className: "tiles" }, ...others,
    JUDGED ? tile(percent(counts.flipped, counts.rows), `flipped: ${whole(counts.flipped)} of ${whole(counts.rows)}`)
      : tile(arrow(counts, "area", (area) => percent(area)), "mean area"),
    ...kinds.map((name) => tile(whole(counts[name]), name, (counts[name] && TONES[name]) || "")),
    ...errors("hallucinations", "hallucinated", "absent", "absent"), ...errors("misses", "missed", "present", "labelled"));
}

const flipNames = (counts) => FLIPS.filter((name, i) => counts[name] || (i < 2 && JUDGED && counts.absent + counts.present));

function overview() {
  return [
    ...(JUDGED && !report.totals.flipped ? [soft("Nothing flipped: the runs see the same prompts in the same images.")] : []),
    ...(report.totals.flipped ? galleries(report.galleries, flipNames(report.totals), ONE_ROW) : []),
    promptTable(report.prompts, report.totals.prompts),
    ...galleries(report.galleries, ["redrawn"], ONE_ROW),
  ];
}

function promptView(prompt) {
  return [promptTitle(prompt, NOUN), tiles(prompt), ...allFindings(prompt),
    ...galleries(prompt.galleries, [...flipNames(prompt), "redrawn"], 4 * ONE_ROW, prompt)];
}

// Gives the tabs.
function setUpHeader() {
  const { totals, differences: { count: all, first } } = report;
  const table = all ? section("What differs", first.length < all ? extent(first.length, all) : null, "",
    plainTable("text", ["Setting", "A", "B"], first)) : soft("The runs record the same model and the same settings.");
  $("totals").append(Object.assign(table, { id: "differences" }),
    tiles(totals, tile(whole(totals.images), `${totals.images === 1 ? "image" : "images"} in both, with ${count(totals.prompts, "prompt")}`)));
  for (const [title, list] of report.left_out) listed(title, list);
  return [["examples", "Overview"], ["prompts", "Prompts"]];
}
