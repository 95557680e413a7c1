"""The forms of instructions that the simulator is compared on, each as a few lines of PTX for one thread."""

import itertools
import re
from typing import NamedTuple

_TYPE = re.compile(r"pred|([bsuf]|bf|tf)\d+(x2)?|u?e\dm\d(x2)?")
_ROUND = "{rn,rz,rm,rp}"
_WHOLE = "{rni,rzi,rmi,rpi}"
_INTEGER = "{s,u}{16,32,64}"
_HALF = "{f16,f16x2}"
_BRAIN = "{bf16,bf16x2}"
_SIGN = "{s32,u32}"
_ORDER = "eq,ne,lt,le,gt,ge"
_FLOAT_ORDER = f"{{{_ORDER},equ,neu,ltu,leu,gtu,geu,num,nan}}"
_TWO = "<T>, T, T"
_ONE = "<T>, T"
_THREE = "<T>, T, T, T"


class Case(NamedTuple):
    name: str
    body: str  # in which $0, $1 and so on are the results, and then the sources
    results: tuple[str, ...]  # their types
    sources: tuple[str, ...]
    target: str = "sm_90"


def spellings(pattern):
    """Expands braces, as a shell does."""
    parts = re.split(r"\{(.*?)\}", pattern)
    choices = [part.split(",") if number % 2 else [part] for number, part in enumerate(parts)]
    return ["".join(each) for each in itertools.product(*choices)]


def forms(pattern, operands, around="{}", target="sm_90"):
    """A type among the operands is a source, or a result if it is in <>.

    T is the opcode's last type, D the one before, and W twice as wide as T. In `around`, #T spells that type's bits.
    """
    for opcode in spellings(pattern):
        named = [part for part in opcode.split(".") if _TYPE.fullmatch(part)] or ["b32"]
        wide = re.sub(r"\d+", lambda bits: str(2 * int(bits[0])), named[-1])
        letters = {"T": named[-1], "D": named[-2:][0], "W": wide}
        text = around.replace("{}", f"{opcode} {operands};").replace("#T", f"b{bits_of(named[-1])}")
        yield _case(opcode, re.sub(r"(?<![\w.])[TDW]\b", lambda found: letters[found[0]], text), target)  # noqa: B023


def bits_of(kind):
    element = 4 if kind.startswith("e2m1") else 8 if "m" in kind else int(re.search(r"\d+|$", kind)[0] or 32)
    return element * (2 if kind.endswith("x2") else 1)


def _case(name, text, target):
    operand = re.compile(rf"(<)?(?<![\w.%])({_TYPE.pattern})\b(?(1)>)")
    found = list(operand.finditer(text))
    ordered = sorted(found, key=lambda each: not each[1])
    numbers = iter([ordered.index(each) for each in found])
    body = operand.sub(lambda _: f"${next(numbers)}", text)
    results = tuple(each[2] for each in found if each[1])
    return Case(name, body, results, tuple(each[2] for each in found if not each[1]), target)


def _integers():
    yield from forms(f"{{add,sub,min,max,div,rem,mul.lo,mul.hi}}.{_INTEGER}", _TWO)
    yield from forms("{add,sub}.sat.s32", _TWO)
    yield from forms("{add,min,max}.{s,u}16x2", _TWO)
    yield from forms("{min,max}.relu.{s32,s16x2}", _TWO)
    yield from forms("mul.wide.{s,u}{16,32}", "<W>, T, T")
    yield from forms("mad.wide.{s,u}{16,32}", "<W>, T, T, W")
    yield from forms(f"{{mad.lo,mad.hi,sad}}.{_INTEGER}", _THREE)
    yield from forms("{mad,mad24}.hi.sat.s32", _THREE)
    yield from forms(f"mul24.{{lo,hi}}.{_SIGN}", _TWO)
    yield from forms(f"mad24.{{lo,hi}}.{_SIGN}", _THREE)
    yield from forms("{abs,neg}.s{16,32,64}", _ONE)
    for name in "add", "sub":
        chain = f"{name}.cc.u32 <u32>, u32, u32; {{}} {name}c.u32 <u32>, 0, 0;"
        yield from forms(f"{name}{{,c}}.cc.{{s,u}}{{32,64}}", _TWO, chain)
    chain = "add.cc.u32 <u32>, u32, u32; {} addc.u32 <u32>, 0, 0;"
    yield from forms("mad{,c}.{lo,hi}.cc.{s,u}{32,64}", _THREE, chain)
    yield from forms(f"{{dp4a,dp2a.lo,dp2a.hi}}.{_SIGN}.{_SIGN}", _THREE)
    yield from forms("vmad.{s32.s32.s32,u32.u32.u32}", "<T>, T.b1, T.b3, T")
    yield from forms("v{add,sub,absdiff,min,max}.{s32.s32.s32,u32.u32.u32}{,.sat}", "<T>, T.h1, T.b2")
    yield from forms("v{add,sub,absdiff,min,max,avrg}{2,4}.{s32.s32.s32,u32.u32.u32}{,.sat,.add}", _THREE)
    yield from forms(f"vset{{2,4}}.{{s32.s32,u32.u32}}.{{{_ORDER}}}", _THREE)


