// Draws folded cells on a canvas. Columns that do not fit the width continue in a band below.

const LARGEST_CELL = 64;
const SMALLEST_CELL = 3;
const TALLEST_CELL = 46;
const WANTED_HEIGHT = 480;
// Browsers refuse a larger canvas.
const MAX_CANVAS_PIXELS = 16_000;
const MARGIN = 10;
const BAND_HEAD = 18;
const SHADES = 7;

function arrange(grid, width, size) {
  const left = grid.rowName(0) ? 44 : MARGIN;
  const gap = grid.block > 1 ? Math.min(Math.ceil(size / 4), 8) : 0;
  const room = width - left - MARGIN + gap;
  const blocks = Math.floor(room / (grid.block * size + gap));
  const perBand = blocks ? blocks * grid.block : Math.max(Math.floor((room - gap) / size), 1);
  const tall = Math.min(size, TALLEST_CELL);
  const bandHeight = BAND_HEAD + grid.rows * tall + 2;
  const bands = Math.ceil(grid.columns / perBand);
  const xOf = (offset) => left + offset * size + Math.floor(offset / grid.block) * gap;
  const corner = (column, row) => [
    xOf(column % perBand),
    Math.floor(column / perBand) * bandHeight + BAND_HEAD + row * tall,
  ];
  return { size, tall, left, perBand, bands, corner, height: bands * bandHeight + MARGIN };
}

// One band is the easiest to read, so cells shrink for it as long as their text fits.
function bestArrangement(grid, width) {
  const sizes = Array.from({ length: LARGEST_CELL - SMALLEST_CELL + 1 }, (_, index) => LARGEST_CELL - index);
  const all = sizes.map((size) => arrange(grid, width, size));
  const fitting = all.filter((each) => each.height <= WANTED_HEIGHT);
  const roomy = fitting.filter((each) => each.size >= 38);
  return roomy.find((each) => each.bands === roomy.at(-1).bands) ?? fitting[0] ?? all.at(-1);
}

export class HeatMap {
  constructor(canvas, readout) {
    Object.assign(this, { canvas, readout, pen: canvas.getContext("2d") });
    canvas.onpointermove = (event) => this.tell(this.cellAt(event));
    canvas.onpointerleave = () => this.tell(null);
    canvas.onclick = (event) => this.pick(this.cellAt(event));
    canvas.onkeydown = (event) => this.move(event);
  }

  // `view` is {grid, scale: {low, high, format}, rank, onPick}.
  draw(view) {
    const width = this.canvas.clientWidth;
    const shape = bestArrangement(view.grid, width);
    const style = getComputedStyle(this.canvas);
    const colours = new Map();
    this.colour = (name) =>
      colours.get(name) ?? colours.set(name, style.getPropertyValue(`--${name}`)).get(name);
    Object.assign(this, view, { shape, fill: null, fontFamily: style.fontFamily });
    const density = Math.min(devicePixelRatio, MAX_CANVAS_PIXELS / shape.height);
    this.canvas.width = width * density;
    this.canvas.height = shape.height * density;
    this.pen.scale(density, density);
    this.pen.textBaseline = "middle";

    this.drawLabels(width);
    if (shape.size > 12) this.drawUnseen();
    const cells = [...this.grid.cells.values()];
    cells.forEach((cell) => this.drawCell(cell));
    cells.filter((cell) => cell.culprit).forEach((cell) => this.outline(cell, "bad", 3, []));
    const [column, row] = this.rank === undefined ? [] : this.grid.locate(this.rank);
    this.selected = this.grid.cells.get(row * this.grid.columns + column);
    if (this.selected && !this.selected.culprit) this.outline(this.selected, "text", 2, [4, 2]);
    this.tell(
      this.pointed && this.grid.cells.get(this.pointed.row * this.grid.columns + this.pointed.column),
    );
  }

  write(text, x, y, { colour = "muted", font = "11px", align = "left" } = {}) {
    Object.assign(this.pen, {
      fillStyle: this.colour(colour),
      font: `${font} ${this.fontFamily}`,
      textAlign: align,
    });
    this.pen.fillText(text, x, y);
    this.fill = null;
  }

