"""A worker that never runs out of messages, while its done records expire behind it."""

import time
from typing import NamedTuple

import redis

from benchmarks.bench import Rate, Run
from benchmarks.work import TOPIC, line

_AHEAD, _STEP = 10_000, 900

# A real producer would need most of a core to stay ahead. This copies one of its entries inside
# Redis, under new ids. Every tenth entry is a duplicate.
_COPY = """
local function add(n)
    local id, entry = string.format('%012d', n), {}
    for i = 3, #ARGV do entry[i - 2] = string.gsub(ARGV[i], '000000000000', id, 1) end
    redis.call('XADD', KEYS[1], 'MAXLEN', '~', 100000, '*', unpack(entry))
end
for n = tonumber(ARGV[1]), ARGV[1] + ARGV[2] - 1 do
    add(n)
    if n % 9 == 0 then add(math.max(n - 500, 0)) end
end
"""


class Period(NamedTuple):
    rate: Rate
    megabytes: float
    """Of the records with their indexes, at the period's end."""


def periods(servers, contender, count, seconds):
    """Run one worker on Redis for `count` periods of `seconds`, and check the books."""
    with Run(servers, contender, "Redis") as run, redis.from_url(run.broker_url) as client:
        run.send([line(0)])
        [(_, fields)] = client.xrange(TOPIC)
        model = [word for field in fields.items() for word in field]
        sent = 1

        def top_up():
            """Returns how many distinct messages the worker has taken."""
            nonlocal sent
            taken = (client.xinfo_groups(TOPIC)[0]["entries-read"] or 0) * 0.9
            while sent < taken + _AHEAD:
                client.eval(_COPY, 1, TOPIC, sent, _STEP, *model)
                sent += _STEP
            return taken

        def period(seconds):
            began, taken, cpu = time.monotonic(), top_up(), run.cpu_seconds()
            while time.monotonic() < began + seconds:
                time.sleep(0.1)
                handled = top_up() - taken
            if not handled:
                raise SystemExit(f"{contender.name} handled nothing for {seconds} s")
            cpu = (run.cpu_seconds() - cpu) / handled * 1e6
            rate = Rate(handled / (time.monotonic() - began), cpu)
            [size] = run.ledger.query("select pg_total_relation_size('semel.records')")
            return Period(rate, size / 1e6)

        top_up()
        run.start_semel("--drain")
        period(1)  # the worker fills its window, which would count as handled
        found = [period(seconds) for _ in range(count)]
        run.wait_until(lambda: run.worker.returncode == 0)
        run.check_books(sent)
        return found
