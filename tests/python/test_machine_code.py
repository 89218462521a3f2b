"""What the compiler made of the GPU kernels, on every target in the build. It needs no GPU."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

LIBRARY = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).parents[1] / "lib/libblockscale.so"

# A kernel's mangled name, and the instructions that it exists for.
INTENDED = {
    "4sm80.*band_product": ("HMMA.16816", "LDGSTS", "LDSM"),
    "4sm80.*multiply_tiles": ("HMMA.16816", "LDGSTS", "LDSM"),
    "4sm90.*multiply_tiles": ("HGMMA.64x256x16", "UBLKCP.S.G.MULTICAST"),
    "4sm90.*band_products": ("GMMA.64x", "UBLKCP"),
    "4sm90.*band_products.*Li160E": ("x160x", "LDGSTS", "USETMAXREG"),
    "4sm90.*band_products.*Li256E": ("x256x", "UTMALDG.3D", "USETMAXREG"),
    "4sm90.*band_products.*Lb1E": ("QGMMA",),
    "4sm90.*few_tokens": ("HMMA.16816", "STAS"),
    "4sm90.*skinny_product": ("HGMMA.64x32x16", "UBLKCP", "LDGSTS", "STAS.128"),
    "5sm120.*warp_products.*Decoded": ("HMMA.16816", "UBLKCP", "UTMALDG.2D.GATHER4", "LDGSTS", "USETMAXREG"),
    "5sm120.*warp_products.*PackedJob.*Scaled": ("MMA.SF.168", "UTMALDG.2D.GATHER4", "LDGSTS", "USETMAXREG"),
    "5sm120.*warp_products.*MatmulJob": ("MMA.SF.168", "UTMALDG.3D", "LDSM", "USETMAXREG"),
    "5sm100.*tensor_products.*Decoded": ("UTCHMMA", "STTM", "LDTM", "UTMALDG.2D.GATHER4", "LDGSTS"),
    "5sm100.*tensor_products.*PackedJob.*Scaled": ("MMA", "UTCCP", "LDTM", "UTMALDG.2D.GATHER4", "LDGSTS"),
    "5sm100.*tensor_products.*MatmulJob": ("MMA", "UTCCP", "LDTM", "UTMALDG.3D.MULTICAST", "UTCBAR.MULTICAST"),
    "norm_tile.*RoundedY.*ModeE1": ("F2FP.SATFINITE.E4M3", "HMNMX2.BF16", "STAS"),
    "rms_backward": ("LDGSTS",),
}
# How the targets of those that are not for every one start.
ONLY_FOR = {"4sm90": ("90",), "5sm100": ("10", "11"), "5sm120": ("12",), "norm_tile": ("9", "1")}


class Kernel(NamedTuple):
    target: str
    name: str
    code: dict[int, str]  # By address.

    def loops(self):
        for address, text in self.code.items():
            if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < address:
                yield range(int(branch[1], 16), address + 1, 16)

    def main_loops(self):
        """The shortest loop around each MMA."""
        loops = sorted(self.loops(), key=len)
        mmas = [address for address, text in self.code.items() if re.search(r"\b(UTC)?[HOQ]G?MMA\b", text)]
        return {next((loop for loop in loops if address in loop), range(0)) for address in mmas}


@pytest.fixture(scope="module")
def kernels():
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    tool = next(file.locate() for file in files if file.name == "cuobjdump")
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    run = subprocess.run([tool, "-sass", LIBRARY], capture_output=True, text=True, env=environment)
    if "does not contain device code" in run.stderr:
        pytest.skip("a CPU-only build")
    assert run.returncode == 0, run.stderr
    found = []
    for section in run.stdout.split("code for sm_")[1:]:
        for function in section.split("Function : ")[1:]:
            code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +([^;]*);", function)}
            found.append(Kernel(section.split(maxsplit=1)[0], function.split(maxsplit=1)[0], code))
    return found


@pytest.mark.parametrize("pattern", INTENDED)
def test_kernels_hold_their_instructions(kernels, pattern):
    matching = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
    targets = {kernel.target for kernel in kernels if kernel.target.startswith(ONLY_FOR.get(pattern.split(".")[0], ""))}
    assert {kernel.target for kernel in matching} == targets
    for kernel in matching:
        text = "\n".join(kernel.code.values())
        assert [wanted for wanted in INTENDED[pattern] if wanted not in text] == [], (kernel.target, kernel.name)


def test_sm120_has_no_copy_that_it_lacks(kernels):
    """ptxas would turn one into a call to the driver."""
    for kernel in kernels:
        if kernel.target.startswith("12") and "5sm120" in kernel.name:
            assert not re.search(r"MULTICAST|SCATTER4|CALL\.ABS", "\n".join(kernel.code.values())), kernel.name


def test_no_main_loop_spills(kernels):
    loops = [(kernel, loop) for kernel in kernels for loop in kernel.main_loops()]
    assert loops
    spilling = {
        (kernel.target, kernel.name)
        for kernel, loop in loops
        if any(re.search(r"\b(STL|LDL)\b", kernel.code[address]) for address in loop)
    }
    assert spilling == set()