  drawLabels(width) {
    const { grid, shape, pen } = this;
    let freeFrom = 0;
    for (let column = 0; column < grid.columns; column += 1) {
      const [x, y] = shape.corner(column, 0);
      if (column % shape.perBand === 0) {
        freeFrom = 0;
        for (let row = 0; row < grid.rows; row += Math.ceil(13 / shape.tall)) {
          this.write(grid.rowName(row), 0, y + (row + 0.5) * shape.tall);
        }
      }
      if (column % grid.block || x < freeFrom || (freeFrom && x > width - 48)) continue;
      const name = grid.blockName(column / grid.block);
      this.write(name, x, y - 8);
      freeFrom = x + pen.measureText(name).width + (shape.size > 30 ? 6 : 28);
    }
  }

  // The places of ranks that gave no data.
  drawUnseen() {
    const { grid, shape, pen } = this;
    pen.strokeStyle = this.colour("line");
    for (let index = 0; index < grid.rows * grid.columns; index += 1) {
      if (grid.cells.has(index)) continue;
      const [x, y] = shape.corner(index % grid.columns, Math.floor(index / grid.columns));
      pen.strokeRect(x + 0.5, y + 0.5, shape.size - 3, shape.tall - 3);
    }
  }

  drawCell(cell) {
    const { pen, scale, shape } = this;
    const [x, y] = shape.corner(cell.column, cell.row);
    const seam = shape.size > 20 ? 2 : shape.size > 4 ? 1 : 0;
    const [width, height] = [shape.size - seam, shape.tall - seam];
    const share = (cell.value - scale.low) / (scale.high - scale.low);
    const shade = cell.value === null ? 0 : Math.max(Math.min(Math.floor(share * SHADES), SHADES - 1), 0);
    const fill = this.colour(cell.value === null ? "page" : `heat${shade}`);
    if (fill !== this.fill) pen.fillStyle = this.fill = fill; // parsing a colour costs more than a small cell
    pen.fillRect(x, y, width, height);
    if (cell.silent || cell.value === null) {
      Object.assign(pen, { strokeStyle: this.colour("muted"), lineWidth: 1 });
      pen.stroke(new Path2D(`M${x} ${y + height}l${width} ${-height}`));
    }
    if (shape.size < 38) return;
    const look = { colour: shade > 3 ? "on-heat" : "text", align: "center" };
    const lines = this.grid.isFolded ? 1 : 2;
    if (lines === 2) this.write(cell.rank, x + width / 2, y + height / 2 - 8, { ...look, font: "600 12px" });
    this.write(scale.format(cell.value), x + width / 2, y + height / 2 + (lines - 1) * 8, look);
  }

  // Never smaller than the eye can find among thousands of cells.
  outline(cell, colour, lineWidth, dashes) {
    const { pen, shape } = this;
    const [x, y] = shape.corner(cell.column, cell.row);
    const grow = Math.max((16 - shape.size) / 2, 0);
    Object.assign(pen, { strokeStyle: this.colour(colour), lineWidth });
    pen.setLineDash(dashes);
    pen.strokeRect(x - 1 - grow, y - 1 - grow, shape.size + 2 * grow, shape.tall + 2 * grow);
  }

  // The cell under the pointer, or a culprit whose enlarged frame is.
  cellAt({ offsetX, offsetY }) {
    const { size, tall, corner } = this.shape;
    const holds = (cell, slack) => {
      const [x, y] = corner(cell.column, cell.row);
      return (
        Math.abs(offsetX - x - size / 2) <= size / 2 + slack &&
        Math.abs(offsetY - y - tall / 2) <= tall / 2 + slack
      );
    };
    const cells = [...this.grid.cells.values()];
    const near = cells.find((cell) => cell.culprit && holds(cell, size < 8 ? 3 : 0));
    return near ?? cells.find((cell) => holds(cell, 0));
  }

  tell(pointed) {
    this.pointed = pointed;
    const cell = pointed ?? this.selected;
    const remarks = [this.scale.format(cell?.value), cell?.culprit && "culprit", cell?.silent && "silent"];
    const text = cell ? `${this.grid.describe(cell)}: ${remarks.filter(Boolean).join(", ")}` : "";
    if (this.readout.textContent !== text) this.readout.textContent = text;
  }

  pick(cell) {
    if (cell) this.onPick(cell.rank);
  }

  move(event) {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    const { cells, columns, rows } = this.grid;
    let { column, row } = this.selected ?? cells.values().next().value;
    do [column, row] = [column + step[0], row + step[1]];
    while (column >= 0 && column < columns && row >= 0 && row < rows && !cells.has(row * columns + column));
    if (column >= 0 && column < columns) this.pick(cells.get(row * columns + column));
  }
}