def _bits():
    yield from forms("{and,or,xor}.{pred,b16,b32,b64}", _TWO)
    yield from forms("{mov,not}.{pred,b16,b32,b64}", _ONE)
    yield from forms("cnot.b{16,32,64}", _ONE)
    yield from forms("mov.b64", "<T>, {b16, b16, b16, b16}", "mov.b32 {<b16>, <b16>}, b32; {}")
    yield from forms("selp.{b16,b32,b64,f32}", "<T>, T, T, pred")
    yield from forms("slct{.b32.s32,.b64.f32,.ftz.b32.f32}", "<D>, D, D, T")
    yield from forms("lop3.b32", "<T>, T, T, T, 0x6b")
    yield from forms("{shl.b,shr.b,shr.s,shr.u}{16,32,64}", "<T>, T, u32")
    yield from forms("shf.{l,r}.{clamp,wrap}.b32", "<T>, T, T, u32")
    yield from forms("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}", _THREE)
    yield from forms("{popc,clz}.b{32,64}", "<u32>, T")
    yield from forms("bfind{,.shiftamt}.{s,u}{32,64}", "<u32>, T")
    yield from forms("brev.b{32,64}", _ONE)
    yield from forms("bfe.{s,u}{32,64}", "<T>, T, u8, u8")
    yield from forms("bfi.b{32,64}", "<T>, T, T, u8, u8")
    yield from forms(f"szext.{{clamp,wrap}}.{_SIGN}", "<T>, T, u32")
    yield from forms("bmsk.{clamp,wrap}.b32", "<T>, u32, u32")


def _floats():
    for names, operands in ("{add,sub,mul}", _TWO), ("fma", _THREE):
        yield from forms(f"{names}.{_ROUND}{{,.ftz}}{{,.sat}}.f32", operands)
        yield from forms(f"{names}.{_ROUND}.f64", operands)
        yield from forms(f"{names}.rn{{,.ftz}}{{,.sat}}.{_HALF}", operands)
        yield from forms(f"{names}.rn.{_BRAIN}", operands)
    yield from forms("{add,sub,mul}.{f16,f16x2,f32,f64}", _TWO)
    yield from forms("fma.rn.relu.{f16,f16x2,bf16,bf16x2}", _THREE)
    for names, operands in ("div", _TWO), ("{rcp,sqrt}", _ONE):
        yield from forms(f"{names}.{_ROUND}.{{f32,ftz.f32,f64}}", operands)
    yield from forms("div.{full,approx}{,.ftz}.f32", _TWO)
    yield from forms("{rcp,sqrt,rsqrt,ex2,lg2,sin,cos}.approx{,.ftz}.f32", _ONE)
    yield from forms("{rcp.approx.ftz,rsqrt.approx.ftz,rsqrt.approx}.f64", _ONE)
    yield from forms("tanh.approx.{f32,f16,f16x2,bf16,bf16x2}", _ONE)
    yield from forms("ex2.approx.{f16,f16x2,ftz.bf16,ftz.bf16x2}", _ONE)
    yield from forms("{abs,neg}.{f32,ftz.f32,f64,f16,f16x2,ftz.f16,bf16,bf16x2}", _ONE)
    yield from forms("copysign.{f32,f64}", _TWO)
    yield from forms("{min,max}{,.NaN}{,.xorsign.abs}.{f32,f16,f16x2,bf16,bf16x2}", _TWO)
    yield from forms("{min,max}.{ftz.f32,ftz.f16,f64}", _TWO)
    yield from forms("testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64}", "<pred>, T")


