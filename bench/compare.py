#!/usr/bin/env python3
"""Measures rankwise beside a peer in alternating rounds, and prints the medians as a table.

The peer is any command that prints lines of `op bytes microseconds`, taken by the method that
docs/performance.md gives. The table has rankwise's time, and in brackets how many times as fast that is.
"""

import argparse
import json
import shlex
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

Cell = tuple[str, int]
Times = dict[Cell, float]
Medians = dict[tuple[str, Cell], float]


def lines(command: str) -> list[str]:
    return subprocess.run(shlex.split(command), check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def plain_times(command: str) -> Times:
    rows = (line.split() for line in lines(command))
    return {(row[0], int(row[1])): float(row[2]) for row in rows if len(row) >= 3 and row[1].isdigit()}


def own_times(command: str, in_place: bool) -> Times:
    if not any(a.endswith("rankwise") and b == "bench" for a, b in pairwise(shlex.split(command))):
        return plain_times(command)
    times = {}
    for row in map(json.loads, lines(f"{command} -f 16 --method single --json")):
        # MPI's broadcast has one buffer.
        form = "in_place" if in_place or row["op"] == "broadcast" else "out_of_place"
        times[row["op"], row["size"]] = row[form]["time_us"]
    return times


def size_name(size: int) -> str:
    units = ((20, "MiB"), (10, "KiB"), (0, "B"))
    return next(f"{size >> shift:,} {unit}" for shift, unit in units if size % (1 << shift) == 0 and size >= shift)


def row_of(medians: Medians, name: str, op: str) -> dict[int, float]:
    return {size: time for (whose, (which, size)), time in medians.items() if (whose, which) == (name, op)}


def of_peer(medians: Medians, op: str) -> dict[str, dict[int, float]]:
    """The peer's nearest row, if any: `send,await` stands beside `send,wait`, or else `send`."""
    rows = ((like, row_of(medians, "peer", like)) for like in (op.replace(",await", ",wait"), op.partition(",")[0]))
    return next(({like: row} for like, row in rows if row), {})


def figure(time: float | None) -> str:
    if time is None:
        return ""
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def plot(ratios: dict[str, list[float]], sizes: list[int], path: Path) -> None:
    from matplotlib import pyplot

    _, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for name, row in ratios.items():
        axes.plot([size_name(size) for size in sizes], row, marker="o", label=name)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_ylabel("times as fast as the peer")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    pyplot.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the peer's command")
    parser.add_argument("ours", nargs="+", help="NAME=COMMAND, a `rankwise bench` or one that prints as the peer does")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--in-place", action="store_true", help="the peer works in place")
    parser.add_argument("--plot", type=Path, help="also draw the ratios in this file; needs matplotlib")
    args = parser.parse_args()

    commands = dict(entry.split("=", 1) for entry in args.ours)
    samples: dict[tuple[str, Cell], list[float]] = defaultdict(list)
    for _ in range(args.rounds):
        ours = {name: own_times(command, args.in_place) for name, command in commands.items()}
        for name, times in {**ours, "peer": plain_times(args.peer)}.items():
            for cell, time in times.items():
                samples[name, cell].append(time)

    medians = {key: median(times) for key, times in samples.items()}
    sizes = sorted({size for _, (_, size) in medians})
    print("| µs |", " | ".join(map(size_name, sizes)), "| mean |\n|", " --- |" * (len(sizes) + 2))
    ratios = {}
    for op in dict.fromkeys(op for name, (op, _) in medians if name != "peer"):
        theirs = of_peer(medians, op)
        if op in theirs:
            print(f"| {op}, the peer |", " | ".join(figure(theirs[op].get(size)) for size in sizes), "| |")
        for name in commands:
            if own := row_of(medians, name, op):
                row = {size: time / own[size] for times in theirs.values() for size, time in times.items()}
                cells = (figure(own.get(size)) + (f" ({row[size]:.1f}x)" if size in row else "") for size in sizes)
                mean = f"**{geometric_mean(row.values()):.2f}x**" if row else ""
                print(f"| {op}, {name} |", " | ".join(cells), f"| {mean} |")
                ratios[f"{op}, {name}"] = list(row.values())
    if args.plot:
        plot(ratios, sizes, args.plot)


if __name__ == "__main__":
    main()
