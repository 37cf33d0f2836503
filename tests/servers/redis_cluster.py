"""Replicated Redis on loopback: a primary that sentinels watch, and a Redis Cluster.

with RedisSentinel() as cluster:
    ...  # connect to cluster.url, then cluster.fail_over("kill") and cluster.heal()

Each primary has two replicas, so that `wait_replicas=1` can be met while one node is away.
"""

import itertools
import os
import signal
import time
from contextlib import ExitStack, suppress

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from tests.servers.ports import LOOPBACK
from tests.servers.redis import Redis
from tests.servers.server import PASSWORD

_SERVICE = "shop"
_REPLICAS = 2
_DOWN_AFTER_MS = 1000
_PATIENCE = 60


class _Node(Redis):
    """With `certificates`, a folder as tests/test_tls.py makes it, the node speaks only TLS."""

    def __init__(self, config=None, password=PASSWORD, certificates=None):
        replication = {"masterauth": PASSWORD, "repl-diskless-sync-delay": 0}
        super().__init__(replication | {"requirepass": password or ""} | (config or {}))
        self._password = password
        self._paused = None
        self._certificates = certificates

    @classmethod
    def in_container(cls):
        return False  # the nodes tell each other, and their clients, addresses on this machine

    def ask(self, *command):
        tls = self._certificates and {"ssl": True, "ssl_ca_certs": self._certificates / "ca.pem"}
        once = {"retry": Retry(NoBackoff(), 0), "protocol": 2, "decode_responses": True}
        with redis.Redis(LOOPBACK, self.port, 0, self._password, **once, **tls or {}) as client:
            return client.execute_command(*command)

    def pause(self):
        self._paused = self.ask("INFO", "server")["process_id"]
        os.kill(self._paused, signal.SIGSTOP)

    def revive(self):
        if self._paused:
            os.kill(self._paused, signal.SIGCONT)
        self._paused = None
        self.start()

    @property
    def replication(self):
        return self.ask("INFO", "replication")

    def leads(self, replicas=0):
        """Whether it is a primary, and this many replicas acknowledge what it writes."""
        info = self.replication
        links = [info[f"slave{number}"] for number in range(info["connected_slaves"])]
        online = [link for link in links if link["state"] == "online" and link["lag"] <= 1]
        return info["role"] == "master" and len(online) >= replicas

    def _answers(self):
        with suppress(redis.ConnectionError, redis.TimeoutError):
            return self.ask("PING")

    def _arguments(self, **more):
        if files := self._certificates:
            more |= {
                "port": 0,
                "tls-port": self.port,
                "tls-ca-cert-file": files / "ca.pem",
                "tls-cert-file": files / "server.pem",
                "tls-key-file": files / "server.key",
                "tls-auth-clients": "no",
                "tls-replication": "yes",
                "tls-cluster": "yes",
            }
        return super()._arguments(**more)


