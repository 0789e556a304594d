// What outlives a reload, for this browser tab alone.
//
// A photo is too large for sessionStorage, and what holds more is shared between tabs and outlives
// them. So the photo is stored encrypted, and its key is in sessionStorage, which ends with the tab.

const SHELF = "unghost-photos";
const DAY = 24 * 60 * 60 * 1000;
let release = async () => {};

// A browser may deny the page all storage. It then works on, and says so of the photo.
function quietly(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

export const recall = (name) => quietly(() => JSON.parse(sessionStorage.getItem(`unghost-${name}`)));
export const remember = (name, value) => quietly(() => sessionStorage.setItem(`unghost-${name}`, JSON.stringify(value)));

const random = (bytes) => [...crypto.getRandomValues(new Uint8Array(bytes))];

async function cipher(way, { secret, iv }, content) {
  const key = await crypto.subtle.importKey("raw", new Uint8Array(secret), "AES-GCM", false, [way]);
  return crypto.subtle[way]({ name: "AES-GCM", iv: new Uint8Array(iv) }, key, content);
}

// Tells other tabs that the entry is in use. A duplicated tab shares it.
async function hold(place) {
  await release();
  release = async () => {};
  if (!place) return;
  await new Promise((granted) => {
    const held = navigator.locks.request(place, { mode: "shared" }, () => new Promise((done) => {
      release = () => (done(), held);
      granted();
    }));
  });
}

// Deletes the entry that was just replaced, and those that closed tabs have left.
async function tidy(shelf, replaced) {
  const held = (await navigator.locks.query()).held.map((lock) => lock.name);
  for (const entry of await shelf.keys()) {
    const place = new URL(entry.url).pathname;
    const isOld = Date.now() - Number(place.split("/")[2]) > DAY;
    if (!held.includes(place) && (isOld || place === replaced)) await shelf.delete(entry);
  }
}

// `file` is {name, content}, or null for the example.
export async function keepPhoto(file) {
  const replaced = recall("photo")?.place;
  remember("photo", null); // if this one cannot be stored, the one before must not come back
  const place = file && `/kept/${Date.now()}/${crypto.randomUUID()}`;
  const shelf = await caches.open(SHELF);
  await hold(place);
  await tidy(shelf, replaced);
  if (!file) return;
  const kept = { name: file.name, place, secret: random(32), iv: random(12) };
  await shelf.put(place, new Response(await cipher("encrypt", kept, file.content)));
  sessionStorage.setItem("unghost-photo", JSON.stringify(kept));
}

export async function keptPhoto() {
  const kept = recall("photo");
  if (!kept) {
    caches.open(SHELF).then(tidy, () => {});
    return null;
  }
  await hold(kept.place);
  const shelf = await caches.open(SHELF);
  await tidy(shelf);
  const stored = await shelf.match(kept.place);
  if (!stored) {
    remember("photo", null);
    throw new Error(`The browser no longer has “${kept.name}”: choose it again.`);
  }
  return { name: kept.name, content: await cipher("decrypt", kept, await stored.arrayBuffer()) };
}
