"""What a workload is told, and what it can do, while it is recorded with no GPU."""

import json

import pytest

from strata_matrix import ARCHS, MatrixError
from strata_matrix.cards import CARDS, parse_card

KERNEL = """
@triton.jit
def mark(out, CARD: tl.constexpr):
    tl.store(out, 1)
"""
LAUNCH = "import kernels, torch\nkernels.mark[(1,)](out := torch.zeros(1, device='cuda'), {})\n"
QUESTIONS = """
import json, pynvml, torch, triton
pynvml.nvmlInit()
handle, card = pynvml.nvmlDeviceGetHandleByIndex(0), torch.cuda.get_device_properties(0)
told = triton.runtime.driver.active.utils.get_device_properties(0)
print(json.dumps({
    "name": [card.name, pynvml.nvmlDeviceGetName(handle)],
    "capability": [torch.cuda.get_device_capability(), pynvml.nvmlDeviceGetCudaComputeCapability(handle)],
    "memory": [card.total_memory, pynvml.nvmlDeviceGetMemoryInfo(handle).total, torch.cuda.mem_get_info()[1]],
    "count": [torch.cuda.device_count(), pynvml.nvmlDeviceGetCount()],
    "SMs": [card.multi_processor_count, told["multiprocessor_count"]],
    "bus": [card.memory_bus_width, told["mem_bus_width"], pynvml.nvmlDeviceGetMemoryBusWidth(handle)],
    "threads": [card.max_threads_per_multi_processor],
}))
"""


@pytest.fixture
def marking(project):
    return project.write('launches = ["launches.jsonl"]', kernels_py=KERNEL)


def test_each_archs_typical_card_is_a_real_one():
    assert [(arch.card, arch.sm_count) for arch in ARCHS] == [
        (card.name, card.sm_count) for card in (parse_card(arch.card) for arch in ARCHS)
    ]
    assert all(parse_card(card.name) is card for card in CARDS)


def test_a_card_is_named_as_people_type_it():
    assert {parse_card(name).name for name in ("rtx 2080 ti", "RTX2080Ti", " 2080ti ")} == {
        "NVIDIA GeForce RTX 2080 Ti"
    }
    with pytest.raises(MatrixError, match=r"could be any of these cards: .*H100 PCIe"):
        parse_card("H100")
    with pytest.raises(MatrixError, match="has no card 'Voodoo'"):
        parse_card("Voodoo")


def test_torch_triton_and_nvml_agree(marking, capfd):
    assert marking.record("--card", "RTX 3090", run=["-c", QUESTIONS + LAUNCH.format(0)]).status == 0
    answers = json.loads(capfd.readouterr().err.splitlines()[-2])  # a second run has fewer SMs
    expected = {"name": "NVIDIA GeForce RTX 3090", "capability": [8, 6], "memory": 24 << 30, "count": 1}
    expected |= {"SMs": 82, "bus": 384, "threads": 1536}
    assert answers == {name: [value] * len(answers[name]) for name, value in expected.items()}


def test_a_project_names_the_cards_that_it_serves(marking):
    cards = '["H200", "H100 PCIe", { name = "Acme 9", arch = "sm80", sm-count = 56 }]'
    marking.write(f'launches = ["launches.jsonl"]\ncards = {cards}')
    assert marking.record(run=["-c", LAUNCH.format("torch.cuda.get_device_name()")]).status == 0
    recorded = {row["constants"]["CARD"]: row["archs"] for row in marking.rows()}
    assert recorded == {"NVIDIA H200": ["sm90"], "NVIDIA H100 PCIe": ["sm90"], "Acme 9": ["sm80"]}


@pytest.mark.parametrize(("options", "last"), [([], 0), (["--interpret"], 1)])
def test_a_branch_on_a_kernels_output_needs_the_interpreter(marking, options, last):
    program = LAUNCH.format("'first'") + "kernels.mark[(1,)](out, int(out))"
    assert marking.record("--arch", "sm75", *options, run=["-c", program]).status == 0
    assert {row["constants"]["CARD"] for row in marking.rows()} == {"first", last}


def test_a_memory_pool_can_be_used_and_unwrapped_as_dynamo_does(marking):
    program = "import torch\nwith torch.cuda.use_mem_pool(torch.cuda.MemPool()): torch.cuda.use_mem_pool.__wrapped__\n"
    assert marking.record("--arch", "sm75", run=["-c", program + LAUNCH.format(0)]).status == 0


def test_what_needs_a_gpu_names_the_call_and_the_way_on(marking, capfd):
    program = LAUNCH.format(0) + "torch.cuda.current_blas_handle()"
    assert marking.record("--arch", "sm75", run=["-c", program]).status == 1
    error = capfd.readouterr().err.splitlines()[-1]
    assert "torch.cuda.current_blas_handle needs a real GPU" in error
    assert "STRATA_RECORDING is no-gpu" in error
