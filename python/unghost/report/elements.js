const report = JSON.parse($("content").textContent);

const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const whole = new Intl.NumberFormat("en").format;
const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const decimal = (value) => (value === null ? "n/a" : value.toFixed(2));
const address = (state) => "#" + new URLSearchParams(state);
const fact = (term, value) => [make("dt", {}, term), make("dd", {}, value)];
const soft = (text) => make("p", { className: "soft" }, text);
const tile = (figure, text, className = "") =>
  make("div", {}, typeof figure === "string" ? make("b", { className }, figure) : figure, make("small", {}, text));
const armName = (arm) => (arm === "osp" ? "OSP" : arm);
const JUDGED = report.cut !== null; // without presence, nothing is seen or missed
const SCORE = report.score[0].toUpperCase() + report.score.slice(1);
const ONE_ROW = 6;
const hasRows = report.prompts.length > 0;
let lengths = {}; // how far each list of this view is opened

function percent(part, of = 1) {
  if (part === null || !of) return "n/a";
  const share = (100 * part) / of;
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

const someOf = (some, all) => (some < all ? `${whole(some)} of ${whole(all)}` : all > 1 ? `all ${whole(all)}` : "");
const extent = (some, all) => make("b", { className: "extent" }, someOf(some, all));

// `size` is the `extent` of the section's list, or null.
function section(title, size, about, ...children) {
  return make("section", {},
    make("div", { className: "title" }, make("h2", {}, title), size, soft(about)), ...children);
}

// Items are made a page at a time, so the page's speed does not depend on their number.
// Gives how many of `total` are shown, and the button for more. Back finds a list again by its `id`.
function paged(id, parent, items, build, first, page, total = items.length) {
  const size = extent(0, total), button = make("button", { className: "button" });
  function extend(by) {
    const done = parent.childElementCount;
    parent.append(...items.slice(done, done + by).map((item, i) => build(item, done + i)));
    const left = items.length - (lengths[id] = parent.childElementCount);
    size.textContent = someOf(lengths[id], total);
    button.textContent = `Show ${Math.min(page, left)} more`;
    button.hidden = !left;
    return parent.children[done];
  }
  button.onclick = () => extend(page).querySelector("a, button")?.focus({ preventScroll: true });
  extend(Math.max(first, lengths[id] ?? 0));
  return [size, button];
}
const actions = (...children) => make("div", { className: "actions" }, ...children);

function histogram(bins) {
  // Logarithmic, or the images without the prompt would flatten every other bar.
  const tallest = Math.log1p(Math.max(1, ...bins));
  const edge = (i) => (i / bins.length).toFixed(1);
  const label = bins.map((n, i) => `${edge(i)} to ${edge(i + 1)}: ${whole(n)}`).join("\n");
  const bars = bins.map((n, i) => {
    const bar = make("i", { className: JUDGED && i / bins.length >= report.cut ? "seen" : "" });
    bar.style.height = `${(100 * Math.log1p(n)) / tallest}%`;
    return bar;
  });
  return make("span", { className: "histogram", title: label, role: "img", ariaLabel: label }, ...bars);
}
