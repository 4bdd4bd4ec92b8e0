"""Fair comparisons of zoo algorithms: training them, storing the runs, and reporting on them."""

from sb3_ac_family.compare.analysis.aggregation import Aggregate, aggregate
from sb3_ac_family.compare.analysis.results import pairwise, read_results, summarize
from sb3_ac_family.compare.comparison import Comparison, FailedRunsWarning, compare
from sb3_ac_family.compare.errors import ComparisonError
from sb3_ac_family.compare.experiments import Variant
from sb3_ac_family.compare.reporting.curves import plot_curves
from sb3_ac_family.compare.reporting.panels import plot_aggregate
from sb3_ac_family.compare.reporting.report import write_report

__all__ = [
    "Aggregate",
    "Comparison",
    "ComparisonError",
    "FailedRunsWarning",
    "Variant",
    "aggregate",
    "compare",
    "pairwise",
    "plot_aggregate",
    "plot_curves",
    "read_results",
    "summarize",
    "write_report",
]
