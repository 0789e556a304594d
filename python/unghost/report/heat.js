const blobs = {};
const blob = (kind, index) => (blobs[kind] ??= $(kind).textContent.split(" "))[index];

const HEAT = [[0, 0, 4], [66, 10, 104], [147, 38, 103], [221, 81, 58], [252, 165, 10], [252, 255, 164]];
const PALETTE = new Uint32Array(Uint8ClampedArray.from({ length: 1024 }, (_, i) => {
  const value = (i >> 2) / 255, at = value * (HEAT.length - 1), low = Math.min(at | 0, HEAT.length - 2);
  // Cold cells only dim the photo, so that it can still be made out.
  if (i % 4 === 3) return 255 * (0.45 + 0.55 * Math.min(1, 2 * value));
  return HEAT[low][i % 4] + (at - low) * (HEAT[low + 1][i % 4] - HEAT[low][i % 4]);
}).buffer);
const GRADIENT = `linear-gradient(90deg, ${HEAT.map((c) => `rgb(${c})`)})`;

// The grid is stretched over the whole canvas first, and coloured afterwards.
function draw(canvas) {
  const [index, width, height] = canvas.map, cells = atob(blob("grids", index));
  const grid = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) grid.data.set([cells.charCodeAt(i) || 0, 0, 0, 255], 4 * i);
  const small = make("canvas", { width, height });
  small.getContext("2d", { willReadFrequently: true }).putImageData(grid, 0, 0);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(small, 0, 0, canvas.width, canvas.height);
  const image = context.getImageData(0, 0, canvas.width, canvas.height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < pixels.length; i++) pixels[i] = PALETTE[image.data[4 * i]];
  context.putImageData(image, 0, 0);
  canvas.className = "drawn";
}
