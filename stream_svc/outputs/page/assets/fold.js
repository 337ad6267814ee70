// Folds a report's ranks into the cells of the heat map, and gives each cell its place.

import * as format from "format";

// From the finest to the coarsest: the axis that names a level, and the axes that it keeps.
const LEVELS = [
  { key: "tp", label: "Ranks", kept: ["dp", "pp", "cp", "tp"] },
  { key: "cp", label: "TP groups", kept: ["dp", "pp", "cp"] },
  { key: "pp", label: "Stages", kept: ["dp", "pp"] },
  { key: "dp", label: "Replicas", kept: ["dp"] },
];
const BY_NODE = { key: "node", label: "Nodes" };

// A level that would look like the one before it is left out.
export function levelsOf({ layout, ranks }) {
  const differs = (_, index) => index === 0 || layout?.[LEVELS[index - 1].key] > 1;
  return [...LEVELS.filter(differs), ...(new Set(ranks.node).size > 1 ? [BY_NODE] : [])];
}

function coordinates(layout, rank) {
  const named = layout.order.split("-");
  const outer = named.indexOf("pp") < named.indexOf("dp") ? ["pp", "dp"] : ["dp", "pp"];
  const at = {};
  for (const axis of ["tp", "cp", ...outer]) {
    at[axis] = rank % layout[axis];
    rank = Math.floor(rank / layout[axis]);
  }
  return at;
}

export function positionOf(layout, rank, axes = LEVELS[0].kept) {
  const at = coordinates(layout, rank);
  return axes
    .filter((axis) => layout[axis] > 1)
    .map((axis) => `${axis} ${at[axis]}`)
    .join(" · ");
}

// Gives {columns, rows, block, rowName, blockName, locate, name}. A block is columns that belong together.
function layoutGrid(layout, level) {
  const size = (axis) => (level.kept.includes(axis) ? layout[axis] : 1);
  const block = size("cp") * size("tp");
  return {
    block,
    columns: layout.dp * block,
    rows: size("pp"),
    rowName: (row) => (size("pp") > 1 ? `pp ${row}` : ""),
    blockName: (index) => `dp ${index}`,
    name: (rank) => positionOf(layout, rank, level.kept),
    locate(rank) {
      const at = coordinates(layout, rank);
      const kept = (axis) => at[axis] % size(axis);
      return [at.dp * block + kept("cp") * size("tp") + kept("tp"), kept("pp")];
    },
  };
}

function lineGrid(columns, columnOf, name, blockName) {
  return {
    block: 1,
    columns,
    rows: 1,
    rowName: () => "",
    blockName,
    name,
    locate: (rank) => [columnOf(rank), 0],
  };
}

function gridOf(report, level, ranks) {
  const { layout, ranks: table } = report;
  if (level === BY_NODE) {
    const nodeOf = new Map(table.rank.map((rank, row) => [rank, table.node[row]]));
    const name = (rank) => nodeOf.get(rank) ?? "unknown node";
    const names = [...new Set(ranks.map(name))];
    const columns = new Map(names.map((each, column) => [each, column]));
    return lineGrid(
      names.length,
      (rank) => columns.get(name(rank)),
      name,
      (column) => names[column],
    );
  }
  if (layout && ranks.at(-1) < layout.tp * layout.cp * layout.dp * layout.pp)
    return layoutGrid(layout, level);
  const columns = new Map(ranks.map((rank, column) => [rank, column]));
  return lineGrid(
    ranks.length,
    (rank) => columns.get(rank),
    () => "",
    (column) => `rank ${ranks[column]}`,
  );
}

// A culprit may have sent no data at all, and still gets its cell.
// A cell stands for its worst member, since a mean would hide one slow rank among hundreds.
export function fold(report, level, metric) {
  const table = report.ranks;
  const rows = new Map(table.rank.map((rank, row) => [rank, row]));
  const culprits = new Set(report.findings.flatMap((finding) => finding.culprits.map((each) => each.rank)));
  const ranks = [...new Set([...table.rank, ...culprits])].sort((a, b) => a - b);
  const grid = gridOf(report, level, ranks);
  const cells = new Map();
  for (const rank of ranks) {
    const [column, row] = grid.locate(rank);
    const index = row * grid.columns + column;
    const value = table[metric][rows.get(rank)] ?? null;
    const cell = cells.get(index) ?? { column, row, rank, value, size: 0, culprit: false, silent: false };
    const isWorse = value !== null && (cell.value === null || value > cell.value);
    const isCulprit = culprits.has(rank);
    if (isCulprit === cell.culprit ? isWorse : isCulprit) cell.rank = rank;
    if (isWorse) cell.value = value;
    cell.size += 1;
    cell.culprit ||= isCulprit;
    cell.silent ||= table.state[rows.get(rank)] === "silent";
    cells.set(index, cell);
  }
  const describe = (cell) => {
    const row = rows.get(cell.rank);
    const where = format.place({ node: table.node[row], device: table.device[row] });
    const who = `rank ${cell.rank}${where && ` (${where})`}`;
    return [grid.name(cell.rank), cell.size > 1 ? `worst of ${cell.size} is ${who}` : who]
      .filter(Boolean)
      .join(": ");
  };
  return { ...grid, cells, describe, isFolded: level !== LEVELS[0] };
}
