"""A PostgreSQL primary and its standby, with the test in the place of a failover manager."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

from tests.servers.janitor import janitor
from tests.servers.ports import LOOPBACK
from tests.servers.postgres import Postgres
from tests.servers.server import PASSWORD, USER

_SETTINGS = {"wal_keep_size": "256MB", "wal_retrieve_retry_interval": "50ms"}
_PATIENCE = 60


class PostgresCluster:
    """Runs from `with` to its end. `config` adds to the settings of both nodes.

    As under Patroni, a promoted node commits alone until `heal` has given it a standby.
    """

    faults = ("kill", "silence", "planned")

    def __init__(self, synchronous=True, config=None):
        self._synchronous = synchronous
        self._config = _SETTINGS | (config or {})

    def __enter__(self):
        with ExitStack() as resources:
            self.primary = resources.enter_context(_Node(self._config))
            self.primary.execute("create database shop")
            self.standby = resources.enter_context(_Node(self._config, self.primary))
            # A stopped process would not hear the signal with which its own janitor ends it.
            self._note_frozen = resources.enter_context(janitor('[ -z "$note" ] || kill -9 $note'))
            self._frozen = []
            hosts = ",".join(f"{LOOPBACK}:{node.port}" for node in (self.primary, self.standby))
            self.url = f"postgresql://{USER}:{PASSWORD}@{hosts}/shop"
            self.heal()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    def fail_over(self, name):
        """After "planned", the old primary is back at once, as a read-only standby."""
        old = self.primary
        {"kill": old.kill, "silence": self._freeze, "planned": old.stop}[name]()
        self._promote()
        if name == "planned":
            old.start_as_standby(self.primary)

    def demote(self):
        """The old primary stays up, with its connections, but read-only. Kill it before `heal`."""
        self.primary.set("default_transaction_read_only", "on")
        self._promote()

    def _promote(self):
        old, new = self.primary, self.standby
        new.set("synchronous_standby_names", "")
        new.execute("select pg_promote(wait => false)")
        _until(lambda: not new.execute("select pg_is_in_recovery()"))
        self.primary, self.standby = new, old

    def lag(self):
        """The standby receives nothing more, until `heal`. A failover loses what it has missed."""
        self.standby.set("primary_conninfo", "")
        _until(lambda: not self.primary.execute("select count(*) from pg_stat_replication"))

    def heal(self):
        primary, standby = self.primary, self.standby
        if self._frozen:
            self._signal_frozen(signal.SIGKILL)
            self._frozen = []
            self._note_frozen("")
            standby.kill()
        if not standby.running:
            standby.copy(primary)  # it may have written what the new primary never got
            standby.start_as_standby(primary)
        standby.set("primary_conninfo", primary.conninfo)
        state = "sync" if self._synchronous else "async"
        primary.set("synchronous_standby_names", "*" if self._synchronous else "")
        standbys = "select count(*) from pg_stat_replication where state = 'streaming' and"
        _until(lambda: primary.execute(f"{standbys} sync_state = '{state}'"))
        time.sleep(0.1)  # each process of the server reads the new setting by itself
        position = primary.execute("select pg_current_wal_flush_lsn()::text")
        _until(lambda: primary.execute(f"{standbys} replay_lsn >= '{position}'"))

    def _freeze(self):
        """Each of the server's processes leads a group of its own."""
        self._frozen = [self.primary.pid]
        self._note_frozen(self.primary.pid)
        self._signal_frozen(signal.SIGSTOP)
        children = subprocess.check_output(["pgrep", "-P", str(self.primary.pid)])
        self._frozen += map(int, children.split())
        self._note_frozen(" ".join(map(str, self._frozen)))
        self._signal_frozen(signal.SIGSTOP)

    def _signal_frozen(self, number):
        for pid in self._frozen:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


class _Node(Postgres):
    def __init__(self, config, original=None):
        super().__init__(config)
        self._original = original

    @classmethod
    def in_container(cls):
        return False

    @property
    def shop_url(self):
        """The cluster's database, on this node alone."""
        return self._url("shop")

    @property
    def conninfo(self):
        return f"host={LOOPBACK} port={self.port} user={USER} password={PASSWORD}"

    @property
    def running(self):
        return self._host.running

    @property
    def pid(self):
        return int((self._data / "postmaster.pid").read_text().split()[0])

    @property
    def _data(self):
        return self._host.folder / "data"

    def set(self, name, value):
        self.execute(f"alter system set {name} = '{value}'")
        self.execute("select pg_reload_conf()")

    def copy(self, primary):
        shutil.rmtree(self._data, ignore_errors=True)
        backup = self.program().with_name("pg_basebackup")
        self._host.run([backup, "-D", "data", "-d", primary.conninfo, "-c", "fast", "--no-sync"])

    def start_as_standby(self, primary):
        self._follow(primary)
        self.start()

    def _follow(self, primary):
        (self._data / "standby.signal").touch(0o644)
        (self._data / "postgresql.auto.conf").write_text(f"primary_conninfo = '{primary.conninfo}'")

    def _create_data(self, process, program):
        if not self._original:
            return super()._create_data(process, program)
        self._host = process
        self.copy(self._original)
        return self._follow(self._original)


def _until(is_so):
    deadline = time.monotonic() + _PATIENCE
    while not is_so():
        if time.monotonic() > deadline:
            raise TimeoutError("the PostgreSQL cluster did not settle")
        time.sleep(0.02)
