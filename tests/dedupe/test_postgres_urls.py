"""A URL that psql takes works, or the option that cannot be honoured is named."""

import asyncio
import socket
from urllib.parse import quote, urlsplit

import pytest

from semel.drivers.urls import redacted
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import fetch
from tests.servers import Postgres
from tests.servers.ports import LOOPBACK
from tests.servers.server import PASSWORD, USER

HARMLESS = (
    "connect_timeout=5&keepalives=1&keepalives_idle=31&keepalives_interval=7&keepalives_count=3"
    "&tcp_user_timeout=9000&channel_binding=prefer&gssencmode=disable&application_name=shop"
    "&fallback_application_name=shop&target_session_attrs=read-write&sslnegotiation=postgres"
    "&sslmode=prefer&sslcompression=0&sslsni=1&sslcertmode=allow&client_encoding=auto"
    "&load_balance_hosts=disable&gssdelegation=0&replication=false&krbsrvname=postgres&requiressl=0"
)


@pytest.fixture
def store_url(postgres_url):
    return postgres_url


async def test_libpqs_client_options_are_taken_behind_a_pooler_too(
    store_url, pgbouncer_url, connect
):
    for url in (store_url, pgbouncer_url):
        await connect(f"{url}?{HARMLESS}").migrate()


async def test_keepalives_reach_the_socket(store, store_url, connect):
    transaction = await connect(f"{store_url}?keepalives_interval=7").effects.begin()
    tcp = transaction.connection()._transport.get_extra_info("socket")
    assert tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7
    await transaction.rollback()


async def test_connect_timeout_ends_the_wait_for_a_silent_server(connect):
    with socket.create_server((LOOPBACK, 0)) as silent:
        url = f"postgresql://{LOOPBACK}:{silent.getsockname()[1]}/db?connect_timeout=1"
        with pytest.raises(Unavailable):
            await asyncio.wait_for(connect(url).now(), 8)


async def test_server_settings_in_the_url_apply(store, store_url, connect):
    for query in (
        "search_path=a,b",
        "options=-c%20search_path%3Da,b",
        "options=-c+search_path=a,b",
    ):
        assert await fetch(connect(f"{store_url}?{query}"), "show search_path") == [("a,b",)]


async def test_parts_of_the_url_may_come_as_options_or_from_a_service(
    store_url, connect, tmp_path, monkeypatch
):
    port, database = urlsplit(store_url).port, store_url.rpartition("/")[2]
    parts = f"user={USER}&password={PASSWORD}&port={port}&dbname={database}"
    services = tmp_path / "services"
    services.write_text(f"[shop]\nhost={LOOPBACK}\n" + parts.replace("&", "\n"))
    monkeypatch.setenv("PGSERVICEFILE", str(services))
    await connect().migrate()
    for url in (
        f"postgresql:///?host={LOOPBACK}&{parts}",
        f"postgres://nobody@{LOOPBACK}:1?{parts}",
        f"postgresql://localhost?hostaddr={LOOPBACK}&{parts}",
        "postgresql://?service=shop",
        f"postgresql://{USER}:{PASSWORD}@/{database}?host={LOOPBACK}:{port}",
    ):
        assert await connect(url).workers.members() == []


async def test_password_may_hold_what_psql_takes_unescaped(store, store_url, connect):
    name = store_url.rpartition("/")[2]
    await store.effects.execute(f"create role {name} login password 'a#b?c+d:e'", ())
    assert await connect(store_url.replace(f"{USER}:{PASSWORD}", f"{name}:a#b?c+d:e")).now()


async def test_refused_option_is_named(store_url, connect):
    for option in (
        *("conect_timeout=5", "connect_timeout=soon", "pgbouncer=true", "work_mem=lots"),
        *("sslmode=maybe", "sslmode=require", "target_session_attrs=best", "service=absent"),
        *("gssencmode=require", "require_auth=scram-sha-256", "requirepeer=postgres"),
        *("channel_binding=require", "sslcrldir=/crl", "sslcertmode=require"),
        *("sslrootcert=system&sslmode=require", "keepalives_count=100000"),
    ):
        with pytest.raises(UsageError) as refusal:
            await connect(f"{store_url}?{option}").now()
        fault = str(refusal.value).partition(option)[2]
        assert option.partition("=")[0].removesuffix("_count") in fault
        assert PASSWORD not in str(refusal.value)


async def test_unknown_option_ends_a_command_with_status_2(
    pgbouncer_url, store_url, processes, tmp_path
):
    (tmp_path / "shop.py").write_text("import semel\napp = semel.App('shop')")
    commands = [
        processes.semel("status", "--app", "shop:app", SEMEL_STORE=f"{url}?conect_timeout=5")
        for url in (store_url, pgbouncer_url)
    ]
    for command in commands:
        assert await command.exited() == 2
        assert command.log.count("conect_timeout") == 2 and "unavailable" not in command.log


class PostgresOnSocket(Postgres):
    @classmethod
    def in_container(cls):
        return False

    def _arguments(self, **more):
        return super()._arguments(**more | {"unix_socket_directories": "."})

    def _local(self, program):
        process = super()._local(program)
        self.folder = str(process.folder / "data")
        return process


async def test_unix_socket_works_and_its_absence_is_an_outage(private_server, connect):
    server = private_server(PostgresOnSocket())
    login = f"postgresql://{USER}:{PASSWORD}@"
    urls = [
        f"{login}{quote(server.folder, safe='')}:{server.port}/postgres",
        f"{login}:{server.port}/postgres?host={server.folder}",
        f"{login}localhost/postgres?host={server.folder}&port={server.port}&sslmode=require",
    ]
    for url in urls:
        store = connect(url)
        await store.migrate()
        assert await fetch(store, "select inet_server_addr()") == [(None,)]
    server.stop()
    with pytest.raises(Unavailable):
        await connect(urls[0]).now()


@pytest.mark.parametrize("scheme", ["postgresql", "amqps", "redis", "postgresql+asyncpg"])
def test_url_is_shown_as_it_is_but_for_its_secrets(scheme):
    for rest, shown in {
        "user@host/db": "user@host/db",
        "user@host:5432/db?sslmode=require": "user@host:5432/db?sslmode=require",
        "[::1]:5432/db": "[::1]:5432/db",
        "user:hunter2@host/db": "user:***@host/db",
        ":hunter2@host": ":***@host",
        "user@server:hunter2@host": "user@server:***@host",
        "user:hun@t/e?r#2@host": "user:***@host",
        "user:hun://ter2@host": "user:***@host",
        "user:hunpassword=ter2@host": "user:***",
        "host/db?password=hun ter&2&sslmode=require": "host/db?password=***&sslmode=require",
        "host:5432/db?password=hunter@2": "host:***",
        "host?sslpassword=a&oauth_client_secret=b": "host?sslpassword=***&oauth_client_secret=***",
    }.items():
        assert redacted(f"{scheme}://{rest}") == f"{scheme}://{shown}"


def test_password_is_hidden_in_what_is_no_url():
    for text in ("user:hunter2@host", "redis:/u:hunter2@host", "host=db password = 'a hunter2'"):
        assert "hunter2" not in redacted(text)
