"""A program with a JIT of its own, which works as the serving engines' do: jit.py IDIOM [FLAG ...]"""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
NVCC = f"{os.environ['CUDA_HOME']}/bin/nvcc"
FLAGS = [f"-arch={os.environ.get('ARCH', 'sm_75')}", f"-I{HERE}/include/first", "-I", f"{HERE}/include/second"]
FLAGS += [f"-I{os.environ['CUDA_HOME']}/include", *sys.argv[2:]]


def run(*command):
    done = subprocess.run(command, check=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    return done.stdout


def generate(folder):
    """Its name is drawn at random, and it names a header by its whole path."""
    (folder / "config.inc").write_text(f"// Written for {HERE}/jit.py\n#define GAIN {os.environ.get('GAIN', 5)}\n")
    descriptor, source = tempfile.mkstemp(".cu", dir=folder)
    with open(descriptor, "w") as file:
        file.write(f'#include "config.inc"\n#include "{HERE}/kernel.cuh"\nint from_cuda() {{ return GAIN * MORE; }}\n')
    return source


def cubin(folder):
    print(run("nvcc", "--version"), run("c++", "-dumpmachine"))
    print(run("nvcc", "-cubin", *FLAGS, "--ptxas-options=--verbose", generate(folder), "-o", folder / "k.cubin"))
    print(run(f"{os.environ['CUDA_HOME']}/bin/cuobjdump", "-symbols", folder / "k.cubin"))


def ptx(folder):
    run(NVCC, "--ptx", "-lineinfo", *FLAGS, generate(folder), "-o", folder / "k.ptx")
    print((folder / "k.ptx").read_text())


def library(folder):
    run(NVCC, "-MD", "-MF", folder / "k.d", *FLAGS, "-Xcompiler", "-fPIC", "-c", generate(folder), "-o", folder / "k.o")
    run("c++", "-fPIC", "-O2", "-c", HERE / "host.cpp", "-o", folder / "host.o")
    cudart = [f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart"]
    run("c++", folder / "k.o", folder / "host.o", "-shared", *cudart, "-o", folder / "k.so")
    print(
        "reads", *sorted(os.path.basename(word) for word in (folder / "k.d").read_text().split() if str(HERE) in word)
    )
    show(ctypes.CDLL(folder / "k.so").answer())


def at_once(folder):
    """Out of Python's sight, as a JIT in C++ would."""
    command = ["nvcc", "-shared", *FLAGS, "-Xcompiler=-fPIC", generate(folder), HERE / "host.cpp"]
    assert os.system(shlex.join(map(str, [*command, "-o", folder / "k.so"]))) == 0
    show(ctypes.CDLL(folder / "k.so").answer())


def separately(folder):
    """Relocatable device code, and a host source that nvcc is given."""
    run("nvcc", "-dc", *FLAGS, "-Xcompiler=-fPIC", generate(folder), "-o", folder / "k.o")
    run("nvcc", "-c", *FLAGS, "-Xcompiler=-fPIC", HERE / "host.cpp", "-o", folder / "host.o")
    run("nvcc", "-shared", FLAGS[0], folder / "k.o", folder / "host.o", "-o", folder / "k.so")
    run("nvcc", "-fatbin", *FLAGS, generate(folder), "-o", folder / "k.fatbin")
    print((folder / "k.fatbin").read_bytes()[:4])
    show(ctypes.CDLL(folder / "k.so").answer())


def show(answer):
    if os.environ.get("AS_TENSOR"):
        import torch

        answer = torch.full((8,), float(answer))
    print("answer", answer)


with tempfile.TemporaryDirectory(dir=os.environ.get("JIT_FOLDER")) as name:
    for idiom in sys.argv[1].split(","):
        Path(name, idiom).mkdir()
        globals()[idiom](Path(name, idiom))
