"""Say why PyTorch cannot be installed here, before pip fails to find it."""

import platform
import sys


def obstacle(python: "tuple[int, int]", macos: str, machine: str) -> str:
    """Return what rules this machine out, or nothing. `macos` is empty on other systems."""
    if not (3, 11) <= python <= (3, 14):
        return "Python 3.11 to 3.14 is needed. Name one, as in: make PYTHON=python3.12"
    if macos and machine != "arm64":
        return "PyTorch has no build for Intel Macs, or for an Intel Python on Apple silicon."
    if macos and int(macos.split(".")[0]) < 14:
        return "PyTorch needs macOS 14 or later."
    return ""


if __name__ == "__main__":
    version = sys.version_info.major, sys.version_info.minor
    sys.exit(obstacle(version, platform.mac_ver()[0], platform.machine()) or 0)
