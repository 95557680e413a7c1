"""Tests one installed cell at the highest evidence level that this machine allows, and reports that level."""

import contextlib
import json
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("comparing")

import evidence  # noqa: E402
import machines  # noqa: E402

from strata_kernels.ops import _repeating, _wheel  # noqa: E402

MACHINE = pytest.StashKey[machines.Machine]()
LEDGER = pytest.StashKey[evidence.Ledger]()


def pytest_addoption(parser):
    parser.addoption("--cell", help="the installed cell to test, such as sm75-cu12; needless if there is only one")
    parser.addoption("--evidence", type=Path, metavar="FILE", help="write the level of each op and kernel as JSON")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "op(name, evidence=True, through=None): runs this op, and the op `through`; as evidence, against its reference",
    )
    config.addinivalue_line("markers", "gpu(reason): can be neither simulated nor interpreted")
    config.addinivalue_line("markers", "launcher: needs the real launcher, which the interpreter does not use")
    machine = config.stash[MACHINE] = machines.best_for(config.getoption("--cell"))
    ledger = config.stash[LEDGER] = evidence.Ledger(machine)
    config.pluginmanager.register(ledger)
    recorded = evidence.RecordingCache(machine.cache, ledger)
    _wheel.cache = lambda: recorded
    _wheel.DEVICE_TYPE = machine.device.type


def pytest_report_header(config):
    machine = config.stash[MACHINE]
    return f"{machine.manifest.cell}: {machine.level}, because {machine.reason}"


def pytest_sessionfinish(session):
    if path := session.config.getoption("--evidence"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(session.config.stash[LEDGER].document(), indent=2) + "\n")


def pytest_unconfigure(config):
    if LEDGER in config.stash and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
        reporter.write_line(config.stash[LEDGER].table())


@pytest.fixture
def manifest(request):
    return request.config.stash[MACHINE].manifest


@pytest.fixture
def simulator(request):
    """None, unless that is what runs the kernels."""
    return request.config.stash[MACHINE].simulator


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if tensor.dtype == torch.bool:
            return tensor.fill_(True)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    return poisoned


@pytest.fixture
def device(request, monkeypatch):
    """Where tensors go. It skips what this machine cannot run, draws a new seed, and poisons what the ops allocate."""
    machine = request.config.stash[MACHINE]
    if reason := machine.why_not(*evidence.subject(request.node), request.node.get_closest_marker):
        pytest.skip(reason)
    print(f"torch.manual_seed({torch.seed()})")
    _repeating.RECIPES.clear()  # so that the ledger sees this test's launches
    if "torch_conventions" not in request.node.nodeid:
        for name in ("new_empty", "new_empty_strided"):
            monkeypatch.setattr(torch.Tensor, name, _poisoning(getattr(torch.Tensor, name)))
        allocator = _repeating._allocator
        monkeypatch.setattr(_repeating, "_allocator", lambda device: _poisoning(allocator(device)))
    with machine.simulator.apart() if machine.simulator else contextlib.nullcontext(()) as events:
        yield machine.device
    if events:
        pytest.fail("\n".join(map(str, events)), pytrace=False)  # a launch that was skipped raises nothing


@pytest.fixture
def randn(device, dtype):
    return lambda *shape, scale=1.0: (torch.randn(shape, device=device) * scale).to(dtype)
