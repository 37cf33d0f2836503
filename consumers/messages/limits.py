"""The sizes that semel refuses to go beyond."""

from typing import Any

from msgspec import Struct

from semel.errors import NonRetryable


class Limits(Struct, frozen=True):
    """Each is the `App` option of the same name."""

    max_body: int = 16 * 2**20
    max_nesting: int = 200
    max_step_result: int = 2**20

    def check_body(self, body: bytes | bytearray, what: str = "body") -> None:
        if len(body) > self.max_body:
            raise NonRetryable(
                "too-large",
                f"the {what} is over max_body, {self.max_body} bytes. "
                "Send less, or raise App(max_body=).",
            )

    def check_nesting(self, value: Any) -> None:
        level = [value]
        for _ in range(self.max_nesting + 1):
            containers = [each for each in level if type(each) in (dict, list, tuple)]
            if not containers:
                return
            level = [
                item
                for each in containers
                for item in (each.values() if type(each) is dict else each)
            ]
        raise self.too_deep()

    def too_deep(self) -> NonRetryable:
        return NonRetryable(
            "too-large",
            f"the payload is nested deeper than max_nesting, {self.max_nesting} levels. "
            "Flatten it, or raise App(max_nesting=).",
        )