def _comparisons():
    yield from forms(f"setp.{{{_ORDER}}}.{_INTEGER}", "<pred>, T, T")
    yield from forms("setp.{lo,ls,hi,hs}.u32", "<pred>, T, T")
    yield from forms("setp.{eq,ne}.b{16,32,64}", "<pred>, T, T")
    yield from forms(f"setp.{_FLOAT_ORDER}.{{f32,ftz.f32,f64,f16,bf16}}", "<pred>, T, T")
    yield from forms("setp.{lt,neu}.{f16x2,bf16x2}", "<pred>|<pred>, T, T")
    yield from forms("setp.lt.{and,or,xor}.{s32,f32}", "<pred>|<pred>, T, T, !pred")
    yield from forms("set.{lt,eq}.{u32,f32}.{s32,f32,f64}", "<D>, T, T")
    yield from forms("set.{lt,neu}.{f16.f16,f16x2.f16x2,u32.f16x2,bf16x2.bf16x2,u32.bf16x2}", "<D>, T, T")


def _conversions():
    yield from forms("cvt.{s,u}{8,16,32,64}.{s,u}{8,16,32,64}", "<D>, T")
    yield from forms("cvt.sat.{s8,u8,s16,u16}.{s32,u32,s64,u64}", "<D>, T")
    yield from forms("cvt.sat.{s32.u32,u32.s32,s32.s64,u32.u64,s64.u64,u64.s64}", "<D>, T")
    yield from forms(f"cvt.{_WHOLE}.{_INTEGER}.{{f16,bf16,f32,f64}}", "<D>, T")
    yield from forms("cvt.rzi{,.ftz}.{s8,u8}.f32", "<D>, T")
    yield from forms("cvt.{rmi,rpi}.ftz.s32.f32", "<D>, T")
    yield from forms(f"cvt.{_ROUND}.{{f16,bf16,f32,f64}}.{_INTEGER}", "<D>, T")
    yield from forms("cvt.rn.{f16,f32}.{s8,u8}", "<D>, T")
    yield from forms(
        f"cvt.{_ROUND}.{{f16.f32,bf16.f32,f32.f64,f16.f64,bf16.f64,ftz.f32.f64,f16.bf16,bf16.f16}}", "<D>, T"
    )
    yield from forms("cvt.{f32.f16,f32.bf16,f64.f16,f64.bf16,f64.f32,ftz.f64.f32,sat.f32.f32,ftz.f32.f32}", "<D>, T")
    yield from forms(f"cvt.{_WHOLE}.{{f16.f16,bf16.bf16,f32.f32,ftz.f32.f32,f64.f64}}", "<D>, T")
    yield from forms("cvt.{rn,rz}{.relu,.satfinite,.relu.satfinite}.{f16,bf16}.f32", "<D>, T")
    yield from forms("cvt.{rn,rz}{,.relu}{,.satfinite}.{f16x2,bf16x2}.f32", "<D>, T, T")
    yield from forms("cvt.{rna,rna.satfinite,rn,rz,rn.relu}.tf32.f32", "<D>, T")
    yield from forms("cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f32", "<D>, T, T")
    yield from forms("cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.f16x2", "<D>, T")
    yield from forms("cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2}", "<D>, T")
    yield from forms("cvt.pack.sat.{u16,s16}.s32", "<u32>, T, T")
    yield from forms("cvt.pack.sat.{u8,s8,u4,s4}.s32.b32", "<u32>, D, D, T")
    yield from forms("cvt.rn.satfinite{,.relu}.{e2m1x2,e2m3x2,e3m2x2}.f32", "<D>, T, T", target="sm_120a")
    yield from forms("cvt.rn.f16x2.{e2m1x2,e2m3x2,e3m2x2}", "<D>, T", target="sm_120a")
    yield from forms("cvt.{rz,rp}{,.satfinite}.ue8m0x2.f32", "<D>, T, T", target="sm_120a")
    yield from forms("cvt.rn.bf16x2.ue8m0x2", "<D>, T", target="sm_120a")


