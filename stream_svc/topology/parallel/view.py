"""What MindStudio Insight would show for a job, as plain JSON values."""

from collections.abc import Mapping
from typing import Any

from stream_svc.topology.parallel.dimensions import Dimension, dimensions_of, element_names
from stream_svc.topology.parallel.drill_down import Times, drill_down, fold_times
from stream_svc.topology.parallel.layout import Layout
from stream_svc.topology.parallel.rounding import round3
from stream_svc.topology.parallel.step_statistics import StepTimes, step_statistics, text_advice

# Rows in one table. The view goes into every report, so a larger level keeps only its drill-down.
MAX_ROWS = 2048


def vendor_view(
    layout: Layout | None, steps: StepTimes | None, by_role: Mapping[str, Times], max_rows: int = MAX_ROWS
) -> dict[str, Any]:
    """All times are microseconds. Without a layout there is only the level of ranks."""
    spreads = text_advice(steps) if steps else {}
    return {
        "advice": [
            {
                "category": category,
                "spread_us": spread,
                "text": f"{category.capitalize()} time differs between ranks by up to {spread:.3f} us.",
            }
            for category, spread in spreads.items()
        ],
        "levels": {
            dimension.level: _level(layout, dimension, steps, by_role, max_rows)
            for dimension in (dimensions_of(layout) if layout else [Dimension.TP])
        },
    }


def _level(
    layout: Layout | None,
    dimension: Dimension,
    steps: StepTimes | None,
    by_role: Mapping[str, Times],
    max_rows: int,
) -> dict[str, Any]:
    level: dict[str, Any] = {"dimension": dimension.value}
    if layout:
        advice = drill_down(layout, dimension, by_role)
        level["drill_down"] = {
            "matched": advice.matched,
            "has_slow_rank": advice.has_slow_rank,
            "top": [suspect._asdict() for suspect in advice.top],
        }
    layout = layout or Layout()
    if steps:
        indexes, columns = step_statistics(layout, dimension, steps)
        if len(indexes) <= max_rows:
            level["statistics"] = {
                "elements": indexes.tolist(),
                "names": element_names(layout, dimension, indexes),
                "columns": {indicator.name: column.tolist() for indicator, column in columns.items()},
                "indicators": [indicator._asdict() for indicator in columns],
            }
    level["communication"] = {
        role: {"elements": times.indexes.tolist(), "time_us": round3(times.microseconds).tolist()}
        for role, times in fold_times(layout, dimension, by_role).items()
        if role and len(times.indexes) <= max_rows
    }
    return level