class _Sentinel(_Node):
    def _local(self, program):
        process = super()._local(program)
        self._settings = {"requirepass": self._settings["requirepass"]}
        file = process.folder / "sentinel.conf"
        file.touch()
        process.define(
            [program, file, "--sentinel", *self._arguments(bind=LOOPBACK, port=self.port)]
        )
        return process

    @property
    def view(self):
        fields = self.ask("SENTINEL", "MASTER", _SERVICE)
        return dict(zip(fields[::2], fields[1::2], strict=True))

    @property
    def primary_port(self):
        return int(self.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", _SERVICE)[1])


class _ClusterNode(_Node):
    def _local(self, program):
        self.bus_port = self._reserve_port()
        self._settings |= {
            "cluster-enabled": "yes",
            "cluster-port": self.bus_port,
            "cluster-node-timeout": _DOWN_AFTER_MS,
            "cluster-replica-validity-factor": 0,
            "cluster-allow-replica-migration": "no",
            "repl-ping-replica-period": 1,
        }
        return super()._local(program)

    @property
    def id(self):
        return self.ask("CLUSTER", "MYID")

    @property
    def is_ok(self):
        return "cluster_state:ok" in self.ask("CLUSTER", "INFO")


class _Replicated:
    sentinels = ()

    def __enter__(self):
        with ExitStack() as resources:
            self._start(resources.enter_context)
            self.heal()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def heal(self):
        """Bring the old primary back. Returns when the next `fail_over` is safe."""
        for node in (*self.nodes, *self.sentinels):
            node.revive()
        _until(self._is_whole)

    def _options(self, wait_replicas):
        options = [f"wait_replicas={wait_replicas}"]
        if self._certificates:
            options.append(f"ssl_ca_certs={self._certificates / 'ca.pem'}")
        return "&".join(options)


class RedisSentinel(_Replicated):
    """A primary, its replicas and three sentinels. `url_of(1)` is a second database."""

    faults = ("kill", "silence", "planned")

    def __init__(self, sentinel_password=PASSWORD, certificates=None):
        self._sentinel_password = sentinel_password
        self._certificates = certificates

    @property
    def url(self):
        return self.url_of(0)

    def url_of(self, database, wait_replicas=1):
        scheme = "rediss" if self._certificates else "redis"
        hosts, options = _hosts(self.sentinels), self._options(wait_replicas)
        if self._sentinel_password != PASSWORD:
            options += f"&sentinel_password={self._sentinel_password or ''}"
        return f"{scheme}+sentinel://:{PASSWORD}@{hosts}/{_SERVICE}/{database}?{options}"

    def primary_url(self, database):
        """The present primary's own address, for a client that knows nothing of Sentinel."""
        return f"redis://:{PASSWORD}@{_hosts([self.primary])}/{database}"

    @property
    def primary(self):
        port = self.sentinels[0].primary_port
        return next(node for node in self.nodes if node.port == port)

    def fail_over(self, fault):
        old = self.primary
        if fault == "planned":
            # The last, so that a client which asks only the first would hear of it late.
            _until(lambda: self.sentinels[-1].ask("SENTINEL", "FAILOVER", _SERVICE))
        else:
            {"kill": old.kill, "silence": old.pause}[fault]()
        _until(lambda: self.primary is not old and self.primary.leads(1))

    def _start(self, enter):
        tls = {"certificates": self._certificates}
        self.nodes = [enter(_Node(**tls)) for _ in range(1 + _REPLICAS)]
        first, *replicas = self.nodes
        for replica in replicas:
            replica.ask("REPLICAOF", LOOPBACK, first.port)
        self.sentinels = [enter(_Sentinel(None, self._sentinel_password, **tls)) for _ in range(3)]
        _until(lambda: first.leads(_REPLICAS))
        for sentinel in self.sentinels:
            # A busy machine must not put a sentinel in its TILT mode, where it does nothing.
            periods = "INFO-PERIOD", 1000, "PUBLISH-PERIOD", 200, "ASK-PERIOD", 200
            sentinel.ask("SENTINEL", "DEBUG", *periods, "TILT-TRIGGER", 60_000)
            sentinel.ask("SENTINEL", "MONITOR", _SERVICE, LOOPBACK, first.port, 2)
            sentinel.ask(
                *("SENTINEL", "SET", _SERVICE, "auth-pass", PASSWORD),
                *("down-after-milliseconds", _DOWN_AFTER_MS, "failover-timeout", 3000),
            )

    def _is_whole(self):
        primary = self.primary
        agreed = {"port": str(primary.port), "flags": "master", "num-other-sentinels": "2"}
        healthy = {"flags": "slave", "master-link-status": "ok", "master-port": str(primary.port)}
        for sentinel in self.sentinels:
            replicas = [
                set(zip(fields[::2], fields[1::2], strict=True))
                for fields in sentinel.ask("SENTINEL", "REPLICAS", _SERVICE)
            ]
            known = sum(healthy.items() <= replica for replica in replicas)
            if known < _REPLICAS or not agreed.items() <= sentinel.view.items():
                return False
        return primary.leads(_REPLICAS)


class RedisCluster(_Replicated):
    """Three primaries with their replicas. Faults strike, in turn, the primaries that hold keys."""

    faults = ("kill", "silence", "planned", "reshard")

    def __init__(self, certificates=None):
        self._certificates = certificates
        self._turns = itertools.count()

    @property
    def url(self):
        return self.url_of(self.nodes)

    def url_of(self, nodes, wait_replicas=1):
        scheme = "rediss" if self._certificates else "redis"
        return f"{scheme}://:{PASSWORD}@{_hosts(nodes)}?{self._options(wait_replicas)}"

    @property
    def primaries(self):
        return [node for node in self.nodes if node.leads()]

    def fail_over(self, fault):
        primaries = self.primaries
        if fault == "reshard":
            return self._reshard(primaries)
        busy = [node for node in primaries if node.ask("DBSIZE")] or primaries
        old = busy[next(self._turns) % len(busy)]
        heirs = [node for node in self.nodes if node.replication.get("master_port") == old.port]
        if fault == "planned":
            heirs[0].ask("CLUSTER", "FAILOVER")
        else:
            {"kill": old.kill, "silence": old.pause}[fault]()
        others = [node for node in self.nodes if node is not old]
        return _until(
            lambda: any(heir.leads(1) for heir in heirs) and all(node.is_ok for node in others)
        )

    def _reshard(self, primaries):
        """Move each slot that has keys to the next primary, key by key, as redis-cli does."""
        slots = [{key_slot(key.encode()) for key in node.ask("KEYS", "*")} for node in primaries]
        for place, source in enumerate(primaries):
            target = primaries[(place + 1) % len(primaries)]
            for slot in slots[place]:
                target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
                source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
                while keys := source.ask("CLUSTER", "GETKEYSINSLOT", slot, 1):
                    move = "MIGRATE", LOOPBACK, target.port, *keys, 0, 60_000, "REPLACE"
                    source.ask(*move, "AUTH", PASSWORD)
                    time.sleep(0.1)  # so that clients meet the slot half moved
                for node in dict.fromkeys([target, source, *primaries]):
                    node.ask("CLUSTER", "SETSLOT", slot, "NODE", target.id)
                _until(self._agrees)

    def _start(self, enter):
        count = 3 * (1 + _REPLICAS)
        self.nodes = [enter(_ClusterNode(certificates=self._certificates)) for _ in range(count)]
        for place, node in enumerate(self.nodes):
            node.ask("CLUSTER", "SET-CONFIG-EPOCH", place + 1)
        for place, node in enumerate(self.nodes[:3]):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * each // 3 for each in (place, place + 1))
            node.ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for node, other in itertools.combinations(self.nodes, 2):
            node.ask("CLUSTER", "MEET", LOOPBACK, other.port, other.bus_port)
        for replica, primary in zip(self.nodes[3:], itertools.cycle(self.nodes[:3])):
            _until(replica.ask, "CLUSTER", "REPLICATE", primary.id)

    def _agrees(self):
        maps = [node.ask("CLUSTER", "SLOTS") for node in self.nodes]
        return len({frozenset((row[0], row[1], row[2][1]) for row in one) for one in maps}) == 1

    def _is_whole(self):
        def sees_all(node):
            table = node.ask("CLUSTER", "NODES")
            return node.is_ok and "fail" not in table and table.count("slave") == 3 * _REPLICAS

        leaders = sum(node.leads(_REPLICAS) for node in self.nodes)
        return leaders == 3 and all(map(sees_all, self.nodes)) and self._agrees()


def _hosts(nodes):
    return ",".join(f"{LOOPBACK}:{node.port}" for node in nodes)


def _until(condition, *arguments):
    deadline, error = time.monotonic() + _PATIENCE, None
    while time.monotonic() < deadline:
        try:
            if condition(*arguments):
                return
        except redis.RedisError as caught:
            error = caught
        time.sleep(0.05)
    raise TimeoutError(f"Redis's nodes did not settle: {condition}") from error
