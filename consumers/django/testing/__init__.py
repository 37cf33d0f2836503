"""Test the project's handlers: in the test's own transaction, and through crashes."""

from semel.django.testing.harness import Harness
from semel.testing import crashtest

__all__ = ["Harness", "crashtest"]
