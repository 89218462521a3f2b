"""The library's machine code, as cuobjdump prints it, and the loops in it."""

import functools
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

LIBRARY = Path(os.environ.get("BLOCKSCALE_COMMAND", "build/bin/blockscale")).parents[1] / "lib/libblockscale.so"

INSTRUCTION_BYTES = 16
# An instruction's address, its text, and the second of its two 64-bit words.
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +([^;]*);.*\n +/\* 0x([0-9a-f]{16})")
BRANCH = re.compile(r"(?:@(\S+) +)?BRA(\S*) +(?:(\S+), +)?0x([0-9a-f]+)")
TRY_WAIT = re.compile(r"SYNCS\S*TRYWAIT +(\w+),")


class Turn(NamedTuple):
    """The slowest way once round a loop, when every barrier is ready at the first try."""

    cycles: int  # The sum of the stall counts. It leaves out waits on scoreboards, so it is a lower bound.
    text: str  # Every instruction of the loop.


class Kernel(NamedTuple):
    target: str
    name: str
    code: dict[int, str]  # By address.
    stalls: dict[int, int]  # The cycles after each instruction before its warp may issue another.

    def loops(self):
        for address, text in self.code.items():
            if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < address:
                yield range(int(branch[1], 16), address + 1, INSTRUCTION_BYTES)

    def main_loops(self):
        """The shortest loop around each MMA."""
        loops = sorted(self.loops(), key=len)
        mmas = [address for address, text in self.code.items() if re.search(r"\b(UTC)?[HOQ]G?MMA\b", text)]
        return {next((loop for loop in loops if address in loop), range(0)) for address in mmas}

    def stage_turns(self):
        """A turn of each innermost loop that waits on a barrier."""
        flow = self._flow()
        before = {address: [] for address in flow}
        for address, targets in flow.items():
            for target in targets:
                before[target].append(address)
        bodies = {head: _loop_body(head, tails, before) for head, tails in _back_edges(flow).items()}
        for head, body in bodies.items():
            text = "\n".join(self.code[address] for address in sorted(body))
            if TRY_WAIT.search(text) and not any(other in body for other in bodies if other != head):
                yield Turn(self._slowest_path(head, body, flow), text)

    def _flow(self):
        """Where each instruction can lead, for those that run when no wait fails."""
        flow, left = {}, [0]
        while left:
            if (address := left.pop()) not in flow:
                flow[address] = self._successors(address)
                left += flow[address]
        return flow

    def _successors(self, address):
        text, following = self.code[address], address + INSTRUCTION_BYTES
        if re.match(r"EXIT|BPT|RET", text):
            return []
        if text.startswith("BRX"):
            return self._cases_of_switch(address)
        branch = BRANCH.match(text)
        # BRA.DIV is for a warp that has diverged, and BRA.U.ANY repeats an instruction for each further lane.
        if not branch or branch[2] in (".DIV", ".U.ANY"):
            return [following] if following in self.code else []
        condition, target = branch[1] or branch[3], int(branch[4], 16)
        if not condition:
            return [target]
        if self._is_result_of_wait(condition.lstrip("!"), address):
            return [following if condition.startswith("!") else target]
        return [following, target]

    def _cases_of_switch(self, address):
        """The listing lacks the jump table, so these are the later instructions that nothing else leads to."""
        targets = {int(branch[4], 16) for text in self.code.values() if (branch := BRANCH.match(text))}
        ends = (at for at, text in self.code.items() if at >= address and re.match(r"BRX|BRA 0x|BPT|EXIT", text))
        return sorted({at + INSTRUCTION_BYTES for at in ends}.intersection(self.code) - targets)

    def _is_result_of_wait(self, predicate, address):
        for earlier in range(address - INSTRUCTION_BYTES, -1, -INSTRUCTION_BYTES):
            text = self.code[earlier]
            if re.search(rf"\b{predicate},", text) or BRANCH.match(text):
                return bool((wait := TRY_WAIT.search(text)) and wait[1] == predicate)
        return False

    def _slowest_path(self, head, body, flow):
        ways_in = dict.fromkeys(body, 0)
        for address in body:
            for target in body.intersection(flow[address]):
                ways_in[target] += 1
        start, ready, slowest = dict.fromkeys(body, 0), [head], 0
        while ready:
            address = ready.pop()
            end = start[address] + self.stalls[address]
            for target in body.intersection(flow[address]):
                if target == head:
                    slowest = max(slowest, end)
                    continue
                start[target] = max(start[target], end)
                ways_in[target] -= 1
                if ways_in[target] == 0:
                    ready.append(target)
        return slowest


def _back_edges(flow):
    """For each loop's head, the instructions that go back to it."""
    tails, seen, path = {}, {0}, {0: iter(flow[0])}
    while path:
        address = next(reversed(path))
        target = next(path[address], None)
        if target is None:
            path.popitem()
        elif target in path:
            tails.setdefault(target, []).append(address)
        elif target not in seen:
            seen.add(target)
            path[target] = iter(flow[target])
    return tails


def _loop_body(head, tails, before):
    body, left = {head}, list(tails)
    while left:
        if (address := left.pop()) not in body:
            body.add(address)
            left += before[address]
    return body


def parse(listing):
    for section in listing.split("code for sm_")[1:]:
        for function in section.split("Function : ")[1:]:
            rows = [(int(at, 16), text, int(word, 16)) for at, text, word in INSTRUCTION.findall(function)]
            code = {at: text for at, text, _ in rows}
            stalls = {at: word >> 41 & 15 for at, _, word in rows}
            yield Kernel(section.split(maxsplit=1)[0], function.split(maxsplit=1)[0], code, stalls)


def dump_library(flag):
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    tool = next(file.locate() for file in files if file.name == "cuobjdump")
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    run = subprocess.run([tool, flag, LIBRARY], capture_output=True, text=True, env=environment)
    if "does not contain device code" in run.stderr:
        pytest.skip("a CPU-only build")
    assert run.returncode == 0, run.stderr
    return run.stdout


@functools.cache
def library_kernels():
    kernels = list(parse(dump_library("-sass")))
    if not kernels:
        pytest.skip("this build holds only PTX")
    return kernels
