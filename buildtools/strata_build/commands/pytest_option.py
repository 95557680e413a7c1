"""`pytest --strata-record`. Every run of pytest imports this, so it imports nothing until that option is given."""

import os
import sys
from typing import Any

import pytest


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("strata-kernels")
    group.addoption(
        "--strata-record", action="store_true", help="record these tests' kernels, as the project's workload"
    )
    group.addoption("--strata-arch", metavar="LIST", help="record for these archs; default: all of the project's")
    group.addoption("--strata-out", metavar="FILE", help="the recording; default: the project's first")


@pytest.hookimpl(tryfirst=True)  # type: ignore[untyped-decorator]
def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> None:
    """The tests run in other processes, one for each arch. This one stops before any conftest.py can import torch."""
    options = early_config.known_args_namespace
    if not options.strata_record or os.environ.get("STRATA_RECORDING"):
        return
    from strata_build.commands.main import main

    if capture := early_config.pluginmanager.get_plugin("capturemanager"):
        capture.suspend_global_capture(in_=True)
    record = ["record", "--arch", options.strata_arch or "all"]
    record += ["--out", options.strata_out] if options.strata_out else []
    sys.exit(main([*record, "--", sys.executable, "-m", "pytest", *early_config.invocation_params.args]))
