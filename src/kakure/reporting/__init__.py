"""Residuals, plots and the HTML report. Matplotlib is imported on the first plot."""

from kakure.reporting import plot
from kakure.reporting.page import report
from kakure.reporting.pseudo_residuals import residuals

__all__ = ["plot", "report", "residuals"]
