// The page owns the photo and the words, and sends the server what it lacks.

import { keepPhoto, keptPhoto, recall, remember } from "./keep.js";

const REFUSED = 400, OTHER_EDITION = 409, PHOTO_GONE = 410;
const RETRY_MS = 1000;
const $ = (selector, within = document) => within.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const isWide = () => matchMedia("(width >= 800px)").matches;
const fields = all("form :is(input, textarea)");

let photo = null; // {file, ticket}, where the example's file is null

function say(line, text = "") {
  line.textContent = text;
  line.hidden = !text;
}

// The server

const jobs = new Set();
let isCutOff = false;

function showStatus() {
  const [job] = jobs;
  const seconds = job && Math.floor((Date.now() - job.start) / 1000);
  const lost = "No connection to unghost. Your photo and words are kept, and the page goes on when it is back.";
  say($("#status"), job && (isCutOff ? lost : job.text));
  $("#status").dataset.seconds = seconds > 1 ? `${seconds} s` : "";
}

async function working(text, work) {
  const job = { text, start: Date.now() };
  const clock = setInterval(showStatus, 1000);
  jobs.add(job);
  showStatus();
  try {
    return await work();
  } finally {
    clearInterval(clock);
    jobs.delete(job);
    showStatus();
  }
}

// Waits for as long as the server is away.
async function post(path, body) {
  for (;;) {
    try {
      const response = await fetch(path, { method: "POST", body });
      return { status: response.status, content: await response.blob() };
    } catch {
      isCutOff = true;
      showStatus();
      do await new Promise((resume) => setTimeout(resume, RETRY_MS));
      while (!(await fetch(".", { method: "HEAD" }).catch(() => null)));
      isCutOff = false;
      showStatus();
    }
  }
}

async function contentOf({ status, content }) {
  if (status === 200) return content;
  if (status === REFUSED) throw new Error(await content.text());
  throw new Error(`unghost failed (${status}): its terminal says why.`);
}

async function send(file) {
  const path = file ? `photo?${new URLSearchParams({ name: file.name })}` : "example";
  return JSON.parse(await (await contentOf(await post(path, file?.content))).text());
}

async function ask(path, asked) {
  for (;;) {
    const own = new URLSearchParams({ edition: document.documentElement.dataset.edition, ticket: asked.photo.ticket });
    const reply = await post(path, `${asked.words}&${own}`);
    if (reply.status === OTHER_EDITION) return new Promise(() => location.reload());
    if (reply.status !== PHOTO_GONE) return contentOf(reply);
    asked.photo.ticket = (await send(asked.photo.file)).ticket;
  }
}

async function download(tab, suffix, asked, ending = tab) {
  const stem = (asked.photo.file?.name ?? "astronaut").replace(/\.[^.]*$/, "");
  const content = await working("Making the file…", () => ask(`${tab}/${suffix}`, asked));
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(content), download: `${stem}-${ending}.${suffix}` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// The tabs

class Tab {
  wanted = null; // {photo, words}
  shown = null;

  constructor(section) {
    Object.assign(this, { section, name: section.id, form: $("form", section) });
    this.results = $(".ug-shown", section);
    this.error = $(".ug-error", section);
    this.hint = $(".ug-hint", section);
    this.firstWait = section.dataset.firstWait;
    // A chat model is too slow to run at every change.
    this.onRequest = "onRequest" in section.dataset;
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.want();
      if (!isWide()) $(".ug-go", section).scrollIntoView({ behavior: "smooth" }); // the results are below it
    });
    this.form.addEventListener("input", () => say(this.error));
    this.form.addEventListener("change", () => this.refresh());
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.shiftKey || event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.want();
    });
    this.results.addEventListener("click", ({ target }) => {
      if (target.dataset.file) this.download(target.dataset.file);
      else enlarge(target, this.shown);
    });
  }

  refresh() {
    if (!this.onRequest && !this.section.hidden) this.want();
  }

  // Nothing that was said of another photo stays.
  clear() {
    this.wanted = this.shown = null;
    this.results.replaceChildren();
    say(this.error);
    this.hint.hidden = !this.onRequest;
  }

  want(words = String(new URLSearchParams(new FormData(this.form)))) {
    if (this.onRequest) remember(`asked-${this.name}`, words);
    if (!photo || this.wanted?.words === words) return;
    this.wanted = { photo, words };
    say(this.error);
    this.hint.hidden = true;
    if (!this.results.ariaBusy) working(`Working… ${this.firstWait}`, () => this.catchUp());
  }

  // One request at a time, and only the answer to the last is shown.
  async catchUp() {
    this.results.ariaBusy = "true";
    for (let asked; (asked = this.wanted) !== this.shown && asked; ) {
      try {
        const markup = await (await ask(`${this.name}/results`, asked)).text();
        this.firstWait = "";
        if (asked !== this.wanted) continue;
        this.results.innerHTML = markup;
        this.shown = asked;
      } catch (error) {
        if (asked !== this.wanted) continue;
        this.clear();
        this.hint.hidden = true;
        say(this.error, error.message);
        remember(`asked-${this.name}`, null);
      }
    }
    this.results.ariaBusy = null;
  }

  // Of what is shown, or is about to be: the click may have just taken the focus from a field.
  async download(suffix) {
    say(this.error);
    await download(this.name, suffix, this.wanted).catch((error) => say(this.error, error.message));
  }
}

