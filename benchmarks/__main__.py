"""`make bench`: measure semel beside its peers, and print the tables of docs/performance.md."""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import chart, measures
from benchmarks.bench import Servers
from benchmarks.contenders import (
    BARE,
    BATCH,
    BATCHING_PEER,
    CANDIDATES,
    DB,
    DISTANT_PEERS,
    DJANGO,
    DJANGO_PEERS,
    PEERS,
    STAGE,
    TWO,
    semel,
)
from benchmarks.steady import periods
from benchmarks.tables import BROKERS, interleaved, median, rate_table, table

STORES = {"PostgreSQL": "postgres", "Redis": "redis", "SQLite": "sqlite"}
DELAY = 0.0019  # loopback and the proxy add the rest of 2 ms


def versions(options, *contenders):
    """Each of semel's contenders, followed by the same under `--python`."""
    for each in contenders:
        profiler = ("-m", "cProfile", "-o", options.profile.absolute()) if options.profile else ()
        yield each._replace(worker=(*profiler, *each.worker))
        if options.python:
            yield each._replace(
                name=f"{each.name}, other version", python=options.python.absolute()
            )


def row(on, options, contender, measure=measures.throughput, **how):
    """A function of the broker, which measures the contender on a backlog of the right size."""

    def measured(broker):
        slower = broker == "RabbitMQ" and contender.distinct >= 10_000
        distinct = options.messages or contender.distinct // (2 if slower else 1)
        return measure(on, contender._replace(distinct=distinct), broker, **how)

    return measured


def race(on, options, title, targets, peers, **how):
    """`targets` is by contender of semel; the peers do the work of the first."""
    peers = [peer._replace(style=next(iter(targets)).style) for peer in peers]
    rows = {
        each.name: row(on, options, each, **how) for each in (*versions(options, *targets), *peers)
    }
    samples = interleaved(options, rows)
    by_name = {each.name: target for each, target in targets.items()}
    rate_table(title, samples, [peer.name for peer in peers], by_name)
    return samples


def two(on, options):
    samples = race(on, options, "Two statements", {TWO: "9x, 5x"}, PEERS)
    if options.chart:
        rates = {
            broker: {name: median(samples[name][broker]).per_second for name in samples}
            for broker in options.brokers
        }
        options.chart.write_text(chart.svg(rates))


def distant(on, options):
    title = "Two statements, 2 ms to PostgreSQL"
    race(on, options, title, {TWO: "9x, 5x"}, DISTANT_PEERS, delay=DELAY)
    far, near = (measures.round_trip(on, options.brokers[0], delay) for delay in (DELAY, 0))
    print(f"\nAn empty query took {far:.2f} ms through the proxy, and {near:.2f} ms without it.")


def one(on, options):
    race(on, options, "One statement", {STAGE: "12x, 6x", DB: "2.2x"}, PEERS)


def batches(on, options):
    peers = [peer._replace(style="two") for peer in PEERS]
    rows = {each.name: row(on, options, each) for each in (*versions(options, BATCH), *peers)}
    names = [peer.name for peer in peers]
    rate_table("Two statements", interleaved(options, rows), names, {BATCH.name: "12x, 6x"})
    if "Redis" in options.brokers:  # FastStream has no batch mode on RabbitMQ
        on_redis = argparse.Namespace(**vars(options) | {"brokers": ["Redis"]})
        rows = {each.name: row(on, options, each) for each in (BATCH, BATCHING_PEER)}
        rate_table("Batches of 500", interleaved(on_redis, rows), [BATCHING_PEER.name], None)
    hot = semel("semel, one ordering key in batches", options.messages or 20_000, "ordered batch")
    rows = {hot.name: partial(measures.hot_key, on, hot)}
    rate_table("`order_by`", interleaved(options, rows), (), {hot.name: "3,000"})


def django(on, options):
    contenders = DJANGO, *DJANGO_PEERS
    rows = {each.name: row(on, options, each, measures.on_one_core) for each in contenders}
    samples, peers = interleaved(options, rows), [peer.name for peer in DJANGO_PEERS]
    rate_table("Django's ORM, on one core", samples, peers, {DJANGO.name: "1x"}, "{:.2f}x")


