// One picture of a photograph, with the methods of `Planes`. WebGL's volumes end at 2,048 pixels a side.
class Photo extends Planes {
  async open() {
    this.canvas.className = "photo";
    this.tiles[0].prepend(this.canvas);
    new ResizeObserver(() => this.voxel && this.draw(this.plane, this.voxel)).observe(this.box);
    return this;
  }

  static async blank() {}

  hold(_, shape) {
    [this.canvas.width, this.canvas.height] = this.shape = shape;
  }

  // A grey scan has one plane of bytes, and a coloured one three.
  paint(scan, values, colourOf) {
    const mixed = mixedColours(colourOf), count = values.length, picture = new ImageData(this.canvas.width, this.canvas.height);
    const pixels = picture.data.fill(255), plane = scan.length > count ? count : 0;
    for (let part = 0; part < 3; part++) {
      for (let at = 0; at < count; at++) pixels[4 * at + part] = mixed[4 * (256 * values[at] + scan[part * plane + at]) + part];
    }
    this.canvas.getContext("2d").putImageData(picture, 0, 0);
  }

  draw(plane, voxel) {
    const { box, shape, tiles: [tile] } = Object.assign(this, { plane, voxel }), room = [box.clientWidth, box.clientHeight];
    const zoom = Math.min(room[0] / shape[0], room[1] / shape[1]), [width, height] = room.map((whole, axis) => 100 * zoom * shape[axis] / whole);
    const [x, y] = [0, 1].map((axis) => 100 * (voxel[axis] + 0.5) / shape[axis]);
    box.style.setProperty("--drawn-as", room.join(" / "));
    // A picture that is made smaller is smoothed, or thin lines would fall between the screen's pixels.
    this.canvas.style.imageRendering = zoom > 2 ? "pixelated" : "auto";
    tile.hidden = false;
    tile.style.cssText = `left: ${50 - width / 2}%; top: ${50 - height / 2}%; width: ${width}%; height: ${height}%; --x: ${x}%; --y: ${y}%`;
  }
}
