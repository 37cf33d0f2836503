"""Send messages while real clusters fail over, then check the books."""

import argparse
import logging
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.chaos.__main__ import run_trial, tally
from tests.chaos.failovers import FailoverTrial
from tests.chaos.trial import Plan
from tests.servers import Postgres, Redis, Unavailable
from tests.servers.postgres_cluster import PostgresCluster
from tests.servers.rabbitmq_cluster import RabbitMQCluster
from tests.servers.redis_cluster import RedisCluster, RedisSentinel

# By name: the cluster, the broker and the store.
_SETUPS = {
    "rabbitmq": (RabbitMQCluster, RabbitMQCluster, Postgres),
    "postgres": (PostgresCluster, Redis, PostgresCluster),
    "sentinel": (RedisSentinel, RedisSentinel, RedisSentinel),
    "redis-cluster": (RedisCluster, RedisCluster, Postgres),
}
_FAULTS = sorted({fault for cluster, *_ in _SETUPS.values() for fault in cluster.faults})
_LEAST_MESSAGES = 500
"""For each failover, so that messages flow until it is over."""


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.clusters", description=__doc__)
    option = parser.add_argument
    option("--clusters", nargs="+", choices=_SETUPS, default=list(_SETUPS), help="(default all)")
    option("--failovers", type=int, default=15, help="of each cluster (default 15)")
    option("--messages", type=int, help="through each cluster (default 1700 for each failover)")
    option("--kinds", nargs="+", choices=_FAULTS, default=_FAULTS, help="(default all)")
    option("--lease", type=float, default=3, help="of workers and producer (default 3)")
    option("--seed", type=int, default=1, help="of the messages (default 1)")
    option("--minutes", type=float, default=15, help="after which a cluster fails (default 15)")
    option("--keep", action="store_true", help="keep the workers' logs of a good run too")
    given = parser.parse_args(arguments)
    given.messages = given.messages or 1700 * given.failovers
    if not 0 < given.failovers <= given.messages / _LEAST_MESSAGES:
        parser.error(f"give at least one failover, and {_LEAST_MESSAGES} --messages for each")
    for name in given.clusters:
        if not set(given.kinds) & set(_SETUPS[name][0].faults):
            parser.error(f"none of --kinds applies to {name}. Add a kind, or leave it out")
    return given


def run_cluster(name, given, folder):
    kinds = [fault for fault in _SETUPS[name][0].faults if fault in given.kinds]
    counts = given.messages, given.failovers
    plan = Plan(f"{given.seed} {name}", *counts, kinds, None, given.minutes * 60, given.lease)
    print(f"starting {name}", flush=True)
    with ExitStack() as stack:
        servers = {kind: stack.enter_context(kind()) for kind in dict.fromkeys(_SETUPS[name])}
        trial = FailoverTrial(plan, *map(servers.get, _SETUPS[name]), folder / name)
        return trial, run_trial(name, trial, plan)


def print_recoveries(recoveries, lease):
    """`recoveries` are by the name of a cluster."""
    print("\nSeconds from when a new primary can be reached until all that was sent is done:")
    print(f"{'cluster':15}{'old connections':17}failovers  median  worst  aim  above it")
    everything = [one for some in recoveries.values() for one in some]
    for name, some in (recoveries | {"all": everything}).items():
        for kind, aim in {"closed": 5, "silent": 2 * lease}.items():
            if times := [one.seconds for one in some if one.kind == kind]:
                figures = f"{len(times):9}{statistics.median(times):8.1f}{max(times):7.1f}"
                print(f"{name:15}{kind:17}{figures}{aim:5g}{sum(one > aim for one in times):10}")


def main(arguments=None):
    given = parse(arguments)
    logging.disable(logging.WARNING)  # the producer's news of outages that this run has caused
    folder = Path(tempfile.mkdtemp(prefix="semel-chaos-"))
    recoveries, wrong, lost_by_servers = {}, Counter(), 0
    for name in given.clusters:
        trial, found = run_cluster(name, given, folder)
        print(f"    {len(trial.lost_by_servers)} lost by the servers", *trial.lost_by_servers[:3])
        recoveries[name] = trial.recoveries
        wrong.update(found)
        lost_by_servers += len(trial.lost_by_servers)

    print_recoveries(recoveries, given.lease)
    messages, failovers = given.messages * len(recoveries), sum(map(len, recoveries.values()))
    print(f"\nseed {given.seed}, {messages} messages, {failovers} failovers: {tally(wrong)}")
    print(f"counted apart: {lost_by_servers} lost by the servers")
    is_failure = bool(wrong.total())
    if is_failure or lost_by_servers or given.keep:
        print(f"{'FAILED. ' * is_failure}The workers' logs are in {folder}")
    else:
        shutil.rmtree(folder)
    return int(is_failure)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Unavailable as missing:
        sys.exit(str(missing))
