"""Makes an environment of conda-forge's packages: conda_environment.py FOLDER PACKAGE..."""

import asyncio
import sys
from pathlib import Path

import rattler


async def main(prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
