"""The assemble check on one tensor of 16,384 pieces, against its target of 200 ms.

Each figure is the least CPU time of three runs. `check` starts from the parsed graph, as the compiler's own
test does; `with JSON` also parses the dump. The baseline is the compiler's quadratic rule, each box against
all earlier ones, with NumPy doing the inner loop; it runs once, on the first shape.
"""

import itertools
import json
import time

import numpy as np

from stream_svc.formats.kernels.pypto import read_graph
from stream_svc.kernels.assemble import check_function
from stream_svc.simulator.kernels import assemble_graph

PIECES = 16_384
TARGET_MS = 200
ROW = [[0, index] for index in range(PIECES)]
# name: shape of a piece, offsets, whether the graph passes
SHAPES = {
    "one row": ([1, 1], ROW, True),
    "grid of four axes": ([1] * 4, list(map(list, itertools.product(*map(range, (8, 8, 16, 16))))), True),
    "brick wall": ([2, 1], [[2 * x + y % 2, y] for x in range(128) for y in range(128)], True),
    "last piece overlaps": ([1, 1], [*ROW[:-1], [0, 0]], False),
    "all overlap": ([1, 1], [[0, 0]] * PIECES, False),
}


def cpu_ms(work, *arguments, runs=3):
    times = []
    for _ in range(runs):
        start = time.process_time()
        work(*arguments)
        times.append(1000 * (time.process_time() - start))
    return min(times)


def compare_all(shape, offsets):
    starts = np.array(offsets)
    ends = starts + shape - 1
    for row in range(len(starts)):
        assert not ((ends[:row] >= starts[row]) & (starts[:row] <= ends[row])).all(axis=1).any()


def check_dump(dump):
    return check_function(*read_graph(dump)[0])


def main():
    for name, (shape, offsets, passes) in SHAPES.items():
        dump = json.dumps(assemble_graph(shape, offsets)).encode()
        assert check_dump(dump).verdict.ok == passes
        check_ms = cpu_ms(check_function, *read_graph(dump)[0])
        result = "met" if check_ms < TARGET_MS else "MISSED"
        print(
            f"{name:20} check {check_ms:5.0f} ms (target {TARGET_MS} ms: {result}), "
            f"with JSON {cpu_ms(check_dump, dump):5.0f} ms"
        )
    print(f"baseline, one row, every pair compared: {cpu_ms(compare_all, [1, 1], ROW, runs=1):.0f} ms")


if __name__ == "__main__":
    main()
