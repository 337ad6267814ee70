"""Rounds of chaos: a simulated job is written in pieces, something goes wrong, and the outcome must hold."""

import itertools
import json
import random
import resource
import shutil
import signal
import time

from stream_svc.simulator.cluster import DEFAULT_EPOCH_NS
from stream_svc.simulator.spec import Fault
from tests.support.cluster import NODES, await_outcome, simulate
from tests.support.needs import eventually

PIECES = 8
STEPS = 60
HOUR_NS = 3600 * 10**9


class Round:
    """`Round(cluster, seed).play(fault)` returns once the aggregator has the undisturbed outcome."""

    def __init__(self, cluster, seed, timeout_s=60):
        self.job = f"round-{seed}"
        self._cluster, self._seed, self._timeout_s = cluster, seed, timeout_s
        self._chance = chance = random.Random(seed)
        self._raw, self._moment = chance.random() < 0.5, chance.randint(2, PIECES - 2)
        self._node = chance.choice(NODES)
        self._sidecar = cluster.sidecars[NODES.index(self._node)]
        self._staged = cluster.folder / "staged" / self.job

    def play(self, fault):
        self._await(FAULTS[fault](self))
        shutil.rmtree(self._staged)

    def _await(self, expected):
        await_outcome(self._cluster.aggregator, self.job, expected, self._timeout_s)

    def _until(self, condition, what):
        return eventually(condition, what, self._timeout_s)

    def _simulate(self, name="first", **how):
        how = {"raw": self._raw, "slow_rank": self._chance.randrange(8)} | how
        return simulate(self._staged / name, seed=self._seed, **how)

    def _pieces(self, name="first"):
        """The pauses only vary where the windows fall. Nothing relies on their length."""
        for piece in self._cluster.feed(self._staged / name, self.job, PIECES, self._chance):
            time.sleep(self._chance.uniform(0, 2 * self._cluster.window_s))
            yield piece

    def _begin(self):
        """Writes the job up to the fault's moment. Gives its outcome, and the pieces that are left."""
        expected, pieces = self._simulate(), self._pieces()
        list(itertools.islice(pieces, self._moment))
        return expected, pieces

    def _records(self):
        """That the aggregator has of the chosen node."""
        nodes = self._cluster.aggregator.report(self.job)["nodes"]
        return sum(row["records"] for row in nodes if row["node"] == self._node)

    def _await_mishap(self, reason):
        def counted():
            metrics = self._cluster.aggregator.metrics()
            return metrics.total("mishaps_total", training_job=self.job, reason=reason)

        self._until(counted, f"the mishap {reason} to be counted")

    def _kill(self, victim, *, for_long=False):
        expected, rest = self._begin()
        victim.kill()
        list(rest if for_long else ())
        victim.start()
        list(rest)
        return expected

    def kill_sidecar(self):
        return self._kill(self._sidecar)

    def kill_broker(self):
        return self._kill(self._cluster.broker)

    def kill_aggregator(self):
        return self._kill(self._cluster.aggregator)

    def outage(self):
        return self._kill(self._cluster.broker, for_long=True)

    def full_disk(self):
        def failures():
            return self._sidecar.metrics().total("sidecar_state_write_failures_total")

        expected, rest = self._begin()
        before, pid = self._sidecar.ready() and failures(), self._sidecar.process.pid
        _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard))
        list(rest)
        self._until(lambda: failures() > before, "a write to fail")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
        return expected

    def clock(self):
        """A node's clock is set back an hour, or is an hour ahead for one step. Then a rank of it slows."""
        rank, step = 4 * NODES.index(self._node) + self._chance.randrange(4), self._chance.randint(5, 15)
        expected = self._simulate(raw=False, slow_rank=rank, onset=step + 5, steps=STEPS)
        is_leap = self._chance.random() < 0.5
        for path in (self._staged / "first" / self._node).glob("*.jsonl"):
            _disturb_clock(path, step, is_leap)
        list(self._pieces())
        self._await_mishap("clock_step")
        return expected

    def mount(self):
        """The source vanishes, with or without an empty folder in its place, until that has been seen."""
        expected, rest = self._begin()
        self._until(self._records, "the first records")
        source = self._cluster.folder / "live" / self._node
        away = source.rename(self._staged / "away")
        if self._chance.random() < 0.5:
            source.mkdir()
        self._await_mishap("source_away")
        away.rename(source)
        list(rest)
        return expected

    def restore(self):
        """The sidecar's state is put back from a copy that was made while the job ran."""
        expected, rest = self._begin()
        self._until(self._records, "the first records")
        state, copy = self._cluster.folder / self._node, self._staged / "state"
        self._sidecar.freeze()
        shutil.copytree(state, copy)
        self._sidecar.process.send_signal(signal.SIGCONT)
        list(itertools.islice(rest, PIECES - self._moment - 1))
        written_s = time.time()
        next(rest)  # a capture's marks of its end are still to come
        self._until(lambda: self._last_data_s() > written_s, "a summary that the copy lacks")
        self._sidecar.kill()
        shutil.rmtree(state)
        copy.rename(state)
        self._sidecar.start()
        list(rest)
        self._await_mishap("state_restored")
        return expected

    def _last_data_s(self):
        nodes = self._cluster.aggregator.report(self.job)["nodes"]
        return next(row["last_data_timestamp"] for row in nodes if row["node"] == self._node)

    def smaller_restart(self):
        """The job is killed, and starts again without its slow card."""
        replicas = self._chance.choice((2, 3))
        first = self._simulate(slow_rank=self._chance.choice((6, 7)), exit_lines=False)
        return self._then(first, dp=replicas, slow_rank=self._chance.randrange(2 * replicas))

    def rerun(self):
        """A second run is appended to the same files, and hangs or has another slow rank."""
        first = self._simulate(raw=False, exit_lines=self._chance.random() < 0.5)
        hang = Fault("stall", rank=self._chance.randrange(8), onset=self._chance.randint(5, 30))
        return self._then(first, raw=False, fault=self._chance.choice((hang, None)))

    def _then(self, first, **how):
        """Neither run has an `attempt`. The verdict is the second's, and the counts are those of both."""
        later_ns = self._chance.randint(30, 600) * 10**9
        second = self._simulate("second", epoch_ns=DEFAULT_EPOCH_NS + later_ns, **how)
        list(self._pieces())
        if self._chance.random() < 0.5:
            self._await(first)
        list(self._pieces("second"))
        return second | {"counts": {key: n + first["counts"][key] for key, n in second["counts"].items()}}


FAULTS = {
    "sidecar": Round.kill_sidecar,
    "broker": Round.kill_broker,
    "aggregator": Round.kill_aggregator,
    "outage": Round.outage,
    "full_disk": Round.full_disk,
    "clock": Round.clock,
    "mount": Round.mount,
    "restore": Round.restore,
    "smaller_restart": Round.smaller_restart,
    "rerun": Round.rerun,
}


def _disturb_clock(path, step, is_leap):
    events = [json.loads(line) for line in path.read_text().splitlines()]
    [mark] = [event for event in events if event["kind"] == "step" and event["step"] == step]
    since_ns, until_ns = mark["start_ns"], mark["end_ns"]
    for event in events:
        began_ns = event.get("start_ns", event.get("time_ns", 0))
        if began_ns >= since_ns and not (is_leap and began_ns >= until_ns):
            for key in event.keys() & {"start_ns", "end_ns", "time_ns"}:
                event[key] += HOUR_NS if is_leap else -HOUR_NS
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
