const study = JSON.parse($("content").textContent);
const NONE = 2, SCREENS = ["welcome", "lesson", "guess", "reveal", "end"];
// The number is in the address and the state in the browser's storage, so a reload finds both.
let participant = null, state = null, shownAt = 0;
const place = () => `unghost-study-${study.study}-${participant}`;
const list = () => study.lists[participant - 1];
// An answer is kept as soon as it is confirmed, and gains its trust after the reveal.
const finished = () => state.answers.filter((answer) => answer.trust).length;
const classOf = (map, choice) => (choice === NONE ? "None of them" : study.photos[study.maps[map][0]][2][choice]);
const rightAnswer = (map) => make("b", {}, classOf(map, study.maps[map][1]));

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    $("unkept").hidden = false;
  }
}

function enter() {
  const given = location.hash.slice(1);
  participant = /^\d+$/.test(given) && study.lists[given - 1] ? Number(given) : null;
  state = withStorage((storage) => JSON.parse(storage.getItem(place()))) ?? { step: 0, answers: [] };
  $("unknown").hidden = !given || participant !== null;
  $("number").value = participant ?? "";
  $("saved").textContent = "";
  show();
}

function keep() {
  withStorage((storage) => storage.setItem(place(), JSON.stringify(state)));
  show();
}

function showPictures(map) {
  const photo = study.maps[map][0], [width, height] = study.photos[photo], [rows, columns] = study.grid;
  const src = "data:image/webp;base64," + blob("thumbnails", photo);
  const canvas = make("canvas", { width, height, map: [map, columns, rows] });
  draw(canvas);
  $("photo").replaceChildren(make("img", { src, alt: "The photo" }));
  $("heatmap").replaceChildren(make("img", { src, alt: "The photo under its heatmap" }), canvas);
}

function screen(name, title, map = null) {
  for (const id of SCREENS) $(id).hidden = id !== name;
  $("title").textContent = title;
  $("pictures").hidden = map === null;
  $("progress").hidden = name !== "guess" && name !== "reveal";
  $("who").hidden = name === "welcome";
  $("own").textContent = participant;
  if (map !== null) showPictures(map);
  if (name !== "welcome") $(name).reset();
  if (name !== "reveal") scrollTo(0, 0);
  $(name === "reveal" ? "verdict" : "title").focus();
}

function showLesson(number) {
  const map = study.lessons[number], both = `“${classOf(map, 0)}” and “${classOf(map, 1)}”`;
  const isNone = study.maps[map][1] === NONE;
  const why = isNone
    ? "Sometimes the model was asked for something that is not in the photo. The heat may then lie elsewhere, as here, or be scattered, or be missing."
    : "The heat lies on one of them.";
  $("example").replaceChildren(`Here the two are ${both}. ${why} So the answer is `, rightAnswer(map), ".");
  $("routine").hidden = !isNone;
  screen("lesson", `Example ${number + 1} of ${study.lessons.length}`, map);
}

function show() {
  if (participant === null || state.step === 0) return screen("welcome", "Reading heatmaps");
  if (state.step <= study.lessons.length) return showLesson(state.step - 1);
  const at = finished(), given = state.answers[at];
  if (at === list().length) return screen("end", "Thank you");
  const map = list()[at] >> 1, swapped = list()[at] & 1, title = `Heatmap ${at + 1} of ${list().length}`;
  Object.assign($("progress"), { max: list().length, value: at });
  if (given) {
    $("verdict").replaceChildren("You chose ", make("b", {}, classOf(map, given.choice)), ". The right answer is ", rightAnswer(map), ".");
    return screen("reveal", title, map);
  }
  $("options").replaceChildren(...[swapped, 1 - swapped, NONE].map((value) =>
    make("label", {}, make("input", { type: "radio", name: "choice", value, required: true }), classOf(map, value))));
  screen("guess", title, map);
  shownAt = performance.now();
}

const actions = {
  welcome() {
    history.replaceState(null, "", `#${$("number").valueAsNumber}`);
    enter();
    state.step ||= 1;
    keep();
  },
  lesson() {
    state.step += 1;
    keep();
  },
  guess(value) {
    const seconds = Math.round((performance.now() - shownAt) / 100) / 10;
    state.answers.push({ map: list()[finished()] >> 1, choice: value("choice"), confidence: value("confidence"), seconds });
    keep();
  },
  reveal(value) {
    state.answers.at(-1).trust = value("trust");
    keep();
  },
  end() {
    const content = { ...study.file, study: study.study, participant, answers: state.answers };
    const name = `answers-${study.study.slice(0, 6)}-${participant}.json`;
    offerFile(new Blob([JSON.stringify(content, null, 1) + "\n"], { type: "application/json" }), name);
    $("saved").textContent = `Look for ${name} among your downloads.`;
  },
};
for (const id of SCREENS) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    actions[id]((name) => Number(new FormData($(id)).get(name)));
  };
}
$("number").max = study.lists.length;
$("total").textContent = study.lists[0].length;
$("legend").querySelector("i").style.background = GRADIENT;
addEventListener("hashchange", enter);
// Or a second tab, or a page that Back restores, could answer a question again after its reveal.
addEventListener("storage", ({ key }) => key === place() && enter());
addEventListener("pageshow", ({ persisted }) => persisted && $("unkept").hidden && enter());
enter();
