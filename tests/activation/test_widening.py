"""[[widen]], and the report of what a second recording would miss."""

import json
import sys
import tomllib

import pytest

from support.projects import Project, strata_build

KERNELS = """
    @triton.jit
    def norm(x, n, BLOCK: tl.constexpr, OUT: tl.constexpr, CLAMP: tl.constexpr, BATCH: tl.constexpr):
        tl.static_assert(BLOCK <= 4096)
        at = tl.arange(0, BLOCK)
        values = tl.load(x + at, at < n)
        tl.store(x + at, (tl.maximum(values, 0.0) if CLAMP else values).to(OUT), at < n)

    @triton.autotune([triton.Config({"TILE": tile}) for tile in (32, 64)], key=["WIDTH"])
    @triton.jit
    def fill(x, WIDTH: tl.constexpr, TILE: tl.constexpr):
        tl.store(x + tl.arange(0, TILE), WIDTH)

    @triton.jit
    def unrecorded(x):
        tl.store(x, 0)
"""
WORKLOAD = """
    import sys, torch, kernels, strata_kernels

    def run(word):
        dtype, width, batch = word.split(",")
        x = torch.empty(int(width), dtype=getattr(torch, dtype), device="cuda")
        block = triton.next_power_of_2(len(x))
        warps = 8 if block >= 1024 else 4
        yield lambda: kernels.norm[(1,)](x, len(x), block, getattr(tl, dtype), False, int(batch), num_warps=warps)
        yield lambda: kernels.fill[(1,)](x, len(x))
        if dtype == "float32":
            yield lambda: kernels.unrecorded[(1,)](x)

    for word in sys.argv[1:]:
        for launch in run(word):
            try:
                launch()
                print("hit")
            except strata_kernels.MissError:
                print("miss")
"""
RECORDED = 'launches = ["launches.jsonl"]\n'
WIDENED = """
[[widen]]
function = "kernels:norm"
constants = { BLOCK = { powers-of-two = [200, 8192] } }
follow = { num_warps = "8 if BLOCK >= 1024 else 4" }

[[widen]]
function = "kernels:*"
types = { fp16 = "bf16" }
"""
OTHERS = "float16,512,3", "float16,1001,1", "bfloat16,2048,7", "bfloat16,512,1", "float32,100,1"


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("widened")).write(RECORDED, kernels_py=KERNELS, workload_py=WORKLOAD)
    texts = []
    for words in (["float16,512,1"], OTHERS):
        assert project.record("--arch", "sm80", "--replace", run=["workload.py", *words]).status == 0
        texts.append((project.folder / "launches.jsonl").read_text())
    return texts


@pytest.fixture
def recorded(project, recordings):
    first, second = recordings
    return project.write(RECORDED, kernels_py=KERNELS, workload_py=WORKLOAD, launches_jsonl=first, others_jsonl=second)


def report(project, *options):
    result = strata_build("report", project.dist, "--recording", project.folder / "others.jsonl", *options)
    assert result.status == 0, result.err
    return json.loads(result.out)["coverage"][0] if options else result.out


def outcomes(machine, manifest, project):
    done = machine.serve(manifest, project.folder / "workload.py", *OTHERS)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_widened_values_dtypes_and_their_options_are_served(recorded, machine):
    manifest = recorded.write(RECORDED + WIDENED).built("sm80")
    built = {(each.constants["BLOCK"], each.options.num_warps) for each in manifest.variants("kernels:norm")}
    assert built == {(256, 4), (512, 4), (1024, 8), (2048, 8), (4096, 8)}
    assert "BLOCK=8192" in recorded.warnings  # it fails the kernel's assertion, and is left out
    assert outcomes(machine, manifest, recorded) == ["hit"] * 3 + ["miss", "hit", "miss", "hit", "hit"] + ["miss"] * 3
    assert report(recorded, "--json")["served"] == 6


