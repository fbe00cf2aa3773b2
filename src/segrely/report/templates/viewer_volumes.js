// Unpacking a film's volumes, and finding its errors. A volume is bytes in LPS order.
const HEADER_BYTES = 352, BLOCK = 6;
const placeOf = (shape, [i, j, k]) => i + shape[0] * (j + shape[1] * k);
const clamped = (shape, voxel) => voxel.map((index, axis) => Math.min(Math.max(Math.floor(index), 0), shape[axis] - 1));

async function unpacked(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return new Uint8Array(await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer());
}

const voxelsOf = async (text) => (await unpacked(text)).subarray(HEADER_BYTES);

// As `unpacked_smooth` in grain.py.
async function smoothVoxelsOf(text, shape, [unit, stride]) {
  const units = await voxelsOf(text), kept = shape.map((length) => Math.ceil(length / stride)), [width, height] = kept;
  for (let row = 0; row < units.length; row += width) {
    const hasAbove = (row / width) % height > 0;
    for (let at = row, sum = 0; at < row + width; at++) units[at] = (sum += units[at]) + (hasAbove ? units[at - width] : 0);
  }
  const [columns, rows, planes] = shape.map((length, axis) => Array.from({ length }, (_, index) => Math.min(Math.floor((index + ((stride - 1) >> 1)) / stride), kept[axis] - 1)));
  const voxels = new Uint8Array(shape[0] * shape[1] * shape[2]);
  let at = 0;
  for (const k of planes) for (const j of rows) for (let i = 0, row = width * (j + height * k); i < columns.length; i++) voxels[at++] = unit * units[row + columns[i]];
  return voxels;
}

// For each label, what it counts as within a region, or within all.
function inRegion(region, merged) {
  return Uint8Array.from({ length: 256 }, (_, label) => (!region ? label : !region.labels.includes(label) ? 0 : merged ? 1 : label));
}

// 1 is correct, 2 missed, 3 invented and 4 another label.
function errors(reference, mask, region) {
  const table = inRegion(region, true), found = new Uint8Array(mask.length);
  for (let at = 0; at < mask.length; at++) {
    const truth = table[reference[at]], label = table[mask[at]];
    found[at] = truth === label ? (truth ? 1 : 0) : !label ? 2 : !truth ? 3 : 4;
  }
  return found;
}

// The wrong voxel nearest to the middle of the block that has the most. Without any, a right one.
function largestError(values, shape) {
  const least = values.some((value) => value > 1) ? 2 : 1, [width, height] = shape;
  const indexOf = (at) => [at % width, Math.floor(at / width) % height, Math.floor(at / (width * height))];
  const blocks = new Map();
  values.forEach((value, at) => {
    if (value < least) return;
    const block = placeOf(shape, indexOf(at).map((index) => index - (index % BLOCK)));
    blocks.has(block) ? blocks.get(block).push(at) : blocks.set(block, [at]);
  });
  if (!blocks.size) return shape.map((length) => length >> 1);
  // Of equally full blocks, the one with the fullest neighbours.
  const steps = [1, width, width * height].flatMap((step) => [BLOCK * step, -BLOCK * step]);
  const weight = (block) => steps.reduce((sum, step) => sum + (blocks.get(block + step)?.length ?? 0), 2 * blocks.get(block).length);
  const best = [...blocks.keys()].reduce((a, b) => (weight(b) > weight(a) ? b : a));
  const places = blocks.get(best).map(indexOf), middle = indexOf(best).map((index) => index + BLOCK / 2);
  const distance = (place) => Math.hypot(...place.map((index, axis) => index - middle[axis]));
  return places.reduce((a, b) => (distance(b) < distance(a) ? b : a));
}
