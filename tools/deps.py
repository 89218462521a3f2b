"""Installs the pinned header libraries from conda-forge into a folder, without root."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

VERSIONS = {"fmt": "12.2.0", "cli11": "2.7.2", "rapidjson": "1.1.0.post20250205", "indicators": "2.3"}
SPECS = [f"{name}=={version}" for name, version in VERSIONS.items()]


def install_with_micromamba(prefix: Path) -> None:
    options = ["--quiet", "--yes", "--no-deps", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *options, "--prefix", prefix, *SPECS], check=True)


async def install_with_rattler(prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        sys.exit(f"{sys.executable} has no py-rattler, and micromamba is not on PATH. Install either, or run make.")
    records = await rattler.solve(["conda-forge"], SPECS, virtual_packages=rattler.VirtualPackage.detect())
    # Only the headers are used, so the libraries that these packages depend on are left out.
    wanted = [record for record in records if record.name.normalized in VERSIONS]
    await rattler.install(wanted, prefix, show_progress=False)


def main(prefix: Path) -> None:
    stamp = prefix / "blockscale-specs.txt"
    if stamp.exists() and stamp.read_text().split() == SPECS:
        return
    if shutil.which("micromamba"):
        install_with_micromamba(prefix)
    else:
        asyncio.run(install_with_rattler(prefix))
    stamp.write_text("\n".join(SPECS))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