def latency(on, options):
    contenders = (*versions(options, STAGE, DB), *PEERS)
    rows = {each.name: partial(measures.latencies, on, each) for each in contenders}
    cuts = {
        name: {b: statistics.quantiles(itertools.chain(*runs), n=100) for b, runs in by.items()}
        for name, by in interleaved(options, rows).items()
    }

    def cell(name, broker):
        middle, p99 = cuts[name][broker][49], cuts[name][broker][98]
        others = [cuts[peer.name][broker][49] for peer in PEERS if peer.name in cuts]
        ratio = f" ({middle / min(others):.2f}x)" if others and name.startswith("semel") else ""
        return f"{middle:.1f}{ratio}, {p99:.1f}"

    cells = {name: [cell(name, broker) for broker in options.brokers] for name in cuts}
    targets = dict.fromkeys((STAGE.name, DB.name), "at most 1.5x")
    table("Publish to commit, ms: median, p99", cells, options.brokers, targets)


def growth(on, options):
    full, long = "2 million done records in the store", "10 times the backlog"
    waiting = semel("a handler that waits 100 ms, `concurrency=256`", 6000, "waiting")
    ordered = semel("`order_by`, 1,000 keys", 15_000, "ordered")
    records = 100 * options.messages if options.messages else 2_000_000
    firsts, megabytes = itertools.count(step=10**9), []

    def long_backlog(broker):
        rate, peak = row(on, options, STAGE, measures.long_backlog)(broker)
        megabytes.append(f"{peak:.0f} MB")
        return rate

    with measures.full_store(on, options.brokers[0], records) as url:
        rows = {
            STAGE.name: row(on, options, STAGE),
            full: lambda broker: row(on, options, STAGE, url=url, first=next(firsts))(broker),
            long: long_backlog,
            ordered.name: row(on, options, ordered),
            waiting.name: row(on, options, waiting),
        }
        samples = interleaved(options, rows, once=(long, ordered.name, waiting.name))
    targets = {full: "80%", long: "80%", ordered.name: "40%", waiting.name: "1,500"}
    rate_table("One statement", samples, [STAGE.name], targets, "{:.0%}")
    if megabytes:
        name = f"peak memory, {long}"
        table("A worker", {name: megabytes}, options.brokers, {name: "under 120 MB"})


def footprint(on, options):
    large, idle = "peak memory, 8 MiB bodies and `prefetch=8`", "share of a core when idle"
    rows = {
        large: [f"{measures.large_bodies(on, broker):.0f} MB" for broker in options.brokers],
        idle: [f"{measures.idle(on, broker):.1f}%" for broker in options.brokers],
    }
    table("A worker", rows, options.brokers, {large: "under 400 MB", idle: "under 2%"})
    seconds = statistics.median(measures.seconds_for_help() for _ in range(9))
    print(f"\n`semel --help` takes {seconds:.2f} s; the target is 0.4 s.")


def steady(on, options):
    fifth = options.seconds / 5
    for each in versions(options, STAGE):
        # The fresh rate is taken before and after, since the machine's speed drifts.
        fresh = periods(on, each, 1, fifth / 6)
        found = periods(on, each._replace(style="expiring"), 5, fifth)
        fresh += periods(on, each, 1, fifth / 6)
        base = median(period.rate for period in fresh)

        def cells(rate, size="", base=base):
            share = rate.per_second / base.per_second
            return [f"{rate.per_second:,.0f} ({share:.0%}), {rate.cpu:.0f} µs", size]

        rows = {"a fresh store": cells(base)}
        for n, (rate, megabytes) in enumerate(found, 1):
            rows[f"up to {n * fifth:.0f} s"] = cells(rate, f"{megabytes:,.0f} MB")
        name = f"steady: the median after {fifth:.0f} s"
        grown = f"{found[-1].megabytes / found[-2].megabytes - 1:+.0%} in the last {fifth:.0f} s"
        rows[name] = cells(median(period.rate for period in found[1:]), grown)
        table(f"{each.name}, `ttl=30`", rows, ("Redis", "Records"), {name: "70%, no growth"})


