const photos = report.photos.map(([name, width, height, rows], index) => ({ name, width, height, rows, index }));
const promptNumbers = new Map(report.prompts.map((prompt, index) => [prompt.name, index]));
let shownArm = 0, enlarged = null;

const painter = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) painter.unobserve(target), draw(target);
  }
}, { rootMargin: "400px" });

// With `map` undefined, the photo alone; null is a map that was not kept.
function picture({ photo }, map) {
  const frame = make("span", { className: "picture" });
  if (photo.width) {
    const src = "data:image/webp;base64," + blob("thumbnails", photo.index);
    frame.append(make("img", { src, alt: "", decoding: "async" }));
  }
  if (map) {
    const [width, height] = photo.width ? [photo.width, photo.height] : [4 * map[1], 4 * map[2]];
    painter.observe(frame.appendChild(make("canvas", { width, height, map })));
  }
  const lacking = [photo.width ? "" : "Photo not found", map === null ? NO_MAP : ""];
  if (lacking.some(Boolean)) frame.append(make("span", {}, lacking.filter(Boolean).join(" · ")));
  return frame;
}

function promptLink(name) {
  const number = promptNumbers.get(name);
  if (number === undefined) return make("span", { title: name }, name);
  return make("a", { href: address({ prompt: number }), title: name }, name);
}

// Gives the extent, the cards and the button for more.
function cards(id, list, total, first) {
  const grid = make("div", { className: "cards" });
  list.total = total;
  const [size, more] = paged(id, grid, list, (_, rank) => card(list, rank), first, 48, total);
  return [size, grid, more];
}

// A page's own script has `card`, and `closeUp`, which gives the title, the figures and the facts.
function enlarge(list, rank) {
  rank = (rank + list.length) % list.length;
  enlarged = { list, rank };
  const example = list[rank], [title, overlays, facts] = closeUp(example), name = example.photo.name;
  const figure = ([map, caption]) => make("figure", {}, picture(example, map), make("figcaption", {}, caption));
  const cut = list.length < list.total ? ` pictured, ${whole(list.total)} in all` : "";
  $("large-title").textContent = `${title} (${rank + 1} of ${list.length}${cut})`;
  $("large-pictures").replaceChildren(...[[undefined, "Photo"], ...overlays].map(figure));
  $("large-facts").replaceChildren(
    ...fact("Image", make("a", { href: address({ q: name }) }, name)), ...facts);
  if (!$("large").open) openLarge();
}
const step = (by) => enlarge(enlarged.list, enlarged.rank + by);

function setUpOverlays() {
  function choose(arm) {
    shownArm = arm;
    for (const article of document.querySelectorAll("article")) article.refresh?.();
  }
  $("arms").append(...report.arms.map((arm, i) => make("label", {},
    make("input", { type: "radio", name: "arm", checked: i === shownArm, onchange: () => choose(i) }),
    armName(arm))));
  $("arms").hidden = report.arms.length < 2 || report.kind === "changes";
  $("hottest").textContent = report.scale === "raw" ? "peak" : "1";
  const fade = () => document.body.style.setProperty("--opacity", $("opacity").value / 100);
  $("opacity").oninput = fade;
  $("legend").querySelector("i").style.background = GRADIENT;
  $("previous").onclick = () => step(-1);
  $("next").onclick = () => step(1);
  $("large").onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") step(key === "ArrowLeft" ? -1 : 1);
  };
  fade();
}
