"""Which installed cell serves a GPU, and why the others don't. It asks the driver nothing."""

from __future__ import annotations

from strata_kernels import __version__
from strata_kernels.errors import CacheError, install_command
from strata_kernels.format.entries import LaunchOptions, Library, Variant
from strata_kernels.format.manifest import Manifest
from strata_kernels.runtime.discovery import Installed
from strata_kernels.runtime.driver import Device
from strata_matrix import CELLS, PLATFORMS, Arch, Cell, Target, Version, this_platform
from strata_matrix.tuples import NamedTuple


class Selection(NamedTuple):
    manifest: Manifest
    device: Device
    driver: Version
    replayed: bool  # STRATA_KERNELS_AS names another arch, so the driver compiles that cell's PTX

    @property
    def cell(self) -> Cell:
        return self.manifest.cell

    @property
    def fallback(self) -> bool:
        """Machine code built for another arch of the same major."""
        return not self.replayed and self.cell.arch.number != self.device.number

    def image_of(self, variant: Variant) -> tuple[str, str]:
        """The file that the driver is given, and its hash."""
        if self.device.is_simulated:
            return variant.ptx, variant.ptx_sha256
        return self.manifest.image_of(variant, replayed=self.replayed)

    @property
    def level(self) -> str:
        if self.device.is_simulated:
            return "simulated"
        return "replayed" if self.replayed else "fallback" if self.fallback else "native"

    def options_of(self, variant: Variant) -> LaunchOptions:
        """What it is launched with."""
        return variant.options.on(self.cell.arch.features)

    def why_not(self, image: Variant | Library) -> str | None:
        """Why this image of the cell cannot run on the real device, or None if it can."""
        if self.device.is_simulated and isinstance(image, Library):
            return "its host code starts its kernels through cudart, which cannot use the simulator"
        if reason := Target.parse(image.target).why_not(self.device.number, ptx=self.replayed):
            return reason
        floor = Version.parse(image.ptx_driver_floor if self.replayed else image.driver_floor)
        if self.driver < floor:
            return _driver_too_old(floor, self.driver)
        shared = image.static_shared + (image.shared if isinstance(image, Variant) else 0)
        if shared > self.device.shared_limit:
            return f"it needs {shared} bytes of shared memory, and the limit is {self.device.shared_limit}"
        return self.why_recalled(image)

    def why_recalled(self, image: Variant | Library) -> str | None:
        """The known fault that touches this image, and what to do. `why_not` includes it."""
        if self.manifest.toolchain.get("strata-kernels") == __version__:
            return None  # the build avoids every fault that its release knows
        from strata_kernels.runtime.recall import Replay, why_recalled

        return why_recalled(self.manifest, image, Replay(self.device.number, self.driver) if self.replayed else None)


class Choice:
    def __init__(
        self,
        selection: Selection | None,
        rejected: dict[str, str],
        advice: str | None = None,
        command: str | None = None,
    ) -> None:
        self.selection = selection
        self.rejected = rejected  # cell → why it was passed over
        # What gives this GPU a wheel of its own: a command, or else advice. Neither is set if it has one.
        self.advice = advice
        self.command = command

    @property
    def remedy(self) -> str | None:
        return f"Run: {self.command}" if self.command else self.advice

    def error(self, project: str, device: Device) -> CacheError:
        lines = [f"No wheel of {project} serves {device}. Installed:{'' if self.rejected else ' none.'}"]
        lines += [f"  {cell}: {reason}" for cell, reason in self.rejected.items()]
        return CacheError("\n".join(filter(None, [*lines, self.advice])), command=self.command)


