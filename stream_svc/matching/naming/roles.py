"""What part a task plays: the flags of the column `role`, and the values of `tier`."""

import numpy as np

LASTING = np.uint8(1)  # of a graph: it runs again at every replay
PARENT = np.uint8(2)  # an FFTS+ launch, whose sub-tasks do the work
MASTER = np.uint8(4)  # on the master stream of its collective
OPENS = np.uint8(8)  # the first master task of its collective
CLOSES = np.uint8(16)  # the last
BY_AICPU = np.uint8(32)  # of a collective whose real work an AICPU kernel dispatches

# A run of a collective is timed by its master tasks, if it has any: others begin early, or only enclose them.
OTHER_TIER, MASTER_TIER = np.arange(2, dtype=np.uint8)
