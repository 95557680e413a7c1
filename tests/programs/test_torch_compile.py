"""torch.compile, recorded with no GPU and served on the stand-in driver."""

import base64
import json
import shutil
import struct
import zlib

import pytest

from strata_kernels.format.entries import InductorEntry
from support.projects import PROGRAMS, Project, strata_build

ONE_IDIOM = "with_the_programs_own_kernel"


def recorded_for(arch, folder, *idioms):
    project = Project(shutil.copytree(PROGRAMS, folder / "programs"))
    project.script = project.folder / "compiled_idioms.py"
    result = project.record("--arch", arch, run=[project.script, *idioms])
    assert result.status == 0, result.err
    assert "cannot be recorded" not in result.err, result.err
    project.manifest = project.built(arch)
    return project


@pytest.fixture(scope="module")
def turing(tmp_path_factory):
    return recorded_for("sm75", tmp_path_factory.mktemp("compiled"))


def test_it_is_served_with_no_compiler_no_benchmark_and_no_code_generation(turing, machine):
    result = machine.serve(turing.manifest, turing.script)
    assert result.returncode == 0, result.stderr
    assert "graphs generated: 0" in result.stdout
    assert {call.name for call in machine.calls("launch")} == {each.entry for each in turing.manifest.variants()}
    assert [path for kind in ("so", "cubin", "ttir") for path in machine.caches.rglob(f"*.{kind}")] == []


def test_the_programs_own_bf16_product_gets_turings_tensor_cores(turing):
    assert {variant.tensor_cores for variant in turing.manifest.variants() if variant.entry == "product"} == {True}


def test_a_newer_gpu_that_generates_a_graph_again_chooses_the_replayed_cards_attention(turing, machine):
    env = {"STRATA_KERNELS_AS": "sm75", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}
    result = machine.serve(turing.manifest, turing.script, "over_several_lengths", gpu=90, **env)
    assert result.returncode == 0, result.stderr
    assert any("efficient_attention" in call.name for call in machine.calls("launch"))


def test_an_edited_kernel_inside_a_compiled_region_is_a_miss(turing, machine, tmp_path):
    edited = Project(shutil.copytree(turing.folder, tmp_path / "edited"))
    edited.edit("compiled_idioms.py", "tl.dot(left, right)", "-tl.dot(left, right)")
    assert "MissError: The source of" in machine.serve(turing.manifest, edited.folder / turing.script.name).stderr
    assert "product" not in {call.name for call in machine.calls("launch")}


def test_another_torch_release_is_a_miss_that_says_so(turing, machine, tmp_path):
    (script := tmp_path / "other.py").write_text(
        f"import runpy, torch\ntorch.__version__ = type(torch.__version__)('2.13.99')\n"
        f"runpy.run_path({str(turing.script)!r}, run_name='__main__')"
    )
    assert "and this is torch 2.13.99. Install that release" in machine.serve(turing.manifest, script).stderr


def test_an_earlier_releases_graphs_are_not_read_and_its_kernels_are_served(turing, machine, tmp_path, monkeypatch):
    def as_earlier(kind, part, *rest):
        return InductorEntry(kind, part.replace("graph", "inductor"), *rest)

    monkeypatch.setattr("strata_build.kinds.inductor.InductorEntry", as_earlier)
    manifest = Project(shutil.copytree(turing.folder, tmp_path / "earlier")).built("sm75")
    result = machine.serve(manifest, turing.script, ONE_IDIOM)
    assert "graphs generated: 1" in result.stdout, result.stderr
    assert "product" in {call.name for call in machine.calls("launch")}


def test_a_later_entry_for_a_graph_replaces_the_earlier(turing, tmp_path):
    other = Project(shutil.copytree(turing.folder, tmp_path / "other"))
    row = next(row for row in other.rows() if row.get("inductor") == "graph")
    other.edit("launches.jsonl", row["data"], base64.b64encode(zlib.compress(b"stale")).decode())
    assert (
        strata_build(
            "record", "--out", other.folder / "launches.jsonl", "--merge", turing.folder / "launches.jsonl"
        ).status
        == 0
    )
    assert other.rows() == turing.rows()


def test_a_build_under_another_torch_release_is_refused(turing, tmp_path):
    other = Project(shutil.copytree(turing.folder, tmp_path / "other"))
    other.edit("launches.jsonl", json.dumps(other.rows()[-1]["torch"]), '"2.11.7"')
    assert "torch.compile made it under torch 2.11.7" in other.refused("sm75", 2)


