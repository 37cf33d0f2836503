"""Each driver's table of errors, held against what its library and its server can say."""

import inspect
import sqlite3

import pytest
from redis import exceptions
from redis._parsers import BaseParser

from semel.drivers.redis_errors import REQUEST, kind_of
from semel.drivers.sqlite import KINDS
from semel.errors import Unavailable, UsageError

REPLIES = {
    Unavailable: [
        "BUSY Redis is busy running a script.",
        "CLUSTERDOWN The cluster is down",
        "ERR max number of clients reached",
        "ERR max number of clients + cluster connections reached",
        "ERR problem with LDAP service",
        "ERR Error running script (call to f_1a): @user_script:4: @user_script: 4: -OOM command",
        "IOERR error or timeout connecting to the client",
        "LOADING Redis is loading the dataset in memory",
        "MASTERDOWN Link with MASTER is down",
        "MISCONF Errors writing to the AOF file: No space left on device",
        "NOMASTERLINK Can't SYNC while failing over",
        "NOREPLICAS Not enough good replicas to write.",
        "OOM command not allowed when used memory > 'maxmemory'. script: 1a, on @user_script:4.",
        "READONLY You can't write against a read only replica.",
        "REDIRECT 10.0.0.2:6379",
        "TRYAGAIN Multiple keys request during rehashing of slot",
        "UNBLOCKED the stream key no longer exists",
    ],
    UsageError: [
        "ASK 1 10.0.0.2:6379",
        "CROSSSLOT Keys in request don't hash to the same slot",
        "DENIED Redis is running in protected mode",
        "ERR ACL failure in script: User app has no permissions to run the 'xclaim' command",
        "ERR DB index is out of range",
        "ERR invalid password",
        "ERR unknown command 'EVAL', with args beginning with:",
        "ERR wrong number of arguments for 'auth' command",
        "MOVED 1 10.0.0.2:6379",
        "NOAUTH Authentication required.",
        "NOPERM this user has no permissions to run the 'xadd' command",
        "NOPROTO unsupported protocol version",
        "WRONGPASS invalid username-password pair or user is disabled.",
    ],
    None: [
        "BUSYGROUP Consumer Group name already exists",
        "BUSYKEY Target key name already exists.",
        "EXECABORT Transaction discarded because of previous errors.",
        "INVALIDOBJ Corrupted HLL object detected",
        "NOGROUP No such key 'OOM' or consumer group 'READONLY'",
        "NOSCRIPT No matching script. Please use EVAL.",
        "NOTBUSY No scripts in execution right now.",
        "UNKILLABLE The busy script was sent by a master instance",
        "WRONGTYPE Operation against a key holding the wrong kind of value",
    ],
}
PARSED = {reply: BaseParser.parse_error(reply) for each in REPLIES.values() for reply in each}


@pytest.mark.parametrize("raised_as", REPLIES)
def test_each_reply_of_redis_has_its_kind(raised_as):
    kinds = {reply: kind_of(PARSED[reply]).raised_as for reply in REPLIES[raised_as]}
    assert kinds == dict.fromkeys(REPLIES[raised_as], raised_as)


def test_every_error_prefix_that_redis_py_knows_is_among_those_replies():
    assert set(BaseParser.EXCEPTION_CLASSES) <= {reply.split()[0] for reply in PARSED}


def test_every_exception_of_redis_py_has_a_kind_or_is_of_a_feature_that_semel_never_uses():
    unused = (
        *(exceptions.RedisClusterException, exceptions.LockError, exceptions.PubSubError),
        *(exceptions.WatchError, exceptions.ModuleError, exceptions.NoSuchFieldsetError),
        *(exceptions.ChildDeadlockedError, exceptions.IncorrectPolicyType),
    )
    bases = {exceptions.RedisError, exceptions.ResponseError, exceptions.ClusterError}
    of_replies = set(map(type, PARSED.values()))
    rest = {
        name: kind_of(each("text"))
        for name, each in inspect.getmembers(exceptions, inspect.isclass)
        if issubclass(each, Exception)
        and not issubclass(each, unused)
        and each not in bases | of_replies
    }
    assert {name: kind.raised_as for name, kind in rest.items()} == {
        "AuthorizationError": UsageError,
        "ConnectionError": Unavailable,
        "DataError": REQUEST.raised_as,
        "InvalidResponse": Unavailable,
        "MaxConnectionsError": Unavailable,
        "TimeoutError": Unavailable,
    }


def test_a_reply_that_only_resembles_a_listed_one_is_unknown():
    for reply in ("OOMPH no", "ERR the key OOM is odd", "NEWCODE something else"):
        assert kind_of(BaseParser.parse_error(reply)) is None


def test_every_primary_result_code_of_sqlite_has_a_kind():
    never_returned = {sqlite3.SQLITE_EMPTY, sqlite3.SQLITE_FORMAT}
    errors = set(range(sqlite3.SQLITE_ERROR, sqlite3.SQLITE_NOTICE)) - never_returned
    assert {code for code in KINDS if code < 256} == errors
