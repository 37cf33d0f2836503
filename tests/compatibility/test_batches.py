"""A rolling deploy in which a plain handler becomes a batch handler."""

import pytest

from tests.compatibility.releases import each_pair
from tests.faults.sequences import Sequences
from tests.faults.test_batches import APP, sent


@pytest.mark.parametrize(("broker_url", "store_url"), each_pair, indirect=True)
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_released_worker_takes_over_a_killed_batch_in_order(
    old, new, broker_url, store_url, processes
):
    old.variables |= await sent(processes, broker_url, store_url, ORDER_BY="key")
    new.variables |= {"ORDER_BY": "key", "POISON": 25}
    assert await new.start("run", APP, "--lease", 1).exited() == 3
    assert await old.start("run", APP, "--lease", 1, "--drain").exited(60) == 0
    assert await Sequences(store_url).read(["k"]) == {"k": list(range(60))}