def _memory():
    """Each thread has 16 bytes of its own at %global and at %shared."""
    for space in "global", "shared":
        cell = f"[%{space}]"
        filled = f"st.{space}.v4.b32 {cell}, {{b32, b32, b32, b32}};"
        read = f"ld.{space}.v2.b64 {{<b64>, <b64>}}, {cell};"
        yield from forms(f"ld{{,.volatile}}.{space}.{{s8,u8,s16,u16,s32}}", f"<b64>, [%{space}+4]", f"{filled} {{}}")
        yield from forms(f"ld.{space}.v4.{{b16,b32}}", f"{{<T>, <T>, <T>, <T>}}, {cell}", f"{filled} {{}}")
        yield from forms(f"st.{space}.{{b8,b16,b32}}", f"[%{space}+4], b32", f"{filled} {{}} {read}")
        changed = f"st.{space}.#T {cell}, T; {{}} ld.{space}.#T <T>, {cell};"
        changes = (
            "add.u32,add.u64,add.f32,add.f64,min.s32,max.u32,min.u64,max.s64,inc.u32,dec.u32,and.b32,or.b64,xor.b32"
        )
        halves = "add.noftz.f16,add.noftz.f16x2,add.noftz.bf16,add.noftz.bf16x2"
        yield from forms(f"atom.{space}.{{{changes},{halves},exch.b32,exch.b64}}", f"<T>, {cell}, T", changed)
        yield from forms(f"red.{space}.{{{changes},{halves}}}", f"{cell}, T", changed)
        yield from forms(f"atom.acq_rel.gpu.{space}.cas.b{{16,32,64}}", f"<T>, {cell}, T, T", changed)
    stored = "st.global.b32 [%global], b32; {}"
    yield from forms("ld.global{.ca,.cg,.L1::evict_last,.L2::128B}.b32", "<T>, [%global]", stored)
    with_policy = f"{{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0; {stored} }}"
    yield from forms("ld.global.L2::cache_hint.b32", "<T>, [%global], policy", with_policy)
    yield from forms("ld.{relaxed,acquire}.{cta,gpu,sys}.global.b32", "<T>, [%global]", stored)
    for opcode, operands in ("prefetch.global.L2", "[%global]"), ("nanosleep.u32", "1"), ("griddepcontrol.wait", ""):
        yield from forms(opcode, operands, f"{stored} ld.global.b32 <b32>, [%global];")
    generic = "{ .reg .b64 at; cvt.u64.u32 at, %shared; {} st.b32 [at], b32; isspacep.shared <pred>, at; }"
    yield from forms("cvta.shared.u64", "at, at", f"{generic} fence.acq_rel.cta; ld.shared.b32 <b32>, [%shared];")
    copied = "st.global.v4.b32 [%global], {b32, b32, b32, b32}; membar.gl; {} cp.async.wait_all;"
    copied += "ld.shared.v2.b64 {<b64>, <b64>}, [%shared];"
    yield from forms("cp.async.{ca,cg}.shared.global", "[%shared], [%global], 16, 6", copied)