def test_the_report_agrees_with_real_launches_and_its_table_covers_what_it_can(recorded, machine):
    manifest = recorded.built("sm80")
    before = report(recorded, "--json")
    assert before["launches"] == 11
    assert before["served"] == outcomes(machine, manifest, recorded).count("hit") == 2
    causes = {(each["function"], each["cause"]): each for each in before["causes"]}
    assert causes["kernels:norm", "BLOCK"]["misses"] == 3
    assert sorted(causes["kernels:fill", "WIDTH"]["values"]) == ["100", "1001", "2048"]
    assert causes["kernels:fill", "tensors of bf16"]["misses"] == 2
    assert ("kernels:norm", "BATCH") not in causes
    assert "2 of 11 distinct launches are served (18%)" in report(recorded)

    assert len(tomllib.loads(before["widen"])["widen"]) == 2
    manifest = recorded.write(RECORDED + before["widen"]).built("sm80")
    assert outcomes(machine, manifest, recorded) == ["hit"] * 10 + ["miss"]
    after = report(recorded, "--json")
    assert [(each["function"], each["misses"]) for each in after["causes"]] == [("kernels:unrecorded", 1)]
    assert after["widen"] == ""


def test_images_of_the_same_bytes_are_stored_once(recorded):
    table = '[[widen]]\nfunction = "kernels:norm"\nconstants = { num_stages = [1, 2, 4] }'
    manifest = recorded.write(RECORDED + table).built("sm80")
    assert len(manifest.variants("kernels:norm")) == 8
    assert len(list(recorded.site.rglob("norm-*.cubin"))) == 2


def test_a_formula_that_the_recording_contradicts_is_pointed_out(recorded):
    recorded.write(RECORDED + WIDENED.replace(">= 1024", ">= 512").replace("8192", "256")).built("sm80")
    assert "follow.num_warps gives 8 where kernels:norm was recorded with 4" in recorded.warnings


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('function = "kernels:nrom"\nconstants = { BLOCK = 64 }', "Did you mean kernels:norm?"),
        ('function = "kernels:norm"\nconstants = { BLOK = 64 }', "Did you mean BLOCK?"),
        ('function = "kernels:norm"\nconstants = { n = 64 }', "n is no constexpr"),
        ('function = "kernels:fill"\nconstants = { TILE = 16 }', "an autotuner chooses TILE"),
        ('function = "kernels:norm"\ntypes = { fp32 = "bf16" }', "no recorded launch has this dtype"),
        ('function = "kernels:norm"\ntypes = { fp16 = "half" }', "'half' is not a type"),
        ('function = "kernels:norm"', "it adds nothing"),
        ('function = "*"\nconstants = { BLOCK = { powers-of-two = [600, 1000] } }', "no power of two"),
        ('function = "*"\nconstants = { BLOCK = { powers-of-two = 8 } }', "The least and the greatest"),
        (f'function = "*"\nconstants = {{ BLOCK = {[*range(200)]}, WIDTH = {[*range(200)]} }}', "the limit is 10,000"),
        ('function = "*"\nrows = [{ BLOCK = 1 }]\nfollow = { CLAMP = "open(1)" }', "may use only"),
        ('function = "*"\nrows = [{ BLOCK = 1 }]\nfollow = { CLAMP = "9 ** 9 ** 9" }', "may use only"),
        ('function = "*"\nrows = [{ BLOCK = 0 }]\nfollow = { CLAMP = "1 // BLOCK" }', "fails for {'BLOCK': 0}"),
        ('function = "*"\nrows = [{ BLOCK = 1 }]\nfollow = { CLAMP = "OUT * 2" }', "OUT is no number"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_table_is_refused_with_its_cause(recorded, table, words):
    message = recorded.write(f"{RECORDED}[[widen]]\n{table}").refused("sm80", 2)
    assert "widen[0]" in message
    assert words in message


def test_a_recording_for_other_archs_is_no_report(recorded):
    recorded.built("sm80")
    recorded.edit("others.jsonl", "sm80", "sm90")
    result = strata_build("report", recorded.dist, "--recording", recorded.folder / "others.jsonl")
    assert result.status == 2
    assert "record --arch sm80" in result.err


def test_check_fails_only_if_the_workload_launches_what_the_file_lacks(recorded):
    before = (recorded.folder / "launches.jsonl").read_bytes()
    recorded.edit("workload.py", "import sys,", "\n\nimport sys,")  # a launch may move
    command = "record", "--check", "--no-gpu", "--arch", "sm80", "--out", recorded.folder / "launches.jsonl", "--"
    workload = sys.executable, recorded.folder / "workload.py", "float16,512,1"
    assert strata_build(*command, *workload).status == 0
    result = strata_build(*command, *workload, "float16,1024,1")
    assert result.status == 1
    assert "kernels:fill[WIDTH=1024] for sm80" in result.err
    assert (recorded.folder / "launches.jsonl").read_bytes() == before
