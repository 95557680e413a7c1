"""The part of triton_suite.py that runs inside pytest."""

import contextlib
import faulthandler
import importlib
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from plain_replay import replay_plain_triton

import strata_kernels
from strata_build.simulator.card import simulate_card
from strata_kernels.interop.card_figures import torch_properties
from strata_kernels.interop.triton.plain_kernel import compiles_in_a_child
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for, parse_archs

SETTINGS = json.loads(os.environ["SUITE"])
FOLDER = Path(SETTINGS["folder"])
_SEED = 21
_SECONDS = 60 if SETTINGS["mode"].startswith("plain") else 180
_result = {}


def pytest_configure(config):
    real_properties = torch.cuda.get_device_properties
    mode = SETTINGS["mode"]
    if mode.startswith("plain-"):
        replay_plain_triton(mode.removeprefix("plain-"))
        _survive_aborts()
    elif mode.startswith("simulated-"):
        simulate_card(Device.typical(*parse_archs(mode.removeprefix("simulated-"))))
        strata_kernels.activate()
        figures = SimpleNamespace(**torch_properties(Device.typical(arch_for(90))))
        real_properties = lambda device=None: figures  # noqa: E731
    elif mode != "native":
        os.environ["STRATA_KERNELS_AS"] = mode
        strata_kernels.activate()
    torch.cuda.get_device_properties = real_properties
    for name in ("is_hip_rdna3", "is_hip_rdna4"):  # the tests may be of a later Triton than the installed one
        vars(importlib.import_module("triton._internal_testing")).setdefault(name, lambda: False)


def _survive_aborts():
    own = triton.compile

    def compile_safely(src, target=None, options=None):
        def attempt():
            with contextlib.suppress(Exception):  # it is raised again below, where the test may expect it
                own(src, target, options)

        if not compiles_in_a_child(attempt):
            raise RuntimeError("Triton's compiler aborted")
        return own(src, target, options)

    triton.compiler.compile = compile_safely


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if not session.items:
        pytest.exit("no test was collected", 1)
    items = sorted(session.items, key=lambda item: item.nodeid)
    random.Random(_SEED).shuffle(items)
    for listing in SETTINGS["only"]:
        wanted = set(Path(listing).read_text().splitlines())
        items = [item for item in items if item.nodeid in wanted]
    for index, item in enumerate(items[: SETTINGS["count"]]):
        file = FOLDER / f"{index:05}.json"
        _result.update(test=item.nodeid, outcome="crashed", error="its process died, or ran out of time", line="")
        try:
            with file.open("x") as claim:
                json.dump(_result, claim)
        except FileExistsError:
            continue
        _result.update(outcome="passed", error="")
        torch.manual_seed(_SEED)
        faulthandler.dump_traceback_later(_SECONDS, exit=True, file=sys.__stderr__)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        file.write_text(json.dumps(_result))
        if _result["outcome"] == "failed":
            torch.cuda.synchronize()  # after a fault on the GPU, this ends the process
    (FOLDER / "done").touch()
    os._exit(0)


def pytest_runtest_makereport(item, call):
    if not call.excinfo:
        return
    if call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
        _result.update(outcome="skipped")
        return
    own = [entry for entry in call.excinfo.traceback if Path(entry.path) == item.path]
    line = str(own[-1].statement) if own else ""
    _result.update(outcome="failed", error=f"{call.excinfo.typename}: {call.excinfo.value}"[:1000], line=line)