def _barriers_in_memory():
    """Each thread has a barrier of its own, which waits for one arrival or for two."""
    count = "and.b32 n, b32, 1; add.u32 n, n, 1; mbarrier.init.shared.b64 [%shared], n;"
    arrive = "mbarrier.arrive.shared.b64 state, [%shared];"
    test = "mbarrier.test_wait.parity.shared.b64 <pred>, [%shared], 0;"

    def between(steps):
        return f"{{ .reg .b32 n; .reg .b64 state; {count} {steps} mbarrier.inval.shared.b64 [%shared]; }}"

    twice = between(f"{{}} {test} {arrive} {test}")
    yield from forms("mbarrier.arrive{,.release.cta}.shared.b64", "state, [%shared]", twice)
    yield from forms("mbarrier.arrive.shared::cta.b64", "state, [%shared], n", twice)
    pending = between(f"and.b32 n, b32, 16; {{}} {test}")
    yield from forms("mbarrier.arrive.expect_tx.shared.b64", "state, [%shared], n", pending)
    yield from forms(
        "mbarrier.expect_tx.relaxed.cta.shared.b64", "[%shared], n", pending.replace("{}", f"{{}} {arrive}")
    )
    arrived = between(f"{arrive} {{}}")
    yield from forms("mbarrier.{test_wait,try_wait}.shared.b64", "<pred>, [%shared], state", arrived)
    yield from forms("mbarrier.{test_wait,try_wait}.parity.shared.b64", "<pred>, [%shared], 1", arrived)
    yield from forms("fence.proxy.async{,.shared::cta}", "", between(f"{{}} {arrive} {test}"))


def _warps():
    yield from forms("shfl.sync.{up,down,bfly,idx}.b32", "<T>|<pred>, T, u8, T, -1")
    yield from forms("vote.sync.{all,any,uni}.pred", "<T>, T, -1")
    yield from forms("vote.sync.ballot.b32", "<T>, pred, -1")
    yield from forms("match.any.sync.b{32,64}", "<b32>, T, -1")
    yield from forms("match.all.sync.b32", "<b32>|<pred>, T, -1")
    yield from forms("redux.sync.{add.u32,min.s32,min.u32,max.s32,max.u32,and.b32,or.b32,xor.b32}", "<T>, T, -1")
    yield from forms("elect.sync", "_|p, -1", "{ .reg .pred p; {} bar.red.popc.u32 <u32>, 0, p; }")  # any lane may win
    yield from forms("activemask.b32", "<T>", "bar.warp.sync -1; {}")
    yield from forms("bar.red.popc.u32", "<T>, 0, pred")
    yield from forms("bar.red.{and,or}.pred", "<T>, 0, T")
    registers = spellings("{tid.x,ntid.x,ctaid.x,nctaid.x,laneid,lanemask_eq,lanemask_lt,lanemask_le,lanemask_gt}")
    yield from forms(
        "mov.u32", "<T>, %lanemask_ge", " ".join(["{}", *(f"mov.u32 <T>, %{each};" for each in registers)])
    )


def _vector(kind, count):
    return f"{{{', '.join([kind] * count)}}}"


def _products(shape, factors, total, layouts="row.col", target="sm_90"):
    """A type in a product's operands names its elements. Its register holds as many as fit."""
    rows, _, depth = map(int, re.findall(r"\d+", shape))
    lanes = 8 if (shape, factors) == ("m8n8k4", "f16.f16") else 32
    sum_type = total.rpartition(".")[2]
    for pair in spellings(factors):
        left, right = pair.split(".")
        operands = []
        for kind, elements in (sum_type, rows * 8), (left, rows * depth), (right, depth * 8), (sum_type, rows * 8):
            registers = elements // lanes * bits_of(kind) // max(32, bits_of(kind))
            operands.append(_vector(kind if operands else f"<{kind}>", registers))
        opcode = f"mma.sync.aligned.{shape}.{layouts}.{total}.{pair}.{sum_type}"
        yield from forms(opcode, ", ".join(operands), target=target)


