"""Taking measurements in turn, and printing them as Markdown."""

import statistics
import sys
from collections import defaultdict

from benchmarks.bench import Rate

BROKERS = ("Redis", "RabbitMQ")


def interleaved(options, rows, once=()):
    """Take every measurement once before any again, so that a slow spell hits them all alike.

    Returns the samples by row and broker. The rows named in `once` join only the middle round.
    """
    rows = {name: measure for name, measure in rows.items() if options.rows in name}
    samples = {name: defaultdict(list) for name in rows}
    for run in range(options.runs):
        for broker in options.brokers:
            for name, measure in rows.items():
                if name not in once or run == options.runs // 2:
                    samples[name][broker].append(value := measure(broker))
                    shown = f"{statistics.median(value):.1f} ms" if type(value) is list else value
                    print(f"round {run + 1}, {broker}, {name}: {shown}", file=sys.stderr)
    return samples


def median(rates):
    return Rate(*map(statistics.median, zip(*rates, strict=True)))


def rate_table(title, samples, base, targets, form="{:.1f}x"):
    """Print each median, with its ratio to the best median among the `base` rows."""
    rows = defaultdict(list)
    for name, by_broker in samples.items():
        for broker, rates in by_broker.items():
            rate = median(rates)
            others = [median(samples[one][broker]).per_second for one in base if one in samples]
            cell = f"{rate.per_second:,.0f}"
            if others and name not in base:
                cell += f" ({form.format(rate.per_second / max(others))})"
            rows[name].append(cell + (f", {rate.cpu:.0f} µs" if rate.cpu else ""))
    table(title, rows, next(iter(samples.values()), ()), targets)


def table(title, rows, columns, targets=None):
    if targets:
        columns = [*columns, "Target"]
        rows = {name: [*cells, targets.get(name, "")] for name, cells in rows.items()}
    print(f"\n| {title} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
