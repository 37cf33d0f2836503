"""Three RabbitMQ nodes on loopback, which fail on demand."""

import os
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress

from tests.servers.ports import LOOPBACK
from tests.servers.rabbitmq import RabbitMQ
from tests.servers.server import PASSWORD, USER

_NAMES = [f"semel{number}@localhost" for number in (1, 2, 3)]
_PATIENCE = 150

_CLIENTS = "length(rabbit_networking:local_connections())"
_QUEUES = "[amqqueue:get_pid(Q) || Q <- rabbit_amqqueue:list(), amqqueue:is_quorum(Q)]"
# The state of each quorum queue's member on the node that evaluates this.
_STATES = f"""[case ets:lookup(ra_state, Name) of [Row] -> element(2, Row); [] -> absent end
    || {{Name, _}} <- {_QUEUES}]"""
_LEADERS = f"length([leader || leader <- {_STATES}])"
_IS_WHOLE = f"""length([N || N <- nodes(), rabbit:is_running(N)]) =:= 2 andalso
    lists:all(fun(State) -> lists:member(State, [leader, follower]) end, {_STATES})"""


class RabbitMQCluster:
    """Runs from `with` to its end. Every method blocks.

    The faults strike the node with the most clients, or if they say so the one that leads the most
    queues. `net_ticktime` is how long the nodes wait for a silent one; RabbitMQ's default is 60.
    """

    faults = ("kill", "kill-leader", "silence", "silence-leader", "planned")

    def __init__(self, net_ticktime=4):
        self._net_ticktime = net_ticktime
        self._failed = None

    def __enter__(self):
        cookie = secrets.token_hex(16)
        with ExitStack() as resources:
            self.nodes = []
            for name in _NAMES:
                first = self.nodes[0] if self.nodes else None
                node = _Node(name, cookie, self._net_ticktime, first)
                self.nodes.append(resources.enter_context(node))
                if not first:  # alone, or each might found a cluster of its own
                    node.wait()
            self._wait_until_whole()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    @property
    def url(self):
        hosts = ",".join(f"{LOOPBACK}:{node.port}" for node in self.nodes)
        return f"amqp://{USER}:{PASSWORD}@{hosts}/"

    @property
    def survivor_url(self):
        """Of one node that has not been struck."""
        port = next(node.port for node in self.nodes if node is not self._failed)
        return f"amqp://{USER}:{PASSWORD}@{LOOPBACK}:{port}/"

    def fail_over(self, fault):
        """The other nodes can be reached all along, so this returns once the fault has struck."""
        assert fault in self.faults and not self._failed
        count = _LEADERS if fault.endswith("leader") else _CLIENTS
        node = self._failed = max(self.nodes, key=lambda node: int(node.evaluate(count)))
        if fault == "planned":  # one step of a rolling restart
            node.evaluate("rabbit_maintenance:drain()")
            node.stop()
            return
        node.evaluate("[dets:sync(Table) || Table <- dets:all()]")  # see `RabbitMQ.kill`
        if "silence" in fault:
            node.freeze()
        else:
            node.kill()

    def heal(self):
        node, self._failed = self._failed, None
        node.kill()  # a silent machine comes back by a reboot
        node.start()
        self._wait_until_whole()

    def _wait_until_whole(self):
        for node in self.nodes:
            node.wait(_IS_WHOLE)


class _Node(RabbitMQ):
    """`start` does not wait, so that several nodes can boot at once."""

    plugins = ""

    def __init__(self, name, cookie, net_ticktime, first):
        super().__init__()
        self.node, self._cookie, self._first = name, cookie, first
        self._settings = {
            "default_user": USER,
            "default_pass": PASSWORD,
            "net_ticktime": net_ticktime,
        }
        if first:
            self._settings |= {
                "cluster_formation.peer_discovery_backend": "classic_config",
                "cluster_formation.classic_config.nodes.1": first.node,
                "cluster_formation.classic_config.nodes.2": name,
            }
        self.erlang_flags += " +S 1:1 +SDcpu 1:1 +SDio 2"
        self.erlang_flags += " -aten poll_interval 500"  # how soon a silent leader is replaced

    @classmethod
    def in_container(cls):
        return False

    def evaluate(self, expression):
        """Evaluate Erlang on the node, for a fraction of the processor time that `ctl` takes."""
        call = f"""
            {{ok, Tokens, _}} = erl_scan:string("{expression}."),
            {{ok, Parsed}} = erl_parse:parse_exprs(Tokens),
            {{value, Value, _}} = rpc:call('{self.node}', erl_eval, exprs, [Parsed, []], 60000),
            io:format("~w", [Value]), halt()."""
        name = f"ask{secrets.token_hex(4)}@localhost"
        flags = ["-noshell", "-hidden", "-boot", "no_dot_erlang", "-start_epmd", "false"]
        ticks = ["-kernel", "net_ticktime", str(self._settings["net_ticktime"])]
        return self._host.run(["erl", *flags, *ticks, "-sname", name, "-eval", call])

    def wait(self, condition="true"):
        deadline = time.monotonic() + _PATIENCE
        while not (self._listens() and self._holds(f"rabbit:is_running() andalso {condition}")):
            if not self._host.running or time.monotonic() > deadline:
                raise RuntimeError(f"{self.node} is not ready:\n{self._host.log()[-4000:]}")
            time.sleep(0.2)

    def freeze(self):
        os.kill(int(self.evaluate("list_to_integer(os:getpid())")), signal.SIGSTOP)

    def kill(self):
        self._host.signal(self.kill_signal)

    def _local(self, program):
        process = super()._local(program)
        cookie = process.folder / ".erlang.cookie"  # 4.x cannot find its peers with -setcookie
        cookie.write_text(self._cookie)
        cookie.chmod(0o400)
        return process

    def _holds(self, condition):
        with suppress(RuntimeError):
            return self.evaluate(condition) == "true"

    def _listens(self):
        with socket.socket() as trial:
            return trial.connect_ex((LOOPBACK, self.port)) == 0

    def _answers(self):
        return True

    def _start_epmd(self, path):
        """Nodes on one host find each other through one name server."""
        self.epmd_port = self._first.epmd_port if self._first else super()._start_epmd(path)
        return self.epmd_port
