"""RabbitMQ, with the management API for making virtual hosts quickly."""

import base64
import http.client
import os
import uuid
from contextlib import closing

from tests.servers.container import Container
from tests.servers.local import LocalProcess
from tests.servers.ports import LOOPBACK
from tests.servers.server import PASSWORD, USER, Server

_SETTINGS = {
    "default_user": USER,
    "default_pass": PASSWORD,
    "management_agent.disable_metrics_collector": "true",
}

# Erlang's schedulers spin while idle, which starves the code under test on a small machine.
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"


class RabbitMQ(Server):
    """`config` adds lines to rabbitmq.conf, and `advanced` sets what that file has no name for.

    RabbitMQ({"consumer_timeout": 1000}, advanced={"channel_tick_interval": 200})
    """

    name = "RabbitMQ"
    image = "rabbitmq:4.2-management"
    package = "rabbitmq-server"
    variable = "SEMEL_TEST_RABBITMQ_BIN"
    programs = ("rabbitmq-server",)
    folders = ("usr/lib/rabbitmq/bin",)  # the script on Debian's PATH runs the system's node
    node = "semel@localhost"
    plugins = "rabbitmq_management"
    erlang_flags = _NO_BUSY_WAIT

    def __init__(self, config=None, advanced=None):
        self._settings = _SETTINGS | (config or {})
        self._advanced = advanced or {}

    @property
    def url(self):
        return self._url("")

    def fresh_url(self):
        vhost = f"test-{uuid.uuid4().hex}"
        self.api("PUT", f"vhosts/{vhost}")  # which also gives its maker all permissions
        return self._url(vhost)

    def drop(self, url):
        self.api("DELETE", f"vhosts/{url.rpartition('/')[2]}")

    def kill(self):
        # RabbitMQ saves its list of quorum queues up to a second after declaring one, and a queue
        # that a crash catches in between never works again. Messages are not helped by this.
        if self._host.running:
            self.ctl("eval", "[dets:sync(Table) || Table <- dets:all()].")
        super().kill()

    def ctl(self, *args):
        """Run rabbitmqctl, and return what it prints."""
        return self._host.run(["rabbitmqctl", "--quiet", "--node", self.node, *map(str, args)])

    def api(self, method, path, body=None):
        """Call the management API, which is much quicker than `ctl`, and return the body."""
        headers = {
            "authorization": "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode(),
            "content-type": "application/json",
        }
        with closing(http.client.HTTPConnection(LOOPBACK, self._api_port, timeout=120)) as api:
            api.request(method, f"/api/{path}", body, headers)
            response = api.getresponse()
            text = response.read().decode()
        if response.status >= 400:
            raise http.client.HTTPException(f"{method} {path}: {response.status} {text}")
        return text

    def _url(self, vhost):
        return f"amqp://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/{vhost}"

    def _answers(self):
        try:
            self.api("GET", "health/checks/protocol-listener/amqp")
        except (OSError, http.client.HTTPException):
            return False
        return True

    def _files(self, settings):
        advanced = ", ".join(f"{{{name}, {value}}}" for name, value in self._advanced.items())
        return {
            "rabbitmq.conf": "".join(f"{name} = {value}\n" for name, value in settings.items()),
            "advanced.config": f"[{{rabbit, [{advanced}]}}].\n",
            "enabled_plugins": f"[{self.plugins}].\n",
        }

    def _container(self):
        self._api_port = self._reserve_port()
        files = self._files(self._settings)
        return Container(
            self.image,
            {5672: self.port, 15672: self._api_port},
            environment={"RABBITMQ_NODENAME": self.node, "ERL_AFLAGS": _NO_BUSY_WAIT},
            files={f"/etc/rabbitmq/{name}": text for name, text in files.items()},
        )

    def _local(self, program):
        path = os.pathsep.join([str(program.parent), *os.get_exec_path()])
        epmd_port = self._start_epmd(path)
        process = self._resources.enter_context(LocalProcess("rabbitmq"))
        folder = process.folder
        listeners = {"listeners.tcp.default": f"{LOOPBACK}:{self.port}"}
        if self.plugins:
            self._api_port = self._reserve_port()
            listeners |= {"management.tcp.ip": LOOPBACK, "management.tcp.port": self._api_port}
        for name, text in self._files(self._settings | listeners).items():
            (folder / name).write_text(text)
        environment = {
            "PATH": path,
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_AFLAGS": f"{self.erlang_flags} -kernel inet_dist_use_interface {{127,0,0,1}}",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._reserve_port()),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "absent"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_LOGS": "-",
            "RUNNING_UNDER_SYSTEMD": "true",  # the script then becomes the server, not its parent
        }
        process.define([program], env=environment)
        return process

    def _start_epmd(self, path):
        """Erlang's name server. Left to RabbitMQ, it would be a daemon that outlives the tests."""
        port = self._reserve_port()
        epmd = self._resources.enter_context(LocalProcess("epmd"))
        epmd.define(["epmd", "-address", LOOPBACK, "-port", str(port)], env={"PATH": path})
        epmd.start()
        return port
