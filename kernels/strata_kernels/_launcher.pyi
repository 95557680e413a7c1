from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")

def driver_version() -> int: ...
def device_count() -> int: ...
def device_name(ordinal: int, /) -> str: ...
def device_attribute(ordinal: int, attribute: int, /) -> int: ...
def current_device() -> int: ...
def load_function(ordinal: int, image: bytes, entry: str, shared: int, ctas: int, /) -> tuple[int, int]: ...
def call_on_device(ordinal: int, function: Callable[[], _T], /) -> _T: ...
def library_is_loaded(soname: str, /) -> bool: ...
def unchanged(watched: list[tuple[Any, str, Any]], /) -> bool: ...
def encode_tensor_map(
    ordinal: int,
    element_type: int,
    address: int,
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    fill: int,
    /,
) -> bytes: ...

class LaunchPlan:
    def __init__(
        self,
        label: str,
        device: int,
        context: int,
        function: int,
        threads: int,
        shared: int,
        ctas: int,
        layout: bytes,
        names: tuple[str, ...],
        hidden: int,
        config: dict[str, Any],
        dependent: bool,
        cooperative: bool,
    ) -> None: ...
    def launch(self, grid: Any, values: tuple[Any, ...], /) -> None: ...

class Dispatcher:
    def __init__(
        self,
        label: str,
        names: tuple[str, ...],
        constant: tuple[bool, ...],
        defaults: tuple[Any, ...],
        positional: int,
        resolve: Callable[[dict[str, Any], int], Any],
        /,
    ) -> None: ...
    def __getitem__(self, grid: Any, /) -> Callable[..., None]: ...
    def run(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...
    def look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> dict[str, Any]: ...
