"""Installs the pinned header libraries from conda-forge into a folder, without root."""

import shutil
import subprocess
import sys
from pathlib import Path

SPECS = ["fmt==12.2.0", "cli11==2.7.2", "rapidjson==1.1.0.post20250205", "indicators==2.3"]


def main(prefix: Path) -> None:
    stamp = prefix / "blockscale-specs.txt"
    if stamp.exists() and stamp.read_text().split() == SPECS:
        return
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not on PATH")
    subprocess.run(["micromamba", "create", "-qy", "--no-deps", "-p", prefix, "-c", "conda-forge", *SPECS], check=True)
    stamp.write_text("\n".join(SPECS))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
