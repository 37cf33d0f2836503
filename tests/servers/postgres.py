"""PostgreSQL, with fsync on."""

import asyncio
import os
import pwd
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import asyncpg

from tests.servers.container import Container
from tests.servers.local import LocalProcess
from tests.servers.ports import LOOPBACK
from tests.servers.server import PASSWORD, USER, Server

_SETTINGS = {"fsync": "on", "max_connections": 200}

# Passwords are checked, but by md5: SCRAM's key stretching would slow every connection.
_INITDB = ["--auth=md5", "--encoding=UTF8", "--locale=C", "--no-sync"]


class Postgres(Server):
    """`config` adds to or overrides the settings of postgresql.conf."""

    name = "PostgreSQL"
    image = "postgres:17"
    package = "postgresql"
    variable = "SEMEL_TEST_POSTGRES_BIN"
    programs = ("postgres",)
    folders = ("usr/lib/postgresql/*/bin",)

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave
    kill_signal = signal.SIGQUIT  # a crash of all its processes; SIGKILL would reach only one

    def __init__(self, config=None):
        self._settings = _SETTINGS | (config or {})

    @property
    def url(self):
        return self._url("postgres")

    def fresh_url(self):
        database = f"test_{uuid.uuid4().hex}"
        self.execute(f"create database {database}")
        return self._url(database)

    def drop(self, url):
        self.execute(f"drop database if exists {url.rpartition('/')[2]} with (force)")

    def _url(self, database):
        return f"postgresql://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/{database}"

    def execute(self, sql):
        """Run one statement, and return its first value."""

        async def execute():
            connection = await asyncpg.connect(self.url, ssl=False)
            try:
                return await connection.fetchval(sql)
            finally:
                await connection.close()

        # On a thread, because the caller's own may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, execute()).result()

    def _answers(self):
        try:
            self.execute("select 1")
        except (OSError, asyncpg.CannotConnectNowError, asyncpg.PostgresConnectionError):
            return False
        return True

    def _container(self):
        environment = {
            "POSTGRES_USER": USER,
            "POSTGRES_PASSWORD": PASSWORD,
            "POSTGRES_HOST_AUTH_METHOD": "md5",
            "POSTGRES_INITDB_ARGS": " ".join(_INITDB),
        }
        command = ["postgres", *self._arguments()]
        return Container(self.image, {5432: self.port}, command, environment)

    def _local(self, program):
        process = self._resources.enter_context(LocalProcess("postgres", self.kill_signal))
        arguments = self._arguments(
            listen_addresses=LOOPBACK, port=self.port, unix_socket_directories=""
        )
        process.define([program, "-D", "data", *arguments], **_unprivileged_owner(process.folder))
        self._create_data(process, program)
        return process

    def _create_data(self, process, program):
        password = process.folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        initdb = program.with_name("initdb")
        process.run([initdb, "-D", "data", "-U", USER, "--pwfile", password, *_INITDB])

    def _arguments(self, **more):
        return [f"--{name}={value}" for name, value in (self._settings | more).items()]


def _unprivileged_owner(folder):
    """PostgreSQL refuses to run as root: give the folder away, and return options for Popen."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