def outbox(on, options):
    timers = 100 * options.messages if options.messages else 1_000_000
    plain, ordered, crowded = "the relay", "`order_key`, 1,000 keys", f"{timers:,} pending timers"
    relay = partial(row, on, options, STAGE._replace(distinct=30_000), measures.relay)
    rows = {plain: relay(), ordered: relay(keys=1000), crowded: relay(timers=timers)}
    samples = interleaved(options, rows, once=(crowded,))
    rate_table("The outbox", samples, [plain], {ordered: "50%", crowded: "no slower"}, "{:.0%}")
    cells, targets = {}, {}
    for name, pending in ("no other timer", 0), (crowded, timers):
        found = [measures.among_timers(on, broker, pending) for broker in options.brokers]
        cells[f"a status, {name}"] = [f"{status:.0f}" for status, _ in found]
        cells[lateness := f"the latest of 20 timers, {name}"] = [f"{ms:.0f}" for _, ms in found]
        targets[lateness] = "under 1,000"
    table("Milliseconds", cells, options.brokers, targets)


def variants(on, options):
    processes = semel("`--processes 2`", STAGE.distinct, "stage", "--processes", "2")
    rows = {each.name: row(on, options, each) for each in (STAGE, BARE, processes)}
    rows |= {
        "Redis store, `appendfsync always`": row(on, options, STAGE, store="redis"),
        "SQLite store": row(on, options, STAGE, store="sqlite"),
        "all duplicates": row(on, options, STAGE, measures.duplicates),
        "the outbox relay": row(on, options, STAGE._replace(distinct=15_000), measures.relay),
    }
    rate_table("One statement", interleaved(options, rows), [STAGE.name], None, "{:.0%}")


def stalls(on, options):
    hot, earlier = semel("one ordering key", 1000, "ordered"), options.messages or 100_000
    deferred, old = "with a deferred foreign key", f"after {earlier:,} under an open snapshot"
    rows = {
        STAGE.name: row(on, options, STAGE),
        deferred: row(on, options, STAGE, measures.deferred_key),
    }
    rate_table(
        "One statement", interleaved(options, rows), [STAGE.name], {deferred: "50%"}, "{:.0%}"
    )
    rows = {
        hot.name: partial(measures.hot_key, on, hot),
        old: partial(measures.hot_key, on, hot, earlier=earlier),
    }
    samples = interleaved(options, rows, once=(old,))
    rate_table("`order_by`", samples, [hot.name], {old: "50%"}, "{:.0%}")
    seconds = [f"{measures.held_rows(on, broker):.1f} s" for broker in options.brokers]
    table("3,000 messages", {"two of their rows are locked": seconds}, options.brokers)


def storage(on, options):
    sizes = [f"{measures.bytes_per_record(on, store):.0f}" for store in STORES.values()]
    table("Store", {"bytes for each done record": sizes}, STORES)


def letters(on, options):
    by_store = [measures.many_letters(on, store) for store in STORES.values()]
    rows = {
        f"`semel {name}`": ["{:.1f} s, {:.0f} MB".format(*each[name]) for each in by_store]
        for name in by_store[0]
    }
    table("100,000 dead letters", rows, STORES)


def peers(on, options):
    for title, delay in (("Two statements", 0), ("Two statements, 2 ms to PostgreSQL", DELAY)):
        rows = {p.name: row(on, options, p._replace(style="two"), delay=delay) for p in CANDIDATES}
        rate_table(title, interleaved(options, rows), (), None)


def main():
    usual = {
        each.__name__: each
        for each in (two, distant, one, batches, django, latency, growth, footprint, steady, outbox)
    }
    parts = usual | {each.__name__: each for each in (variants, stalls, storage, letters, peers)}
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=parts, help=f"default: {' '.join(usual)}")
    add("--broker", dest="brokers", nargs="+", choices=BROKERS, default=BROKERS)
    add("--rows", default="", metavar="TEXT", help="only rows whose name has it, such as semel")
    add("--runs", type=int, default=3, help="how many rounds to take the median of")
    add("--messages", type=int, help="distinct messages in each backlog")
    add("--seconds", type=float, default=300, help="the length of the steady state")
    add("--python", type=Path, help="also run the semel that this Python has, in turns")
    add("--profile", type=Path, help="write a cProfile of semel's last worker to this file")
    add("--chart", type=Path, help="write the chart of the part `two` to this SVG file")
    options = parser.parse_args()
    with Servers() as on:
        for name in options.only or usual:
            began = time.monotonic()
            parts[name](on, options)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
