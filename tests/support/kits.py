"""What the runtime's tests need that only the build machine can make. scripts/hosts.py makes it for other hosts."""

import subprocess
from pathlib import Path

from strata_build.toolchains import HostCompiler


def compile_standin(platform, folder):
    library = Path(folder, "nvcuda.dll" if platform.is_windows else "libcuda.so.1")
    own = ["-static"] if platform.is_windows else ["-fPIC", f"-Wl,-soname,{library.name}"]
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run([HostCompiler(platform).tool("gcc"), "-shared", *own, source, "-o", library], check=True)
    return library
