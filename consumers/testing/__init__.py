"""Test an app on the real runtime, with no server: message by message, and through crashes."""

from semel.testing.crashes.report import CrashReport, CrashTestFailed
from semel.testing.crashes.trials import crashtest
from semel.testing.harness import Harness, Result, Timer

__all__ = ["CrashReport", "CrashTestFailed", "Harness", "Result", "Timer", "crashtest"]
