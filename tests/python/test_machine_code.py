"""What the compiler made of the GPU kernels, on every target in the build. It needs no GPU."""

import re

import pytest
from command import blockscale
from sass import dump_library, library_kernels

# A kernel's mangled name, and the instructions that it exists for.
INTENDED = {
    "4sm80.*band_product.*Lb0EEE": ("HMMA.16816", "LDGSTS", "LDSM"),
    "4sm80.*band_product.*Lb1EEE": ("IMMA.16832", "LDGSTS", "LDSM"),
    "4sm80.*multiply_tiles": ("HMMA.16816", "LDGSTS", "LDSM"),
    "4sm90.*multiply_tiles.*Expanded": ("HGMMA.64x256x16", "UBLKCP.S.G.MULTICAST"),
    "4sm90.*multiply_tiles.*Folded": ("QGMMA.64x128x32", "UBLKCP.S.G.MULTICAST"),
    "4sm90.*transposed_bands": ("HGMMA.64x160x16", "UBLKCP", "UTMALDG.3D", "USETMAXREG"),
    "transposed_product": ("HMMA.16816", "LDGSTS", "LDSM.16.MT88"),
    "4sm90.*band_products": ("GMMA.64x", "UBLKCP"),
    "4sm90.*band_products.*Li160E": ("x160x", "LDGSTS", "USETMAXREG"),
    "4sm90.*band_products.*Lb1EEE": ("QGMMA",),
    "4sm90.*band_gemm": ("GMMA.64x16x", "UBLKCP", "UTMALDG.3D", "STAS.128"),
    "4sm90.*band_gemm.*Li256E": ("x256x", "UTMASTG.3D", "USETMAXREG"),
    "few_tokens.*4sm90": ("HMMA.16816", "UBLKCP", "STAS"),
    "few_tokens.*9blackwell": ("HMMA.16816", "UBLKCP", "STAS"),
    "few_tokens.*4sm80": ("HMMA.16816", "LDGSTS"),
    "5sm120.*warp_products.*Decoded": ("HMMA.16816", "UBLKCP", "UTMALDG.2D.GATHER4", "LDGSTS", "USETMAXREG"),
    "5sm120.*warp_products.*PackedJob.*Scaled": ("MMA.SF.168", "UTMALDG.2D.GATHER4", "LDGSTS", "USETMAXREG"),
    "5sm120.*warp_products.*MatmulJob": ("MMA.SF.168", "UTMALDG.3D", "LDSM", "USETMAXREG"),
    "5sm120.*warp_products.*MatmulJob.*FormatE[34]E": ("LDSM.8.MT1616",),
    "5sm120.*probe": ("MMA.SF.168",),
    "5sm100.*probe": ("MMA",),
    "5sm100.*tensor_products.*SharingE2E": ("MMA.2CTA", "UTCBAR.2CTA.MULTICAST"),
    "5sm100.*tensor_products.*Decoded": ("UTCHMMA", "STTM", "LDTM", "UTMALDG.2D.GATHER4", "LDGSTS"),
    "5sm100.*tensor_products.*PackedJob.*Scaled": ("MMA", "UTCCP", "LDTM", "UTMALDG.2D.GATHER4", "LDGSTS"),
    "5sm100.*tensor_products.*MatmulJob": ("MMA", "UTCCP", "LDTM.x32", "UBLKCP.S.G.MULTICAST", "STG.E.ENL2.256"),
    "5sm100.*tensor_products.*SharingE1E": ("UTMALDG.3D.MULTICAST", "UTCBAR.MULTICAST"),
    "norm_tile.*RoundedY.*ModeE1": ("F2FP.SATFINITE.E4M3", "HMNMX2.BF16", "STAS"),
    "rms_backward": ("LDGSTS",),
}
# How the targets of those that are not for every one start.
ONLY_FOR = {"4sm90": ("90",), "5sm100": ("10", "11"), "5sm120": ("12",), "9blackwell": ("1",), "norm_tile": ("9", "1")}


@pytest.fixture(scope="module")
def kernels():
    return library_kernels()


@pytest.mark.parametrize("pattern", INTENDED)
def test_kernels_hold_their_instructions(kernels, pattern):
    matching = [kernel for kernel in kernels if re.search(pattern, kernel.name)]
    starts = next((starts for name, starts in ONLY_FOR.items() if name in pattern), "")
    targets = {kernel.target for kernel in kernels if kernel.target.startswith(starts)}
    assert {kernel.target for kernel in matching} == targets
    for kernel in matching:
        text = "\n".join(kernel.code.values())
        assert [wanted for wanted in INTENDED[pattern] if wanted not in text] == [], (kernel.target, kernel.name)


def test_sm120_has_no_copy_that_it_lacks(kernels):
    """ptxas would turn one into a call to the driver."""
    for kernel in kernels:
        if kernel.target.startswith("12") and re.search("5sm120|few_tokens|norm_tile", kernel.name):
            assert not re.search(r"MULTICAST|SCATTER4|CALL\.ABS", "\n".join(kernel.code.values())), kernel.name


def test_blackwell_encodes_fp4_in_hardware(kernels):
    encoders = r"quantize_rows.*InputQuantE[236]E|PackedJob.*ScaledIL\w+?FormatE[12]ELS\w_[12]E"
    matching = [kernel for kernel in kernels if kernel.target.startswith("1") and re.search(encoders, kernel.name)]
    assert bool(matching) == any(kernel.target.startswith("1") for kernel in kernels)
    assert [kernel.name for kernel in matching if "F2FP.SATFINITE.E2M1" not in "".join(kernel.code.values())] == []


def test_the_ptx_holds_every_portable_kernel_and_suits_any_gpu(kernels):
    targets = blockscale("doctor")["targets"]
    ptx = dump_library("-ptx")
    assert set(re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)) == ({"sm_80"} if "ptx" in targets else set())
    if "ptx" in targets and "80" in targets:
        assert set(re.findall(r"\.entry (\w+)", ptx)) == {kernel.name for kernel in kernels if kernel.target == "80"}


def test_no_main_loop_spills(kernels):
    loops = [(kernel, loop) for kernel in kernels for loop in kernel.main_loops()]
    assert loops
    spilling = {
        (kernel.target, kernel.name)
        for kernel, loop in loops
        if any(re.search(r"\b(STL|LDL)\b", kernel.code[address]) for address in loop)
    }
    assert spilling == set()
