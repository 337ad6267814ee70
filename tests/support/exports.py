"""Reads exports as the service does, without its analysis."""

import numpy as np

from stream_svc.model.reading import Reading
from stream_svc.sources.exports.reader import CLUSTER_KIND, KIND, SUMMARY_KIND
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.walker import Walker

TABLES = ("tasks", "collectives", "step_marks", "step_totals", "transfers")


def readers(*paths, **options):
    found = Walker(paths, (KIND, CLUSTER_KIND, SUMMARY_KIND), live=False).walk(0.0).found
    return [claim.open(ReadOptions(**options)) for _, claim in found]


def drain(reader, into=None, *, final=True):
    into = into or Reading()
    while True:
        result = reader.poll(final=final)
        into.activities += result.activities
        into.groups += result.groups
        into.stats.add(result.stats)
        if not result.behind_bytes:
            assert result.finished == final
            return into


def read(*paths, **options):
    reading = Reading()
    for reader in readers(*paths, **options):
        drain(reader, reading)
    return reading


def by_rank(reading):
    ranks = {activity.info.rank: activity for activity in reading.activities}
    assert len(ranks) == len(reading.activities)
    return ranks


def joined(reading, table):
    return np.concatenate([getattr(activity, table) for activity in reading.activities])


def warnings(reading):
    return [notice for notice in reading.stats.notices if notice.level == "warning"]
