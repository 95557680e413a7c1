"""torch.compile, CUDA graphs, streams, threads and autograd."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import SHAPE, WITH_OUT, WITH_WORKSPACE, WITH_X, WITHOUT_GRADIENT, make_call
from comparing import with_gradients
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from strata_kernels import LaunchError, UnsupportedError, flash_attn, ops
from strata_kernels.ops import _repeating

each_op = pytest.mark.parametrize("op", [pytest.param(op, marks=pytest.mark.op(op, evidence=False)) for op in WITH_X])
each_op_with_out = pytest.mark.parametrize(
    "op", [pytest.param(op, marks=pytest.mark.op(op, evidence=False)) for op in WITH_OUT]
)
only_fp16 = pytest.mark.parametrize("dtype", [torch.float16], ids=["fp16"])


@pytest.fixture
def call(op, dtype, device):
    return make_call(op, dtype, device)


@pytest.fixture
def traced():
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


@only_fp16
@each_op
def test_compile(call, randn, traced):
    function = traced(call)
    for rows in (2, 3):  # the second size is traced as a symbol
        x = randn(rows, SHAPE[1])
        assert torch.equal(function(x), call(x))


@only_fp16
@each_op_with_out
def test_compile_with_out(call, randn, traced):
    x, out = randn(*SHAPE), randn(*SHAPE)
    traced(lambda x, out: call(x, out=out))(x, out)
    assert torch.equal(out, call(x))


@only_fp16
def test_compile_with_a_config_and_a_workspace(randn, traced):
    x, workspace = randn(4, 64), randn(1024)
    function = traced(lambda x: ops.linear(x, x, workspace=workspace, config={"BATCH": "medium"}))
    assert torch.equal(function(x), ops.linear(x, x, config={"BATCH": "medium"}))


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.forward = call


TRACERS = {
    "export": lambda call, x: torch.export.export(Model(call), (x,)).module(),
    "make_fx": lambda call, x: make_fx(lambda x: call(x))(x),
    "make_fx_before_dispatch": lambda call, x: make_fx(lambda x: call(x), pre_dispatch=True)(x),
}


@only_fp16
@each_op
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_holds_the_launch(call, randn, tracer):
    first, second = randn(1, SHAPE[1]), randn(1, SHAPE[1])
    want = call(second)
    assert torch.equal(TRACERS[tracer](call, first)(second), want)


@only_fp16
@each_op
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_is_refused(call, randn):
    x = randn(1, SHAPE[1])
    call(x)
    with pytest.raises(UnsupportedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: call(x), x, check_trace=False)


@only_fp16
@pytest.mark.op("attention", evidence=False)
def test_torchs_attention_is_replaced_in_a_whole_graph(randn, device, request):
    if device.type == "cpu":
        pytest.skip("needs a GPU: only its tensors are taken")
    k, v, mask = randn(2, 2, 33, 64), randn(2, 2, 33, 64), randn(20, 33) > -1

    def model(q):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    flash_attn.replace_sdpa()
    request.addfinalizer(flash_attn.restore_sdpa)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    q = randn(2, 4, 20, 64)
    assert torch.equal(compiled(q), model(q))
    assert "strata_kernels" in graphs[0].code


@pytest.mark.gpu("Inductor's GPU code")
@only_fp16
def test_inductor_between_torchs_own_ops(randn, dtype, device):
    pytest.importorskip("triton", reason="Inductor needs Triton for torch's own ops")
    calls = [make_call(op, dtype, device) for op in (*WITH_OUT, "attention")]

    def model(x):
        for call in calls:
            x = call(-x)
        return x

    torch.compiler.reset()
    x = randn(*SHAPE)
    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))


@only_fp16
@pytest.mark.parametrize("op", [pytest.param(op, marks=pytest.mark.op(op, evidence=False)) for op in WITHOUT_GRADIENT])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_forward_works_and_backward_says_that_there_is_no_gradient(op, call, randn, traced, mode):
    x = randn(1, SHAPE[1]).requires_grad_()
    result = (call if mode == "eager" else traced(call))(x)
    assert torch.equal(result, call(x.detach()))
    with pytest.raises(UnsupportedError, match=f"no gradient of strata_kernels.ops.{op}"):
        result.sum().backward()


@only_fp16
@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=pytest.mark.op(op, evidence=False)) for op in WITH_X if op not in WITHOUT_GRADIENT]
)
def test_a_compiled_backward_pass_gives_the_same_gradient(call, randn, traced, simulator):
    if simulator:
        pytest.skip("needs a GPU: torch.compile asks the driver for streams as it traces a backward pass")
    function = traced(call)
    for rows in (2, 3):
        x = randn(rows, SHAPE[1])
        gradient = torch.randn_like(call(x))
        torch.testing.assert_close(with_gradients(function, [x], gradient), with_gradients(call, [x], gradient))


@only_fp16
@each_op
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused_and_not_dropped(op, call, randn):
    x = randn(1, SHAPE[1])
    want = call(x)
    with forward_ad.dual_level(), torch.no_grad():
        assert torch.equal(call(x), want)
        with pytest.raises(UnsupportedError, match=f"{op} has no forward-mode gradient"):
            call(forward_ad.make_dual(x, torch.ones_like(x)))


@only_fp16
@each_op_with_out
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_autograd_notices_that_out_was_overwritten(call, randn, traced, mode):
    x = randn(*SHAPE)
    out = randn(*SHAPE)
    gain = randn(*SHAPE).requires_grad_()
    write = call if mode == "eager" else traced(lambda x, out: call(x, out=out))
    for _ in range(2):  # on a GPU, the second call follows a recipe
        loss = (gain * out).sum()
        write(x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@only_fp16
@each_op_with_out
def test_out_may_come_from_inference_mode(call, randn):
    x = randn(*SHAPE)
    with torch.inference_mode():
        out = randn(*SHAPE)
        call(x, out=out)
    assert torch.equal(out, call(x))


@pytest.mark.gpu("CUDA graphs")
@each_op
def test_cuda_graph(call, randn):
    x = randn(*SHAPE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(x)
    x.copy_(randn(*SHAPE))
    graph.replay()
    assert torch.equal(result, call(x))


@pytest.mark.gpu("CUDA's allocator")
@each_op_with_out
def test_given_out_and_workspace_it_allocates_nothing_and_never_waits(op, call, randn):
    x = randn(*SHAPE)
    given = {"out": randn(*SHAPE)} | ({"workspace": randn(8192)} if op in WITH_WORKSPACE else {})
    want = call(x)
    stream = torch.cuda.current_stream()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(100_000_000)
    call(x, **given)
    assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert torch.equal(given["out"], want)


@pytest.mark.gpu("CUDA streams")
@each_op
def test_threads_on_their_own_streams(call, randn):
    inputs = [randn(*SHAPE) for _ in range(4)]
    wanted = [call(x) for x in inputs]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream(x.device)):
            # The input is late, so a launch on any other stream reads zeros.
            late = torch.zeros_like(x)
            torch.cuda._sleep(10_000_000)
            late.copy_(x)
            results = [call(late) for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as pool:
        for results, want in zip(pool.map(work, inputs), wanted, strict=True):
            assert all(torch.equal(result, want) for result in results)


@pytest.mark.launcher
@each_op
def test_later_calls_follow_the_first_ones_recipe_on_their_own_tensors(call, randn):
    inputs = [randn(*SHAPE) for _ in range(3)]
    results = [call(x) for x in inputs]
    assert [bool(recipe) for recipe in _repeating.RECIPES.values()] == [True]
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, call(x.as_subclass(Unknown)))  # which runs in Python


class Unknown(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.launcher
@only_fp16
@each_op_with_out
def test_a_recipe_still_refuses_an_overlap(call, randn):
    both = randn(8, SHAPE[1])
    call(both[:4], out=both[4:])
    with pytest.raises(LaunchError, match="out overlaps x"):
        call(both[:4], out=both[3:7])


@pytest.mark.op("conv2d", evidence=False)
@pytest.mark.gpu("too large")
def test_a_recipe_for_tma_reads_and_writes_each_calls_own_tensors(randn):
    def image(*shape):
        return randn(*shape).movedim(-1, 1)

    makers = {
        ops.attention: lambda: [randn(2, 8, 2100, 128) for _ in range(3)],
        ops.conv2d: lambda: [image(1, 130, 130, 512), image(512, 3, 3, 512)],
        ops.linear: lambda: [randn(4100, 4096), randn(4096, 4096)],
    }
    for op, make in makers.items():
        calls = [make(), make()]
        results = [op(*arguments) for arguments in calls]
        for arguments, result in zip(calls, results, strict=True):
            assert torch.equal(result, op.__wrapped__(*arguments))
