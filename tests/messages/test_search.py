import gzip
import json
import random
import zlib
from dataclasses import dataclass
from urllib.parse import quote, quote_plus

import pytest

from semel import UsageError
from semel.messages.search import Search

NAME = "Zoë O'Neil/Groß@x.example"


@dataclass
class Customer:
    name: object


SPELLINGS = {
    "text": str,
    "upper case": str.upper,
    "decomposed": lambda text: text.replace("ë", "e\u0308"),
    "utf-8": lambda text: b"\xff" + text.encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "utf-16": lambda text: text.encode("utf-16"),
    "json": json.dumps,
    "json of php": lambda text: json.dumps(text).replace("/", r"\/"),
    "json all escaped": lambda text: "".join(f"\\u{ord(char):04X}" for char in text),
    "json in json in an error": lambda text: repr(json.dumps(json.dumps(text))),
    "ascii": lambda text: ascii(text + '"'),
    "repr of bytes": lambda text: repr(text.encode()),
    "url": lambda text: quote(text, safe=""),
    "query": quote_plus,
    "gzip": lambda text: gzip.compress(json.dumps(text).encode()),
    "zlib twice": lambda text: zlib.compress(zlib.compress(text.encode())),
    "second member": lambda text: gzip.compress(b"x") + gzip.compress(text.encode()),
    "wrong checksum": lambda text: gzip.compress(text.encode())[:-8] + bytes(8),
    "name in a map": lambda text: [{"a": {text: None}}],
    "model": lambda text: Customer({Customer.__name__: (text,)}),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_text_is_found_however_it_is_spelled(spell):
    assert Search(NAME).is_in(spell(f"to {NAME}."))
    assert not Search(NAME).is_in(spell(f"to {NAME.replace('N', 'M')}."))


def test_characters_beyond_the_basic_plane_are_found_in_their_escapes():
    assert all(Search("ann 🙂").is_in(spell("ann 🙂")) for spell in (json.dumps, ascii, quote))


def test_a_text_is_found_where_a_large_compressed_body_is_cut_into_pieces():
    noise = random.Random(1).randbytes(9000)
    for place in range(8150, 8200):
        assert Search(NAME).is_in(zlib.compress(noise[:place] + NAME.encode() + noise, 0))


@pytest.mark.parametrize("text", ["a%c_", "a.*d", "[a]bcd", "%a+d", r"ab\d"])
def test_no_character_is_a_wildcard(text):
    assert not Search(text).is_in("abcd", "ab1")
    assert Search(text).is_in(f"<{text}>")


def test_a_models_own_names_are_no_data_and_one_may_hold_itself():
    customer = Customer([12345, None, True])
    customer.name.append(customer)
    found = [text for text in ("2345", "name", "none", "true") if Search(text).is_in(customer)]
    assert found == ["2345"]


@pytest.mark.parametrize("text", ["", "     ", " zoe\n", None])
def test_a_short_text_is_refused_without_being_quoted(text):
    with pytest.raises(UsageError, match="under 4 characters") as refusal:
        Search(text)
    assert "zoe" not in str(refusal.value)
