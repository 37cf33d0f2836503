from decimal import Decimal
from typing import Annotated, Any, Literal, NewType

import msgspec
import pytest

from semel.messages.type_names import name_of, type_named

Cents = NewType("Cents", int)


class Charge(msgspec.Struct):
    class Part(msgspec.Struct): ...


@pytest.mark.parametrize(
    "annotation",
    [
        int,
        Any,
        Cents,
        Charge.Part,
        list[Charge] | None,
        dict[str, tuple[Decimal, ...]],
        Literal["a"],
    ],
)
def test_stored_name_leads_back_to_its_type(annotation):
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(name_of(annotation)))
    assert type_named(stored, "") == annotation


def test_type_of_a_script_is_found_in_the_apps_module():
    assert type_named("__main__:Charge", __name__) is Charge


def test_no_type_is_guessed_and_nothing_else_is_looked_up():
    class Local: ...

    names = name_of(Local), name_of(Annotated[int, msgspec.Meta(gt=0)]), "this:s", "os:getcwd"
    for name in (*names, None, 1, [], {}, ["os:environ", ["HOME"]]):
        assert type_named(name, "") is None
