"""Taking measurements in turn, and making one figure of them."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

Samples = dict[str, list[float]]


@dataclass
class Figure:
    value: float
    unit: str
    # The least and the greatest that a single round gave.
    spread: tuple[float, float]
    # What was measured, by name and unit.
    samples: Samples
    at_most: float | None = None
    at_least: float | None = None
    details: dict[str, float] = field(default_factory=dict)

    def is_met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


def interleave(
    rounds: int, sides: dict[str, Callable[[], float]], warm_up: bool = True
) -> Samples:
    """Each round measures every side, and the next does so in the opposite order."""
    samples: Samples = {name: [] for name in sides}
    for measure in sides.values() if warm_up else []:
        measure()
    for number in range(int(os.environ.get("BENCH_ROUNDS", rounds))):
        for name in reversed(sides) if number % 2 else sides:
            samples[name].append(sides[name]())
    return samples


def ratio(
    samples: Samples, at_most: float | None = None, at_least: float | None = None
) -> Figure:
    """The first side's median, over the sum of the others'."""
    ours, *others = samples.values()
    rounds = [own / sum(rest) for own, *rest in zip(ours, *others, strict=True)]
    value = median(ours) / sum(map(median, others))
    return Figure(
        value, "ratio", (min(rounds), max(rounds)), samples, at_most, at_least
    )


def worst(figures: list[Figure]) -> Figure:
    """Of ratios that should be high, with the samples of all."""
    lowest = min(figures, key=lambda figure: figure.value)
    lowest.samples = {
        name: values for each in figures for name, values in each.samples.items()
    }
    return lowest


def first(samples: Samples, unit: str, at_most: float | None = None) -> Figure:
    """The first side's median. The others are there to compare it with."""
    ours = next(iter(samples.values()))
    return Figure(median(ours), unit, (min(ours), max(ours)), samples, at_most)


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began
