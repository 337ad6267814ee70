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

// Host names differ in a few characters: `a100-rack3-07.example.org` may become `…07…`.
function withoutCommonEnds(names) {
  const words = names.map((name) => name.split(/(?<=[-._])|(?=[-._])/));
  const common = (at) => {
    const isCommon = (index) =>
      words.every((each) => each.length > index + 1 && at(each, index) === at(words[0], index));
    return words[0].findIndex((_, index) => !isCommon(index));
  };
  const [head, tail] = [common((each, index) => each[index]), common((each, index) => each.at(-1 - index))];
  const middle = (each) => each.slice(head, Math.max(each.length - tail, head + 1)).join("");
  return words.map((each) => `${head ? "…" : ""}${middle(each)}${tail ? "…" : ""}`);
}

function gridOf(report, level, ranks) {
  const { layout, ranks: table } = report;
  if (level === BY_NODE) {
    const nodeOf = new Map(table.rank.map((rank, row) => [rank, table.node[row]]));
    const name = (rank) => nodeOf.get(rank) ?? "unknown node";
    const names = [...new Set(ranks.map(name))];
    const columns = new Map(names.map((each, column) => [each, column]));
    const line = lineGrid(
      names.length,
      (rank) => columns.get(name(rank)),
      name,
      (column) => names[column],
    );
    return { ...line, spellings: [names, withoutCommonEnds(names)] };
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

// By stage, how much longer it takes than the others.
export function slowStages({ findings }) {
  const found = findings.filter((finding) => finding.kind === "slow_stage");
  return new Map(found.map((finding) => [finding.stage, finding.evidence.excess ?? 0]));
}

// A value for each row of the table. A slow stage's ranks are alike, so their slowdown takes in the stage's.
export function valuesOf(report, metric) {
  const [{ ranks }, stages] = [report, slowStages(report)];
  const withStage = (value, row) =>
    stages.has(ranks.stage[row]) ? (value ?? 1) * (1 + stages.get(ranks.stage[row])) : value;
  return metric === "slowdown" ? ranks.slowdown.map(withStage) : ranks[metric];
}

// A cell shows its `highest` member, since a mean would hide one slow rank among hundreds. Its `culprit` may
// be another, with a value of its own, or one that sent no data at all.
export function fold(report, level, metric) {
  const [table, values, stages] = [report.ranks, valuesOf(report, metric), slowStages(report)];
  const rows = new Map(table.rank.map((rank, row) => [rank, row]));
  const blamed = (confidence) =>
    report.findings
      .filter((finding) => finding.confidence === confidence)
      .flatMap((finding) => finding.culprits.map((each) => [each.rank, confidence]));
  const culprits = new Map([...blamed("low"), ...blamed("high")]);
  const ranks = [...new Set([...table.rank, ...culprits.keys()])].sort((a, b) => a - b);
  const grid = gridOf(report, level, ranks);
  const valueOf = (rank) => values[rows.get(rank)] ?? null;
  const inSlowStage = (rank) => stages.has(table.stage[rows.get(rank)]);
  const isSilent = (rank) => table.state[rows.get(rank)] === "silent";
  const higher = (known, rank) =>
    known === undefined || (valueOf(rank) ?? -Infinity) > (valueOf(known) ?? -Infinity) ? rank : known;

  const [cells, cellOf] = [new Map(), new Map()];
  for (const rank of ranks) {
    const [column, row] = grid.locate(rank);
    const index = row * grid.columns + column;
    const cell = cells.get(index) ?? { column, row, size: 0, silent: 0, inSlowStage: true };
    cell.highest = higher(cell.highest, rank);
    cell.value = valueOf(cell.highest);
    if (culprits.has(rank)) cell.culprit = higher(cell.culprit, rank);
    cell.size += 1;
    cell.silent += isSilent(rank);
    cell.inSlowStage &&= inSlowStage(rank);
    cells.set(index, cell);
    cellOf.set(rank, cell);
  }

  // Each value stands beside the rank that it is of.
  const describe = (cell, chosenRank, shown) => {
    const one = (rank) => {
      const where = format.place({ node: table.node[rows.get(rank)], device: table.device[rows.get(rank)] });
      const blame = { high: "culprit", low: "suspect" }[culprits.get(rank)];
      const remarks = [
        shown(valueOf(rank)),
        blame,
        inSlowStage(rank) && "slow stage",
        isSilent(rank) && "silent",
      ];
      return `rank ${rank}${where && ` (${where})`}: ${remarks.filter(Boolean).join(", ")}`;
    };
    const members = new Set(
      [cell.highest, cell.culprit, chosenRank].filter((rank) => cellOf.get(rank) === cell),
    );
    const told = [...members].map(one).join("; ");
    const silent = cell.size > 1 && cell.silent ? `; ${cell.silent} silent` : "";
    const name = grid.name(cell.highest);
    return `${name && `${name}: `}${cell.size > 1 ? `highest of ${cell.size} is ` : ""}${told}${silent}`;
  };
  return { ...grid, cells, cellOf, describe, isFolded: level !== LEVELS[0] };
}
