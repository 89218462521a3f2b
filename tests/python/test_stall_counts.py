"""Budgets for the loops of the Blackwell kernels, which no Blackwell has timed. It needs no GPU.

A warp cannot go round a loop in fewer cycles than its instructions' stall counts add up to. If that sum is near a
stage's time, the loop sets the pace, and not the tensor cores or DRAM. docs/internals/blackwell.md has the figures.
"""

import re
from typing import NamedTuple

import pytest
from sass import library_kernels, parse

COPY = r"\b(?:UBLKCP|UTMALDG|LDGSTS)\b"
# What a role's loop holds, and how many stages' time one turn of it may take. Stall counts leave out the waits on
# scoreboards, so the loops that only issue work keep 30% in hand. At least two decoders take the stages in turn.
ROLES = {"producer": (COPY, 0.7), "mma": (r"\bUTC[HOQ]MMA\b", 0.7), "decoder": (r"\bSTTM\b", 2.0)}

# The cycles of a task's 128 x 128 MMAs over 32 bytes of K, at the chips' published rates.
STEP_CYCLES = {"sm100": 64, "sm120": 512}
B200_DRAM_BYTES_PER_CYCLE = 25  # One SM's share: 7.2 TB/s over 148 SMs at 1.965 GHz.

# By the values of Format: the bits of a weight, with its share of the scale.
WEIGHT_BITS = {"1": 4.5, "2": 4.25, "3": 8.25, "4": 8.25}
MANGLED = re.compile(
    r"5(?P<back_end>sm1[02]0)\d+\w+?_products.*?(?P<job>Packed|Matmul)Job.*?(?P<pair>Scaled|Decoded)"
    r"IL\w+?FormatE(?P<a>\d)EL\w+?(?P<b>\d)ELi(?P<chunks>\d)EEELi(?P<size>\d+)EL\w+?SharingE(?P<sharing>\d)E"
)
PAIR = "2"  # The value of Sharing::kPair.


class Stage(NamedTuple):
    back_end: str
    rows: int
    lines: int
    chunks: int
    decoded: bool
    all_fp4: bool
    weight_bits: float

    @classmethod
    def of(cls, kernel):
        name = MANGLED.search(kernel.name)
        decoded = name["pair"] == "Decoded"
        all_fp4 = not decoded and max(WEIGHT_BITS[name["a"]], WEIGHT_BITS[name["b"]]) < 8
        size = int(name["size"])
        tile = (128, size) if name["job"] == "Packed" else (size, 256 if name["sharing"] == PAIR else 128)
        return cls(name["back_end"], *tile, int(name["chunks"]), decoded, all_fp4, WEIGHT_BITS[name["a"]])

    def cycles(self):
        """Its shortest time. Only t32 is credited with DRAM's: the others also serve sizes whose weights are in L2."""
        mma = STEP_CYCLES[self.back_end] * (2 if self.all_fp4 else 4) * self.rows * self.lines / 128**2
        weight_bytes = self.rows * (64 if self.decoded else 128) * self.weight_bits / 8
        return self.chunks * (max(mma, weight_bytes / B200_DRAM_BYTES_PER_CYCLE) if self.lines == 32 else mma)

    def has(self, role):
        return role == "producer" or (self.back_end == "sm100" and (role == "mma" or self.decoded))

    def most_cycles(self, role):
        return int(ROLES[role][1] * self.cycles())


@pytest.fixture(scope="module")
def kernels():
    """Each Blackwell kernel, with its loops."""
    found = [kernel for kernel in library_kernels() if re.search(r"5sm1[02]0\d+\w+?_products", kernel.name)]
    if not any(kernel.target.startswith("1") for kernel in library_kernels()):
        pytest.skip("this build has no Blackwell target")
    assert found
    return [(kernel, list(kernel.stage_turns())) for kernel in found]


@pytest.mark.parametrize("role", ROLES)
def test_each_loop_keeps_to_its_budget(kernels, role):
    instruction = re.compile(ROLES[role][0])
    slow = []
    for kernel, turns in kernels:
        stage = Stage.of(kernel)
        own = [turn for turn in turns if instruction.search(turn.text)]
        assert bool(own) == stage.has(role), kernel.name
        # No loop escapes by having a shape that is not recognised.
        in_loops = sum(len(instruction.findall(turn.text)) for turn in own)
        assert in_loops == len(instruction.findall("\n".join(kernel.code.values()))), kernel.name
        for turn in own:
            if turn.cycles > (most := stage.most_cycles(role)):
                slow.append(f"sm_{kernel.target} {stage}: {turn.cycles} cycles, over {most}")
    assert slow == []


def test_no_copy_is_in_a_loop_over_lanes(kernels):
    """ptxas makes one, at 30 to 43 cycles a turn, unless it knows that a single lane or uniform operands issue it."""
    assert [kernel.name for kernel, _ in kernels if any("BRA.U.ANY" in text for text in kernel.code.values())] == []


def test_sm120_loads_a_stages_first_fragments_among_the_mmas_of_the_one_before(kernels):
    for kernel, turns in kernels:
        stage = Stage.of(kernel)
        if stage.back_end != "sm120" or stage.decoded:
            continue
        # Only the loops for whole tiles test a barrier ahead of time.
        whole = [turn.text for turn in turns if re.search(r"PHASECHK.TRANS64 ", turn.text)]
        assert whole, kernel.name
        for text in whole:
            before_wait, _, after_wait = text.partition("TRYWAIT")
            assert before_wait.count("MMA") > after_wait.count("MMA") >= 8, kernel.name
            assert "LDSM" in after_wait, kernel.name
            # Only the back edge keeps a stage's release behind its loads.
            assert "SYNCS.ARRIVE" in before_wait and "SYNCS.ARRIVE" not in after_wait, kernel.name


def test_a_turn_takes_the_slower_branch_and_no_retry():
    program = [
        (9, "UMOV UR4, URZ"),
        (2, "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR9], R7"),
        (5, "@!P0 BRA 0x90"),
        (5, "@P1 BRA 0x60"),
        (3, "UBLKCP.S.G [UR8], [UR10], UR6"),
        (5, "BRA 0x70"),
        (15, "UTMALDG.3D [UR8], [UR18]"),
        (6, "BRA.U UP0, 0x10"),
        (5, "EXIT"),
        (2, "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR9], R7"),
        (5, "@!P0 BRA 0x90"),
        (5, "BRA 0x30"),
    ]
    rows = (f"/*{16 * i:04x}*/ {text};\n /* 0x{stall << 41:016x} */\n" for i, (stall, text) in enumerate(program))
    (kernel,) = parse("code for sm_100\nFunction : kernel\n" + "".join(rows))
    assert [turn.cycles for turn in kernel.stage_turns()] == [2 + 5 + 5 + 15 + 6]
