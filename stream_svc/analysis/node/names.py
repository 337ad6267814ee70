"""A job's operator names and algorithms, numbered once for all of its recordings."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from stream_svc.model.columns import UNKNOWN, Rows, Strings
from stream_svc.model.name_table import NameTable
from stream_svc.model.summary import STEPS, operator_key
from stream_svc.model.text import clipped

# The wire numbers them in 16 bits; further ones go unnamed.
MAX_NAMES = 16_384


class Names:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.strings = Strings(values)

    def take(self, column: Rows, strings: Sequence[str]) -> Rows:
        """From an activity's numbers to the job's."""
        return renumbered(column, lambda number: self._number(strings[number]))

    def of_kernels(self, column: Rows, table: NameTable) -> Rows:
        return table.look_up(column, self, self._number)

    def keyed(self, steps: Rows) -> Rows:
        """A copy for the wire, where an operator goes by its key and not by its number plus 1."""
        steps, names = STEPS.copy(steps), self.strings.values
        numbers = steps["operator_keys"].astype(np.int32).ravel() - 1
        keys = renumbered(numbers, lambda number: operator_key(names[number]))
        steps["operator_keys"] = np.maximum(keys, 0).reshape(steps["operator_keys"].shape)
        return steps

    def _number(self, name: str) -> int:
        name = name if name in self.strings else clipped(name)
        has_room = len(self.strings.values) < MAX_NAMES
        return self.strings.number(name) if has_room or name in self.strings else UNKNOWN


def renumbered(column: Rows, new_number: Callable[[int], int]) -> Rows:
    """`new_number` is asked once for each number in use. UNKNOWN stays."""
    shifted = column.astype(np.intp) + 1
    uses = np.bincount(shifted, minlength=1)
    numbers = np.full(len(uses), UNKNOWN, column.dtype)
    for number in uses[1:].nonzero()[0].tolist():
        numbers[number + 1] = new_number(number)
    return numbers.take(shifted)
