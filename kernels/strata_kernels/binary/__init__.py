"""What a library, fatbin, cubin or PTX file holds, read from its headers: nothing is loaded, run or decompressed."""

from strata_kernels.binary.contents import Binary, BinaryError, Fatbin, Image
from strata_kernels.binary.reader import defined_symbols, read_binary, read_stream, undefined_symbols

__all__ = [
    "Binary",
    "BinaryError",
    "Fatbin",
    "Image",
    "defined_symbols",
    "read_binary",
    "read_stream",
    "undefined_symbols",
]