const tabs = all(".ug-tab").map((section) => new Tab(section));

function showTab(name) {
  const chosen = tabs.find((tab) => tab.name === name) ?? tabs[0];
  for (const tab of tabs) {
    tab.section.hidden = tab !== chosen;
    $(`#${tab.name}-tab`).ariaSelected = String(tab === chosen);
  }
  remember("tab", chosen.name);
  chosen.refresh();
}

for (const tab of tabs) $(`#${tab.name}-tab`).addEventListener("click", () => showTab(tab.name));

// An enlarged picture

const dialog = $("#large");
dialog.addEventListener("click", () => dialog.close());

async function enlarge(clicked, asked) {
  const button = clicked.closest(".ug-picture");
  const small = button ? $("img", button) : clicked.closest(".ugc-stage img");
  if (!small) return;
  const large = $("img", dialog);
  Object.assign(large, { src: small.src, alt: small.alt });
  $("span", dialog).textContent = small.alt;
  const panel = button?.dataset.panel;
  const save = $("#save-map");
  save.hidden = !panel;
  dialog.showModal();
  if (!panel) return;
  const map = { ...asked, words: `${asked.words}&panel=${panel}` };
  const tell = (error) => large.alt === small.alt && $("span", dialog).append(`. ${error.message}`);
  save.onclick = async (event) => {
    event.stopPropagation();
    save.disabled = true;
    await download("map", "png", map, small.alt.replace(/[^\p{L}\p{N}]+/gu, "-")).catch(tell);
    save.disabled = false;
  };
  // The page's own maps are small, so this one is drawn again.
  try {
    const markup = await (await ask("map/results", map)).text();
    const sharp = $("img", new DOMParser().parseFromString(markup, "text/html"));
    if (large.src === small.src) large.src = sharp.src;
  } catch (error) {
    tell(error);
  }
}

// The photo

let turn = Promise.resolve();
const forgetQuestions = () => tabs.forEach((tab) => remember(`asked-${tab.name}`, null));

// In the order of choosing. A file that is refused leaves the last photo in place.
function choose(read, { isNew = true } = {}) {
  const change = async () => {
    if (isNew) say($("#upload-problem"));
    const file = await read();
    const { ticket, card } = await send(file);
    if (isNew) {
      forgetQuestions();
      await keepPhoto(file).catch((error) => {
        say($("#upload-problem"), `The browser could not store the photo, so a reload will lose it: ${error.message}`);
      });
    }
    photo = { file, ticket };
    $("#photo").innerHTML = card;
    for (const tab of tabs) {
      tab.clear();
      const words = recall(`asked-${tab.name}`);
      if (words) tab.want(words);
      else tab.refresh();
    }
  };
  turn = turn.then(() => working("Reading the photo…", change)).catch((error) => say($("#upload-problem"), error.message));
  return turn;
}

function chooseFile(files) {
  if (files.length !== 1) {
    const problem = files.length ? `That is ${files.length} files: give one photo at a time.` : "That is no file: save the picture, and drop its file.";
    return say($("#upload-problem"), problem);
  }
  const [file] = files;
  choose(async () => ({
    name: file.name,
    content: await file.arrayBuffer().catch(() => {
      throw new Error(`“${file.name}” cannot be read: choose a photo's file, not a folder.`);
    }),
  }));
}

$("#photo").addEventListener("click", ({ target }) => enlarge(target));
$("#example").addEventListener("click", () => choose(() => null));
$("#choose").addEventListener("click", () => $("#upload").click());
$("#upload").addEventListener("change", ({ target }) => {
  if (target.files.length) chooseFile(target.files);
  target.value = ""; // or the same file could not be chosen again
});

// Left to itself, the browser opens what is dropped. Only text may land, and only in a field.
const isText = ({ dataTransfer, target }) => !dataTransfer.types.includes("Files") && fields.includes(target);
addEventListener("dragover", (event) => {
  if (isText(event)) return;
  event.preventDefault();
  document.body.classList.add("ug-dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("ug-dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("ug-dropping");
  if (isText(event)) return;
  event.preventDefault();
  chooseFile(event.dataTransfer.files);
});
// A map that slipped under the mouse would come back as the photo.
addEventListener("dragstart", (event) => event.target instanceof HTMLImageElement && event.preventDefault());

// The fields

const isChoice = (field) => field.type === "checkbox" || field.type === "radio";

function applyFields() {
  document.body.style.setProperty("--ug-opacity", $("#opacity").value);
  $("#max_cosine").disabled = $("#automatic").checked;
}

addEventListener("input", () => {
  say($("#upload-problem"));
  applyFields();
  remember("fields", Object.fromEntries(fields.map((field) => [field.id, isChoice(field) ? field.checked : field.value])));
});

const keptFields = recall("fields") ?? {};
for (const field of fields.filter(({ id }) => id in keptFields)) {
  const value = keptFields[field.id];
  if (!isChoice(field)) field.value = value;
  else if (value || field.type === "checkbox") field.checked = value; // another model may lack the kept choice
}
applyFields();
for (const settings of all(".ug-settings")) settings.open = isWide();
showTab(recall("tab"));
await choose(keptPhoto, { isNew: false });
if (!photo) {
  forgetQuestions(); // they were of the photo that is lost
  choose(() => null, { isNew: false });
}
