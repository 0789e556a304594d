// Each entry of the history keeps its scroll, its order and how far its lists are opened.
// An enlarged picture has an entry of its own, so that Back closes it.
let shownHash = null, afterClosing = null;

const remember = () => history.replaceState({ ...history.state, scroll: scrollY, lengths, sorting }, "");

function show() {
  const kept = history.state;
  [shownHash, enlarged, lengths] = [location.hash, null, { ...kept?.lengths }];
  // The page may have been written again since, with other columns.
  if (COLUMNS.some((column) => column.title === kept?.sorting?.by && column[kept.sorting.key])) sorting = kept.sorting;
  render();
  scrollTo(0, kept?.scroll ?? Math.min(scrollY, document.querySelector("header").offsetHeight + 32));
}

// Leaving a picture's entry takes a moment, and whatever is pushed before that would be lost.
function onceClosed(action) {
  if (!history.state?.large) return action();
  afterClosing = action;
  $("large").close();
}

function go(hash, replace = false) {
  onceClosed(() => {
    remember();
    history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
    show();
    keepFocus();
  });
}

// The link that was followed is gone, and the keyboard would start again from the top.
function keepFocus() {
  if (document.activeElement === document.body) $("main").focus({ preventScroll: true });
}

function openLarge() {
  onceClosed(() => {
    remember();
    history.pushState({ ...history.state, large: true }, "");
    $("large").showModal();
  });
}

function arrive() {
  if (location.hash !== shownHash) show();
  if (history.state?.large && enlarged) return $("large").showModal(); // by Forward
  if (history.state?.large) history.replaceState({ ...history.state, large: false }, "");
  $("large").close();
  const action = afterClosing;
  afterClosing = null;
  action?.();
}

function setUpHistory() {
  history.scrollRestoration = "manual";
  $("large").onclose = () => history.state?.large && !$("large").open && history.back();
  // One entry for a search, not one for each letter.
  $("search").oninput = () =>
    go(address({ q: $("search").value }), new URLSearchParams(location.hash.slice(1)).has("q"));
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return remember();
    event.preventDefault();
    go(link.hash);
  });
  addEventListener("scrollend", remember);
  addEventListener("popstate", () => (arrive(), keepFocus()));
  arrive();
}
