"""Every error that the runtime raises on purpose."""


class StrataError(RuntimeError):
    """The base of them all."""


class DriverError(StrataError):
    """There is no driver or no GPU, or a driver call failed."""


class CacheError(StrataError):
    """The wheel that this GPU needs is missing, stale or damaged."""


class LaunchError(StrataError):
    """The arguments were refused before the GPU saw anything."""


class MissError(LaunchError):
    """The cache holds no variant for these arguments."""


class UnsupportedError(MissError):
    """The project left this kernel or variant out of this arch, or it does not fit the GPU."""
