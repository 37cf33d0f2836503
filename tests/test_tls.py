"""TLS to each server, set up by its driver's URL alone, with certificates on both sides."""

import os

import pytest
import trustme

from semel.errors import SemelError, UsageError
from tests.servers import Postgres, RabbitMQ, Redis
from tests.servers.ports import LOOPBACK
from tests.waiting import eventually


class Secured:
    """A server that also speaks TLS, at `tls_url(ca)`."""

    def __init__(self, files):
        super().__init__()
        self.files = files

    @classmethod
    def in_container(cls):
        return False  # the certificates are files of this machine


class SecuredRabbitMQ(Secured, RabbitMQ):
    def _local(self, program):
        self.tls_port = self._reserve_port()
        self._settings |= {
            "listeners.ssl.default": f"{LOOPBACK}:{self.tls_port}",
            "ssl_options.cacertfile": self.files / "ca.pem",
            "ssl_options.certfile": self.files / "server.pem",
            "ssl_options.keyfile": self.files / "server.key",
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "true",
        }
        return super()._local(program)

    def tls_url(self, ca):
        url = self.url.replace("amqp:", "amqps:").replace(f":{self.port}/", f":{self.tls_port}/")
        client = self.files / "client"
        return f"{url}?cafile={self.files / ca}&certfile={client}.pem&keyfile={client}.key"


class SecuredRedis(Secured, Redis):
    def _local(self, program):
        self.tls_port = self._reserve_port()
        self._settings |= {
            "tls-port": self.tls_port,
            "tls-ca-cert-file": self.files / "ca.pem",
            "tls-cert-file": self.files / "server.pem",
            "tls-key-file": self.files / "server.key",
        }
        return super()._local(program)

    def tls_url(self, ca):
        client = self.files / "client"
        return (
            f"rediss://{LOOPBACK}:{self.tls_port}/0?ssl_ca_certs={self.files / ca}"
            f"&ssl_certfile={client}.pem&ssl_keyfile={client}.key"
        )


class SecuredPostgres(Secured, Postgres):
    def _local(self, program):
        self._settings |= {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_ca_file": "ca.pem"}
        process = super()._local(program)
        data = process.folder / "data"
        for name in ("ca.pem", "server.pem", "server.key"):  # it reads only a key that it owns
            (data / name).write_bytes((self.files / name).read_bytes())
            (data / name).chmod(0o600)
            os.chown(data / name, data.stat().st_uid, data.stat().st_gid)
        (data / "pg_hba.conf").write_text(
            "hostssl all all all md5 clientcert=verify-ca\nhostnossl all all all md5\n"
        )
        return process

    def tls_url(self, ca):
        client = self.files / "client"
        return (
            f"{self.url}?sslmode=verify-full&sslrootcert={self.files / ca}"
            f"&sslcert={client}.pem&sslkey={client}.key"
        )


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other-ca.pem")
    server = authority.issue_cert(LOOPBACK)
    # Not `issue_cert`: Erlang refuses a client's certificate whose extended key usage is critical.
    client = authority.create_child_ca()
    for name, pem in [
        ("server.pem", server.cert_chain_pems[0]),
        ("server.key", server.private_key_pem),
        ("client.pem", client.cert_pem),
        ("client.key", client.private_key_pem),
    ]:
        pem.write_to_path(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "roles", "option"),
    [
        (SecuredRabbitMQ, ["broker"], "cafile"),
        (SecuredRedis, ["broker", "store"], "ssl_ca_certs"),
        (SecuredPostgres, ["store"], "sslrootcert"),
    ],
    ids=["rabbitmq", "redis", "postgres"],
)
async def test_message_passes_over_tls_and_a_wrong_ca_is_named(
    kind, roles, option, certificates, private_server, make_trial
):
    server = private_server(kind(certificates))

    def trial_with(ca, roles):
        trial = make_trial(**dict.fromkeys(roles, server.tls_url(ca)))

        @trial.app.handler("t")
        async def book(payload, ctx):
            trial.book(ctx, payload)

        return trial

    trial = trial_with("ca.pem", roles)
    trial.app.publish_sync("t", "in private")
    await trial.drain()
    assert await trial.ledger() == ["in private"]

    for ca, fault in [
        ("other-ca.pem", "certificate verify failed"),
        ("absent.pem", "No such file"),
    ]:
        for role in roles:
            with pytest.raises(SemelError, match=f"^{role} .*{fault}.* Check .*{option}") as error:
                await trial_with(ca, [role]).drain()
            assert "\n" not in str(error.value) and "swordfish" not in str(error.value)


@pytest.mark.slow
async def test_each_node_of_an_amqps_url_is_checked_by_its_own_name_and_can_take_over(
    certificates, private_server, proxy, make_trial
):
    server = private_server(SecuredRabbitMQ(certificates))
    url = server.tls_url("ca.pem")
    first, second = proxy(url), proxy(url)
    # The certificate is for the address alone, so the node that is listed by name must be refused.
    hosts = f"localhost:{server.tls_port},{LOOPBACK}:{first.port},{LOOPBACK}:{second.port}"
    trial = make_trial(url.replace(f"{LOOPBACK}:{server.tls_port}", hosts))

    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, f"{payload} at attempt {ctx.attempt}")

    second.down()
    async with trial.running(lease=2):
        await trial.app.publish("t", "before")
        await trial.settled(1)
        second.up()
        first.down()
        await trial.app.publish("t", "after")
        await eventually(lambda: trial.tally()["done"] == 2)
    assert await trial.ledger() == ["after at attempt 1", "before at attempt 1"]
    second.down()
    with pytest.raises(UsageError, match=r"localhost:\d+: [^;]*certificate verify failed"):
        await trial.app.publish("t", "refused")


async def test_tls_at_rabbitmqs_plain_port_is_named(rabbitmq_url, make_trial):
    trial = make_trial(rabbitmq_url.replace("amqp://", "amqps://"))
    with pytest.raises(SemelError, match="Check that RabbitMQ serves TLS on that port"):
        await trial.app.publish("t", {})


async def test_postgres_trusts_the_systems_authorities_as_hosted_databases_ask(
    certificates, private_server, make_trial, monkeypatch, caplog
):
    server = private_server(SecuredPostgres(certificates))
    url = f"{server.url}?sslcert={certificates}/client.pem&sslkey={certificates}/client.key"
    for option, more in [
        ("sslrootcert=system", ""),
        ("channel_binding=require", "&sslmode=require"),
    ]:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
        assert await make_trial(store=f"{url}&{option}{more}").store.now()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "other-ca.pem"))
        with pytest.raises(UsageError, match=f"verify failed.*{option.partition('=')[0]}"):
            await make_trial(store=f"{url}&{option}{more}").store.now()
    assert "the driver has no channel_binding" in caplog.text
