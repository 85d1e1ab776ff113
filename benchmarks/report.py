"""Convert the output of speed.py --json into the first table and the chart of docs/performance.md.

python benchmarks/report.py docs/speed.json docs/speed.png
"""

import json
import statistics
import sys
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt
from speed import TASKS, compute_speedup, is_large

TITLES = dict(zip(TASKS, ["Likelihood", "Viterbi", "Posteriors", "Baum-Welch"], strict=True))


def format_speedups(rows, peer=None):
    speedups = [compute_speedup(row, peer) for row in rows if peer is None or peer in row["peers"]]
    return f"{statistics.geometric_mean(speedups):,.1f} ({min(speedups):.1f})"


def print_table(rows):
    print(
        "| Task | Large: fastest peer | hmmlearn | dynamax | 7 to 500 steps: hmmlearn | dynamax |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for title, tasks in [*((TITLES[task], [task]) for task in TASKS), ("All", TASKS)]:
        large = [row for row in rows if row["task"] in tasks and is_large(row)]
        small = [row for row in rows if row["task"] in tasks and row["steps"] <= 500]
        cells = [format_speedups(large, peer) for peer in (None, "hmmlearn", "dynamax")]
        cells += [format_speedups(small, peer) for peer in ("hmmlearn", "dynamax")]
        print(f"| {title} | {' | '.join(cells)} |")


def save_chart(rows, path):
    shapes = [name for name, _ in groupby(row["shape"] for row in rows)]
    figure, axes = plt.subplots(figsize=(9, 0.28 * len(shapes) + 1.3), layout="constrained")
    colors = ["#0072B2", "#E69F00", "#009E73", "#CC79A7"]
    for task, marker, color in zip(TASKS, "os^D", colors, strict=True):
        task_rows = [row for row in rows if row["task"] == task]
        shape_indices = [shapes.index(row["shape"]) for row in task_rows]
        axes.scatter(
            list(map(compute_speedup, task_rows)),
            shape_indices,
            s=30,
            c=color,
            marker=marker,
            label=TITLES[task],
            zorder=3,
        )
    axes.set_xscale("log")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_yticks(range(len(shapes)), shapes, fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as the fastest peer")
    axes.grid(color="0.9")
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    measurements = json.loads(Path(sys.argv[1]).read_text())
    print_table(measurements)
    save_chart([row for row in measurements if is_large(row)], sys.argv[2])