def _warp_products(shape, factor, total):
    """The manual leaves a fragment's layout open, so each matrix goes through its warp's own shared memory."""
    rows, columns, depth = map(int, re.findall(r"\d+", shape))
    sizes = {"a": rows * depth, "b": depth * columns, "c": rows * columns, "d": rows * columns}
    kinds = {"a": factor, "b": factor, "c": total, "d": total}
    width = max(32, bits_of(total))
    start = "shr.u32 %r2, %thread, 5; mad.lo.u32 %r2, %r2, 4096, %tile; and.b32 %r3, %thread, 31;"
    start += f"mad.lo.u32 %r3, %r3, {width // 8}, %r2;"
    fragments = {}
    copies = {}
    for number, (name, kind) in enumerate(kinds.items()):
        words = sizes[name] * bits_of(kind) // width // 32
        fragments[name] = [f"m{name}{each}" for each in range(8 if kind == "f16" and name in "ab" else words)]
        start += f".reg .b{width} {', '.join(fragments[name])};"
        places = [f"[%r3+{1024 * number + 4 * width * word}]" for word in range(words)]
        copy = f"ld.shared.b{width} <{kind}>, @;" if name == "d" else f"st.shared.b{width} @, {kind};"
        copies[name] = "".join(copy.replace("@", place) for place in places)
    a, b, c, d = (f"{{{', '.join(each)}}}" for each in fragments.values())
    types = f"{total}.{total}" if factor == "f16" else f"{total}.{factor}.{factor}.{total}"
    for left, right in ("row", "col"), ("col", "row"):
        steps = [
            *(start, copies["a"], copies["b"], copies["c"], "bar.sync 0;"),
            f"wmma.load.a.sync.aligned.{left}.{shape}.shared.{factor} {a}, [%r2];",
            f"wmma.load.b.sync.aligned.{right}.{shape}.shared.{factor} {b}, [%r2+1024];",
            f"wmma.load.c.sync.aligned.{left}.{shape}.shared.{total} {c}, [%r2+2048];",
            "{}",
            f"wmma.store.d.sync.aligned.{right}.{shape}.shared.{total} [%r2+3072], {d};",
            *("bar.sync 0;", copies["d"]),
        ]
        opcode = f"wmma.mma.sync.aligned.{left}.{right}.{shape}.{types}"
        yield from forms(opcode, f"{d}, {a}, {b}, {c}", " ".join(steps))


def _matrices():
    for total in "f16", "f32":
        yield from _products("m8n8k4", "f16.f16", total, "{row,col}.{row,col}")
        yield from _products("m16n8k8", "f16.f16", total)
        yield from _products("m16n8k16", "f16.f16", total)
    for shape, factors in ("m16n8k8", "{bf16.bf16,tf32.tf32}"), ("m16n8k16", "bf16.bf16"), ("m16n8k4", "tf32.tf32"):
        yield from _products(shape, factors, "f32")
    yield from _products("m16n8k32", "{e4m3,e5m2}.{e4m3,e5m2}", "f32")
    for shape in "m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16":
        yield from _products(shape, "f64.f64", "f64")
    for total in "s32", "satfinite.s32":
        for shape in "m8n8k16", "m16n8k16", "m16n8k32":
            yield from _products(shape, "{s8.s8,u8.s8}", total)
        for shape in "m8n8k32", "m16n8k32", "m16n8k64":
            yield from _products(shape, "{s4.s4,u4.s4}", total)
    for shape in "m16n16k16", "m8n32k16", "m32n8k16":
        for factor, total in ("f16", "f16"), ("f16", "f32"), ("bf16", "f32"):
            yield from _warp_products(shape, factor, total)
    for shape, factor, total in ("m16n16k16", "s8", "s32"), ("m16n16k8", "tf32", "f32"), ("m8n8k4", "f64", "f64"):
        yield from _warp_products(shape, factor, total)
    filled = "st.shared.v4.b32 [%shared], {b32, b32, b32, b32}; bar.sync 0;"
    for count in 1, 2, 4:
        shape = f"sync.aligned.m8n8.x{count}{{,.trans}}.shared.b16"
        yield from forms(f"ldmatrix.{shape}", f"{_vector('<b32>', count)}, [%shared]", f"{filled} {{}}")
        stored = f"{filled} {{}} bar.sync 0; ld.shared.v2.b64 {{<b64>, <b64>}}, [%shared];"
        yield from forms(f"stmatrix.{shape}", f"[%shared], {_vector('b32', count)}", stored)
    yield from forms("movmatrix.sync.aligned.m8n8.trans.b16", "<b32>, b32")


_FAMILIES = _integers, _bits, _floats, _comparisons, _conversions, _memory, _barriers_in_memory, _warps, _matrices
FAMILIES = {family.__name__[1:]: list(family()) for family in _FAMILIES}
CASES = [case for family in FAMILIES.values() for case in family]
