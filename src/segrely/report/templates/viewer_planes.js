// One picture of a volume's planes. NiiVue draws the slices, and keeps no choice of the reader's.
// The cross is the page's own, since NiiVue's is thinner than a pixel and can fall between two.
const DATATYPE_AT = 70, RGBA = 2304, DIMMED = 0.85;
// In the order of NiiVue's slice types: the axes that run across, down and through each plane.
const PLANES = { axial: [0, 1, 2], coronal: [0, 2, 1], sagittal: [1, 2, 0] };
// The top of the head is up, though its index is the highest.
const onScreen = (axis, share) => (axis === 2 ? 1 - share : share);

// The four bytes of each value's colour over each grey.
function mixedColours(colourOf) {
  const mixed = new Uint8Array(256 * 256 * 4).fill(255);
  for (let value = 0; value < 256; value++) {
    const [colour, opacity] = colourOf(value) || ["#000000", 0];
    colour.match(/\w\w/g).forEach((hex, part) => {
      const own = opacity * parseInt(hex, 16);
      for (let grey = 0; grey < 256; grey++) mixed[4 * (256 * value + grey) + part] = own + (1 - opacity) * DIMMED * grey;
    });
  }
  return mixed;
}

class Planes {
  // `moved` gets the voxel that the reader points to.
  constructor(box, moved) {
    Object.assign(this, { box, moved, canvas: box.querySelector("canvas") });
    this.tiles = Object.entries(PLANES).map(([name, axes]) => this.newTile(name, axes));
    const keys = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [1, -1], ArrowDown: [1, 1], PageUp: [2, 1], PageDown: [2, -1] };
    box.addEventListener("keydown", (event) => {
      const [direction, step] = keys[event.key] ?? [];
      if (!step || event.altKey || event.metaKey) return; // Those are Back and Forward.
      const axis = (PLANES[this.plane] ?? PLANES.axial)[direction];
      this.stepped(event, axis, direction === 1 && axis === 2 ? -step : step);
    });
  }

  async open() {
    this.view = new niivue.Niivue({
      isRadiologicalConvention: true, isNearestInterpolation: true, dragAndDropEnabled: false, sagittalNoseLeft: true,
      multiplanarShowRender: niivue.SHOW_RENDER.NEVER, crosshairWidth: 0, fontColor: [1, 1, 1, 1], showAllOrientationMarkers: true,
      multiplanarPadPixels: 8, logLevel: "error", viewModeHotKey: "", clipPlaneHotKey: "", loadingText: "",
    });
    await this.view.attachToCanvas(this.canvas, false);
    this.canvas.removeAttribute("tabindex");
    new ResizeObserver(() => this.voxel && this.draw(this.plane, this.voxel)).observe(this.box);
    return this;
  }

  newTile(name, [across, down, through]) {
    const tile = Object.assign(document.createElement("div"), { className: `tile ${name}`, innerHTML: "<i></i>".repeat(4), hidden: true });
    const point = (event) => {
      const { left, top, width, height } = tile.getBoundingClientRect(), voxel = [...this.voxel];
      voxel[across] = this.shape[across] * (event.clientX - left) / width;
      voxel[down] = this.shape[down] * onScreen(down, (event.clientY - top) / height);
      this.moved(clamped(this.shape, voxel));
    };
    // A finger that comes down may be about to scroll the page.
    tile.addEventListener("pointerdown", (event) => event.pointerType === "touch" || event.button || point(event));
    tile.addEventListener("pointerup", (event) => event.pointerType === "touch" && point(event));
    tile.addEventListener("pointermove", (event) => event.pointerType !== "touch" && event.buttons === 1 && point(event));
    tile.addEventListener("wheel", (event) => event.ctrlKey || !event.deltaY || this.shape[through] === 1 || this.stepped(event, through, -Math.sign(event.deltaY)), { passive: false });
    return this.box.appendChild(tile);
  }

  stepped(event, axis, step) {
    event.preventDefault();
    this.voxel = clamped(this.shape, this.voxel.map((index, each) => index + (each === axis ? step : 0)));
    this.moved(this.voxel);
  }

  // An empty volume of colours, on the grid of a NIfTI file of bytes.
  static async blank(file) {
    const colours = new Uint8Array(HEADER_BYTES + 4 * (file.length - HEADER_BYTES));
    colours.set(file.subarray(0, HEADER_BYTES));
    new Int16Array(colours.buffer, DATATYPE_AT, 2).set([RGBA, 32]);
    return niivue.NVImage.loadFromUrl({ url: colours.buffer, name: "volume.nii" });
  }

  hold(volume, shape) {
    while (this.view.volumes.length) this.view.removeVolume(this.view.volumes[0]);
    this.view.addVolume(volume);
    this.shape = shape;
  }

  // The colours are mixed here, since NiiVue's tables blend neighbouring labels.
  paint(scan, values, colourOf) {
    const mixed = mixedColours(colourOf);
    const { img } = this.view.volumes[0], table = new Uint32Array(mixed.buffer), voxels = new Uint32Array(img.buffer, img.byteOffset, scan.length);
    for (let at = 0; at < scan.length; at++) voxels[at] = table[256 * values[at] + scan[at]];
    this.view.updateGLVolume();
  }

  draw(plane, voxel) {
    const { view, box, shape } = Object.assign(this, { plane, voxel });
    if (!box.clientWidth) return;
    view.opts.sliceType = plane in PLANES ? Object.keys(PLANES).indexOf(plane) : niivue.SLICE_TYPE.MULTIPLANAR;
    view.opts.multiplanarLayout = niivue.MULTIPLANAR_TYPE[box.clientWidth < 1.6 * box.clientHeight ? "GRID" : "ROW"];
    // NiiVue counts voxels in RAS order.
    view.scene.crosshairPos = view.vox2frac([shape[0] - 1 - voxel[0], shape[1] - 1 - voxel[1], voxel[2]]);
    view.resizeListener();
    box.style.setProperty("--drawn-as", `${this.canvas.width} / ${this.canvas.height}`);
    Object.values(PLANES).forEach(([across, down], type) => {
      const tile = this.tiles[type], drawn = view.screenSlices.find((each) => each.axCorSag === type);
      if ((tile.hidden = !drawn)) return;
      // The slice lies in the middle of its area, which is the whole canvas for a single plane.
      const area = drawn.leftTopWidthHeight, mm = [across, down].map((axis) => shape[axis] * view.volumes[0].pixDims[1 + axis]);
      const zoom = Math.min(Math.abs(area[2]) / mm[0], area[3] / mm[1]);
      const [[left, width], [top, height]] = [this.canvas.width, this.canvas.height].map((whole, at) => (
        [area[at] + (area[2 + at] - zoom * mm[at]) / 2, zoom * mm[at]].map((pixels) => 100 * pixels / whole)));
      const [x, y] = [across, down].map((axis) => 100 * onScreen(axis, (voxel[axis] + 0.5) / shape[axis]));
      tile.style.cssText = `left: ${left}%; top: ${top}%; width: ${width}%; height: ${height}%; --x: ${x}%; --y: ${y}%`;
    });
  }
}
