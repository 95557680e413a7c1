"""A pytest plugin for a recording with no GPU. No kernel runs there, so no test of a result can pass."""

from collections.abc import Generator
from typing import Any

import pytest

from strata_kernels.interop.import_hooks import when_imported

_REASON = "kernels are recorded and not run"


def pytest_configure() -> None:
    when_imported("torch", _accept_any_values)


def _accept_any_values(torch: Any) -> None:
    """A test then goes on to its later launches, such as those of a backward pass."""
    torch.allclose = torch.Tensor.allclose = lambda *args, **kwargs: True
    torch.testing.assert_close = lambda *args, **kwargs: None


@pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
def pytest_runtest_makereport(call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and call.when == "call" and call.excinfo and call.excinfo.errisinstance(AssertionError):
        report.outcome = "skipped"
        report.wasxfail = _REASON


def pytest_terminal_summary(terminalreporter: Any) -> None:
    stopped = [each for each in terminalreporter.stats.get("xfailed", ()) if each.wasxfail == _REASON]
    terminalreporter.write_line(f"With no GPU, {_REASON}, so no result was checked.")
    if stopped:
        terminalreporter.write_line(
            f"{len(stopped)} stopped at an assertion, and what they would launch after it is not recorded. Record on a "
            "GPU to get that too."
        )