def choose_cell(
    installed: Installed,
    device: Device,
    driver: Version,
    *,
    cudart_major: int | None = None,
    as_arch: Arch | None = None,
    platform: str | None = None,
) -> Choice:
    """The exact arch first, then the cudart major that is already in the process, then the newer CUDA.

    `platform` is the one whose wheels are advised. By default it is this Python's.
    """
    replayed = as_arch is not None and as_arch.number != device.number
    versions = sorted({manifest.version for manifest in installed.manifests})
    rejected = {cell: str(error) for cell, error in installed.unreadable.items()}
    usable = []
    for manifest in installed.manifests:
        reason = why_not_cell(manifest.cell, device, driver, as_arch)
        if installed.version not in (None, manifest.version):
            reason = f"it is version {manifest.version}, and {installed.project} is {installed.version}"
        elif installed.version is None and len(versions) > 1:
            reason = f"it is version {manifest.version}, and the cells installed disagree ({', '.join(versions)})"
        if reason:
            rejected[manifest.cell.name] = reason
        else:
            usable.append(manifest)
    usable.sort(key=lambda manifest: preference(manifest.cell, cudart_major), reverse=True)
    rejected |= {other.cell.name: f"{usable[0].cell} suits it better" for other in usable[1:]}
    selection = Selection(usable[0], device, driver, replayed) if usable else None
    if selection and not selection.fallback:
        return Choice(selection, rejected)
    return Choice(selection, rejected, **_remedy(installed, device, driver, as_arch, platform or this_platform()))


def preference(cell: Cell, cudart_major: int | None) -> tuple[int, bool, int]:
    return cell.arch.number, cell.cuda.major == cudart_major, cell.cuda.major


def why_not_cell(cell: Cell, device: Device, driver: Version, as_arch: Arch | None = None) -> str | None:
    if as_arch and cell.arch != as_arch:
        return f"STRATA_KERNELS_AS is {as_arch}"
    if reason := Target(cell.arch.number).why_not(device.number, ptx=as_arch is not None):
        return reason
    return _driver_too_old(cell.driver_floor, driver) if driver < cell.driver_floor else None


def _driver_too_old(floor: Version, driver: Version) -> str:
    from strata_matrix import driver_branch

    needed = f"{floor} ({branch} or later)" if (branch := driver_branch(floor)) else floor
    return f"it needs a driver for CUDA {needed}, and this one has {driver}"


def _remedy(
    installed: Installed, device: Device, driver: Version, as_arch: Arch | None, platform: str
) -> dict[str, str | None]:
    project = installed.project
    if as_arch and as_arch.number > device.number:
        return {"advice": f"{as_arch} code cannot be replayed on an older GPU. Unset STRATA_KERNELS_AS."}
    if platform not in PLATFORMS:
        return {"advice": f"There are no wheels for {platform}. They exist for {', '.join(PLATFORMS)}."}
    offered = [cell for cell in CELLS if PLATFORMS[platform] in cell.platforms]
    runnable = [cell for cell in offered if not why_not_cell(cell, device, max(driver, cell.driver_floor), as_arch)]
    if not runnable:
        if device.number < offered[0].arch.number:
            return {
                "advice": f"sm{device.number} is older than {offered[0].arch}, the oldest with a wheel for {platform}."
            }
        portable = max(
            cell.arch for cell in offered if not Target.parse(cell.arch.triton_target).why_not(device.number, ptx=True)
        )
        replay = f"{install_command(project, portable)}, and set STRATA_KERNELS_AS={portable}"
        return {"advice": f"sm{device.number} has no wheel for {platform}. To run an older arch's PTX on it: {replay}"}
    arch = runnable[-1].arch
    floor = min(cell.driver_floor for cell in runnable if cell.arch == arch)
    if driver < floor:
        return {"advice": f"Upgrade the NVIDIA driver: {_driver_too_old(floor, driver)}."}
    if broken := [cell for cell in installed.unreadable if cell.startswith(f"{arch}-")]:
        return {"command": installed.unreadable[broken[0]].command}
    if arch.number != device.number and not as_arch and any(m.cell.arch == arch for m in installed.manifests):
        return {"advice": f"sm{device.number} has no wheel of its own yet."}
    return {"command": install_command(project, arch, version=installed.version)}
