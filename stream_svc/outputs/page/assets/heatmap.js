// Draws folded cells on a canvas. Columns that do not fit the width continue in a band below.

const LARGEST_CELL = 64;
const SMALLEST_CELL = 3;
const TALLEST_CELL = 46;
const WANTED_HEIGHT = 480;
// Browsers refuse a larger canvas.
const MAX_CANVAS_PIXELS = 16_000;
const MARGIN = 10;
const BAND_HEAD = 20;
const SHADES = 7;

const hasCulprit = (cell) => cell.culprit !== undefined;

function arrange(grid, width, size) {
  const left = grid.rowName(0) ? 44 : MARGIN;
  const gap = grid.block > 1 ? Math.min(Math.ceil(size / 4), 8) : 0;
  const room = width - left - MARGIN + gap;
  const blocks = Math.floor(room / (grid.block * size + gap));
  const perBand = blocks > 0 ? blocks * grid.block : Math.max(Math.floor((room - gap) / size), 1);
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
// Cells with names, those of nodes, are as wide as the first spelling for which there is room.
function bestArrangement(grid, width, measure) {
  for (const names of grid.spellings ?? []) {
    const size = names.reduce((widest, name) => Math.max(widest, Math.ceil(measure(name)) + 12), 48);
    const shape = arrange(grid, width, size);
    if (size <= width - 2 * MARGIN && shape.height <= WANTED_HEIGHT) return { ...shape, names };
  }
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
    const style = getComputedStyle(this.canvas);
    this.fontFamily = style.fontFamily;
    const shape = bestArrangement(view.grid, width, (text) => this.measure(text));
    const colours = new Map();
    this.colour = (name) =>
      colours.get(name) ?? colours.set(name, style.getPropertyValue(`--${name}`)).get(name);
    Object.assign(this, view, { shape, fill: null });
    const density = Math.min(devicePixelRatio, MAX_CANVAS_PIXELS / shape.height);
    this.canvas.width = width * density;
    this.canvas.height = shape.height * density;
    this.pen.scale(density, density);
    this.pen.textBaseline = "middle";

    const cells = [...this.grid.cells.values()];
    const culprits = cells.filter(hasCulprit);
    this.drawRowNames();
    this.drawBlockNames(width, culprits);
    if (shape.size > 12) this.drawUnseen();
    cells.forEach((cell) => this.drawCell(cell));
    this.drawSlowStages(cells);
    culprits.forEach((cell) => this.outline(cell, "bad", 3, []));
    this.selected = this.grid.cellOf.get(this.rank);
    if (this.selected && !hasCulprit(this.selected)) this.outline(this.selected, "text", 2, [4, 2]);
    this.tell(
      this.pointed && this.grid.cells.get(this.pointed.row * this.grid.columns + this.pointed.column),
    );
  }

  measure(text) {
    this.pen.font = `11px ${this.fontFamily}`;
    return this.pen.measureText(text).width;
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

  drawRowNames() {
    const { grid, shape } = this;
    for (let column = 0; column < grid.columns; column += shape.perBand) {
      const [, y] = shape.corner(column, 0);
      for (let row = 0; row < grid.rows; row += Math.ceil(13 / shape.tall)) {
        this.write(grid.rowName(row), 0, y + (row + 0.5) * shape.tall);
      }
    }
  }

  // A name that is wider than its block stands over others too. So culprits' blocks are named first, no other
  // name may stand over them, and a tick shows where each belongs. Other nodes then go without a name.
  drawBlockNames(width, culprits) {
    const { grid, shape, pen } = this;
    const blockWidth = grid.block * shape.size;
    const taken = [];
    const name = (column, colour) => {
      const first = Math.max(column - (column % grid.block), column - (column % shape.perBand));
      const text = shape.names?.[first] ?? grid.blockName(Math.floor(first / grid.block));
      const [[x, y], length] = [shape.corner(first, 0), this.measure(text)];
      const [fits, isCulprit] = [length + 4 <= blockWidth, colour === "bad"];
      const left = isCulprit ? Math.max(Math.min(x, width - length - 4), 0) : x;
      const right = Math.max(x + blockWidth, left + length + (fits ? 0 : 24));
      const isFree = taken.every((each) => each.y !== y || each.right <= left || each.left >= right);
      if (isCulprit) taken.push({ y, left: isFree ? left : x, right: isFree ? right : x + blockWidth });
      if (!isFree || (!isCulprit && (x + length > width || (!fits && grid.spellings)))) return;
      if (!isCulprit) taken.push({ y, left, right });
      this.write(text, left + (fits ? 0 : 3), y - 10, { colour });
      if (!fits) pen.fillRect(x, y - (left < x ? 4 : 14), 1, left < x ? 4 : 14);
    };
    culprits.forEach((cell) => name(cell.column, "bad"));
    for (let column = 0; column < grid.columns; column += grid.block) name(column, "muted");
  }

  // One frame for each run of cells in a row.
  drawSlowStages(cells) {
    const { grid, shape, pen } = this;
    const isIn = (cell, step) => grid.cells.get(cell.row * grid.columns + cell.column + step)?.inSlowStage;
    Object.assign(pen, { strokeStyle: this.colour("link"), lineWidth: 3 });
    for (const cell of cells) {
      if (!cell.inSlowStage || (cell.column % shape.perBand && isIn(cell, -1))) continue;
      let run = 1;
      while ((cell.column + run) % shape.perBand && cell.column + run < grid.columns && isIn(cell, run))
        run += 1;
      const [[x, y], [lastX]] = [0, run - 1].map((step) => shape.corner(cell.column + step, cell.row));
      pen.strokeRect(x - 3, y - 2, lastX - x + shape.size + 4, shape.tall + 2);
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
    if (lines === 2)
      this.write(cell.highest, x + width / 2, y + height / 2 - 8, { ...look, font: "600 12px" });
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
    const near = cells.find((cell) => hasCulprit(cell) && holds(cell, size < 8 ? 3 : 0));
    return near ?? cells.find((cell) => holds(cell, 0));
  }

  tell(pointed) {
    this.pointed = pointed;
    const cell = pointed ?? this.selected;
    const text = cell ? this.grid.describe(cell, this.rank, this.scale.format) : "";
    if (this.readout.textContent !== text) this.readout.textContent = text;
  }

  pick(cell) {
    if (cell) this.onPick(cell.culprit ?? cell.highest);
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