@pytest.mark.slow
def test_pascal_is_served_although_inductor_refuses_it(machine, tmp_path):
    pascal = recorded_for("sm61", tmp_path, ONE_IDIOM)
    result = machine.serve(pascal.manifest, pascal.script, ONE_IDIOM)
    assert "graphs generated: 0" in result.stdout, result.stderr
    assert {call.target for call in machine.calls("load")} == {61}


@pytest.mark.slow
def test_a_training_step_is_recorded_as_a_gpu_runs_it(machine, tmp_path):
    """A GPU's optimizer keeps its step counts there, and updates all parameters in fused kernels."""
    project = Project(shutil.copytree(PROGRAMS, tmp_path / "programs"))
    recorded = project.record("--arch", "sm75", run=["training_step.py"])
    assert recorded.status == 0, recorded.err
    assert "warning" not in recorded.err
    result = machine.serve(project.built("sm75"), project.folder / "training_step.py")
    assert "graphs generated: 0" in result.stdout, result.stderr
    names = " ".join(call.name for call in machine.calls("launch"))
    assert "efficient_attention_backward" in names
    assert "triton_for_fused" in names


@pytest.mark.slow
def test_a_graph_with_code_for_this_cpu_is_not_kept(project):
    program = """
import torch
torch._inductor.async_compile.AsyncCompile.cpp_pybinding = lambda *args: lambda *args: None  # so no compiler is needed
torch.compile(lambda x, y: (x.sin(), y.cos()))(torch.ones(64, device="cuda"), torch.ones(64))
"""
    result = project.write().record("--arch", "sm75", run=["-c", "import torch._inductor.async_compile" + program])
    assert "will still need a C++ compiler" in result.err
    assert {row.get("inductor") for row in project.rows()} <= {None, "card"}


@pytest.mark.slow
def test_an_edited_custom_op_never_gets_the_old_graph(project, machine):
    program = """
import torch

@triton.jit
def put(out, value):
    tl.store(out, value)

@torch.library.triton_op("demo::filled", mutates_args=())
def filled(x: torch.Tensor) -> torch.Tensor:
    torch.library.wrap_triton(put)[(1,)](out := torch.empty_like(x), 5)
    return out

torch.compile(lambda x: filled(x), fullgraph=True)(torch.ones(1, device="cuda"))
"""
    project.write('launches = ["launches.jsonl"]', op_py=program).record("--arch", "sm75", run=["op.py"])
    manifest = project.built("sm75")
    project.edit("op.py", ", 5)", ", 7)")
    assert machine.serve(manifest, project.folder / "op.py").returncode == 0
    assert machine.last.parameters[1] == struct.pack("<i", 7).hex()


@pytest.mark.slow
def test_a_graphs_constants_are_computed_and_kept_for_the_gpu(project, machine, capfd):
    program = """
import torch

def scale(x):
    return x * torch.tensor([1.0, 3.0] * 8, device=x.device) + torch.tensor(2.0, device="cuda")

result = torch.compile(scale, fullgraph=True)(torch.ones(16, device="cuda"))
print(result[:2].tolist(), "generated:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
"""
    project.write('launches = ["launches.jsonl"]', constants_py=program)
    assert project.record("--arch", "sm75", "--interpret", run=["constants.py"]).status == 0
    assert "[3.0, 5.0] generated: 1" in capfd.readouterr().err
    manifest = project.built("sm75")
    (entry,) = manifest.inductor("graph")
    assert b"X\x06\0\0\0cuda:0" in zlib.decompress(manifest.read(entry.file, entry.sha256))  # a storage's location
    assert "generated: 0" in machine.serve(manifest, project.folder / "constants.py").stdout


@pytest.mark.slow
def test_a_graph_is_served_only_under_the_autocast_that_it_was_recorded_with(project, machine):
    program = """
import os, torch

x = torch.ones(16, 16, device="cuda")
with torch.autocast("cuda", getattr(torch, os.environ.get("DTYPE", "float16"))):
    torch.set_autocast_enabled("cpu", "STRATA_RECORDING" in os.environ)  # as on a real GPU
    torch.compile(lambda x: (x @ x).sin())(x)
print(dict(torch._dynamo.utils.counters["inductor"]))
"""
    project.write('launches = ["launches.jsonl"]', mixed_py=program).record("--arch", "sm80", run=["mixed.py"])
    manifest = project.built("sm80")
    script = project.folder / "mixed.py"
    assert "'fxgraph_cache_hit': 1" in machine.serve(manifest, script).stdout
    assert "MissError" in machine.serve(manifest, script, DTYPE="bfloat16").stderr
