"""Download the wheels of the newest tag before this version into a folder. A first release makes no folder."""

import argparse
import contextlib
import subprocess
import sys

from packaging.version import InvalidVersion, Version

from strata_kernels import __version__


def previous_version() -> Version | None:
    tags = subprocess.run(["git", "tag", "--list", "v*"], check=True, stdout=subprocess.PIPE, text=True).stdout
    versions = []
    for tag in tags.split():
        with contextlib.suppress(InvalidVersion):
            versions.append(Version(tag))
    return max((each for each in versions if each < Version(__version__) and not each.is_prerelease), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    if not (version := previous_version()):
        print(f"No tag comes before v{__version__}, so there is nothing to compare with.")
        return
    download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", folder]
    if subprocess.run([*download, f"strata-kernels[all]=={version}"]).returncode:
        sys.exit(f"Could not download release {version}. If it was never published, delete the tag v{version}.")


if __name__ == "__main__":
    main()
