"""Names by their numbers, with what has been worked out from each."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from stream_svc.model.columns import UNKNOWN, Rows

_NOT_ASKED = UNKNOWN - 1


class NameTable:
    """Its owner may append names. To change one, it makes a new table."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._answers: dict[Hashable, Rows] = {}

    def look_up(self, numbers: Rows, question: Hashable, answer: Callable[[str], int]) -> Rows:
        """The answer for each number, or UNKNOWN for one outside the table.

        `answer` gives UNKNOWN or more. It is called once for each name in use, and kept under `question`.
        """
        # The first and the last place stand for all numbers below and above.
        known, size = self._answers.get(question), len(self.names) + 2
        if known is None or len(known) < size:
            grown = np.full(size, _NOT_ASKED, np.int32)
            if known is not None:
                grown[: len(known) - 1] = known[:-1]
            grown[0] = grown[-1] = UNKNOWN
            known = self._answers[question] = grown
        places = numbers.astype(np.intp)
        places += 1
        found: Rows = known.take(places, mode="clip")
        if len(new := places[found == _NOT_ASKED]):
            for place in np.bincount(new).nonzero()[0].tolist():
                known[place] = answer(self.names[place - 1])
            found = known.take(places, mode="clip")
        return found
