// What the charts of times share: an axis from 0 to a round number of seconds.

import { h } from "dom";
import * as format from "format";

export const LEFT = 52;
const BOTTOM = 20;
// One long step, such as the first, must not flatten the others: the axis leaves out what is so many times the usual.
const HIGHEST_IN_USUAL = 4;

export const quantile = (values, share) =>
  [...values].sort((a, b) => a - b)[Math.ceil((values.length - 1) * share)];

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}

// `lines` are lists of known values, and `ends` the labels of the left and right end.
// A value that does not fit is left out of its line, and `beyond` gives the arrow that stands for it.
export function timeAxes({ width, height, top, lines, ends }) {
  const usual = Math.max(...lines.filter((values) => values.length).map((values) => quantile(values, 0.9)));
  const highest = Math.max(...lines.flat().filter((value) => !usual || value <= HIGHEST_IN_USUAL * usual));
  const [limit, floor] = [roundedUp(Math.max(highest, 1e-6) * 1.05), height - BOTTOM];
  const y = (value) => floor - ((floor - top) * Math.max(value, 0)) / limit;
  const rule = (value) => [
    h("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format.seconds(value)),
  ];
  const frame = [
    [0, limit / 2, limit].map(rule),
    h("text", { x: LEFT, y: height - 4 }, ends[0]),
    h("text", { x: width, y: height - 4, "text-anchor": "end" }, ends[1]),
  ];
  const fits = (value) => value !== null && value !== undefined && value <= limit;
  const beyond = (values, xOf) => {
    const most = values.indexOf(Math.max(...values));
    const arrow = (index, x = xOf(index)) => [
      h("path", { class: "beyond", d: `M${x} ${top}l4 8h-8z` }),
      index === most &&
        h(
          "text",
          { x, y: top + 20, "text-anchor": x > width / 2 ? "end" : "start" },
          format.seconds(values[index]),
        ),
    ];
    return values.map((value, index) => value > limit && arrow(index));
  };
  return { y, frame, fits, beyond };
}
