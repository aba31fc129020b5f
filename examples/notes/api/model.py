"""Word vectors. Each word is hashed to one row of a file that is too large to read."""

import hashlib
import math
import os

ROW = 64


def row_of(word: str, path: str) -> bytes:
    number = int.from_bytes(hashlib.sha256(word.encode()).digest())
    with open(path, "rb", buffering=0) as file:
        return os.pread(
            file.fileno(), ROW - 1, number % (os.path.getsize(path) // ROW) * ROW
        )


def vector_of(text: str, path: str) -> list[float]:
    """Of length 1. The text must have a word."""
    rows = [row_of(word, path) for word in text.lower().split()]
    sums = [sum(column) - 85.5 * len(rows) for column in zip(*rows, strict=True)]
    return [part / math.hypot(*sums) for part in sums]


def similarity(one: list[float], other: list[float]) -> float:
    return round(math.sumprod(one, other), 6)
