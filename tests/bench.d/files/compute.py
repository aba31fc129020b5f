"""Work for CPython: calls, dictionaries, strings and sorting."""

counts: dict[str, int] = {}
for number in range(150_000):
    word = str(number * number % 9973)
    counts[word] = counts.get(word, 0) + len(sorted(word))
print(sum(counts.values()))
