"""The table, bench.json and the plot."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from statistics import median

import rig
from figures import Figure

PLOT = """
set terminal svg size 760,{height} font "sans,13" background "white"
set title "{title}"
set xlabel "Times better than the target (the bar spans the rounds)"
set logscale x 2
set xrange [0.125:8]
set yrange [{count} - 0.5:-0.5]
set grid
set arrow from 1, graph 0 to 1, graph 1 nohead
plot "-" using 2:0:3:4:5:ytic(1) with xerrorbars pointtype 7 linecolor rgb variable notitle
{rows}
e
"""
GREEN, RED = 0x1A7F37, 0xCF222E


def save(figures: dict[str, Figure], out: Path) -> None:
    data = {
        name: asdict(figure) | {"met": figure.is_met()}
        for name, figure in figures.items()
    }
    (out / "bench.json").write_text(json.dumps(data, indent=2) + "\n")


def show(figures: dict[str, Figure], out: Path) -> None:
    print(f"\n{machine()}\n\n| Name | Median | Spread | Target | From the medians of |")
    print("| --- | --- | --- | --- | --- |")
    for name, figure in figures.items():
        print(f"| `{name}` | {' | '.join(cells(figure))} |")
    plot(figures, out / "bench.svg")
    print(
        f"\nThe figures are in {out}/bench.json, and those with targets are plotted in bench.svg."
    )


def machine() -> str:
    cpu = rig.find(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    accelerator = rig.qemu_option("-accel").split(",")[0]
    return f"{os.cpu_count()} cores of {cpu}, {os.environ['TCX_PLATFORM']} under {accelerator}"


def cells(figure: Figure) -> list[str]:
    unit = "" if figure.unit == "ratio" else f" {figure.unit}"
    target = (
        f"≤ {figure.at_most}" if figure.at_least is None else f"≥ {figure.at_least}"
    )
    verdict = {True: target, False: f"{target}, **missed**", None: ""}[figure.is_met()]
    parts = {name: median(values) for name, values in figure.samples.items()}
    sides = "; ".join(f"{name} {short(value)}" for name, value in parts.items())
    return [
        short(figure.value) + unit,
        " to ".join(map(short, figure.spread)),
        verdict,
        sides,
    ]


def short(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"


def plot(figures: dict[str, Figure], path: Path) -> None:
    rows = []
    for name, figure in figures.items():
        values = [max(value, 1e-9) for value in (figure.value, *figure.spread)]
        if figure.at_most is not None:
            margins = [figure.at_most / value for value in values]
        elif figure.at_least is not None:
            margins = [value / figure.at_least for value in values]
        else:
            continue
        shown = " ".join(str(min(max(margin, 0.125), 8)) for margin in margins)
        rows.append(
            f"{name.replace('_', '-')} {shown} {GREEN if figure.is_met() else RED}"
        )
    path.unlink(missing_ok=True)
    if rows:
        height = 140 + 26 * len(rows)
        script = PLOT.format(
            height=height, title=machine(), count=len(rows), rows="\n".join(rows)
        )
        path.write_text(rig.debian("gnuplot", stdin=script))
