"""Send messages while workers, servers and connections fail, then check the books."""

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from tests.chaos.faults import FAULTS, applicable
from tests.chaos.trial import Plan, Trial
from tests.chaos.worker import SABOTAGE
from tests.servers import Postgres, RabbitMQ, Redis, Unavailable

_BROKERS = {"rabbitmq": RabbitMQ, "redis": Redis}
_STORES = {"postgres": Postgres, "redis": Redis, "sqlite": None}
_PAIRS = [f"{broker}+{store}" for broker in _BROKERS for store in _STORES]
_PAIRS += ["rabbitmq+postgres+django", "redis+sqlite+django"]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    option = parser.add_argument
    option("--seed", type=int, default=1, help="of the messages and the faults (default 1)")
    option("--messages", type=int, default=200_000, help="over all pairs (default 200000)")
    option("--faults", type=int, default=216, help="over all pairs (default 216)")
    option("--pairs", nargs="+", choices=_PAIRS, default=_PAIRS, help="(default all)")
    option("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS), help="(default all)")
    option("--minutes", type=float, default=15, help="after which a pair fails (default 15)")
    option("--sabotage", choices=SABOTAGE, help="break the workers, to see the run fail")
    given = parser.parse_args(arguments)
    if not 0 <= given.faults < given.messages:
        parser.error("--messages must be above --faults, and --faults zero or more")
    for pair in given.pairs:
        if not applicable(given.kinds, pair.split("+")[1]):
            parser.error(f"none of --kinds applies to {pair}. Add a kind, or leave the pair out")
    return given


def share(total, place, places):
    return total // places + (place < total % places)


def plans(given):
    for place, pair in enumerate(given.pairs):
        broker, store, *django = pair.split("+")
        counts = (share(total, place, len(given.pairs)) for total in (given.messages, given.faults))
        kinds, seconds = applicable(given.kinds, store), given.minutes * 60
        plan = Plan(f"{given.seed} {pair}", *counts, kinds, given.sabotage, seconds)
        yield pair, broker, store, replace(plan, app="tests.chaos.django_app") if django else plan


def tally(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def run_trial(name, trial, plan):
    began = time.monotonic()
    findings = asyncio.run(trial.run()).by_name()
    wrong = {kind: len(cases) for kind, cases in findings.items()}
    charges = len(trial.receiver.keys)
    print(
        f"{name}: {plan.messages} messages, {trial.struck.total()} faults, {len(trial.rows)} rows, "
        f"{charges} charges from {trial.receiver.calls} calls, {time.monotonic() - began:.0f} s\n"
        f"    {tally(wrong)}",
        flush=True,
    )
    for kind, cases in findings.items():
        for case in cases[:3]:
            print(f"    {kind}: {case}")
    return wrong


def main(arguments=None):
    given = parse(arguments)
    logging.disable(logging.WARNING)  # the producer's news of outages that this run has caused
    folder = Path(tempfile.mkdtemp(prefix="semel-chaos-"))
    struck, wrong = Counter(), Counter()
    with ExitStack() as servers:

        @cache
        def server(role, kind):  # by role, so that a Redis broker and a Redis store fail apart
            return servers.enter_context(kind()) if kind else None

        for name, broker, store, plan in plans(given):
            pair = server("broker", _BROKERS[broker]), server("store", _STORES[store])
            trial = Trial(plan, *pair, folder / name)
            wrong.update(run_trial(name, trial, plan))
            struck.update(trial.struck)

    print(f"\nfaults: {tally(dict(struck.most_common()))}")
    print(f"seed {given.seed}, {given.messages} messages, {struck.total()} faults: {tally(wrong)}")
    if wrong.total():
        print(f"FAILED. The workers' logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Unavailable as missing:
        sys.exit(str(missing))
