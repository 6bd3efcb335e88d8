"""Finds faults in a compiled kernel: in its SASS, in ptxas's log, and in Triton's GPU IR."""

import contextlib
import io
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_DOT = re.compile(r"tt\.dot |warp_group_dot ")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?\s*([\w.]+)\s*([^;]*);")
# These name a predicate before the register that they write, or begin with one that they read.
_PREDICATE_FIRST = ("SHFL", "LOP3", "ATOM")
_WRITES_NONE = ("BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC")
_MOST_GROUPS = 8
_FP8_PRODUCT = re.compile(r"QG?MMA\.\w+\.F32\.E4M3\.E4M3")


def keep_ptxas_logs():
    """Puts each log in its kernel's metadata, which Triton caches. So these get their own cache."""
    from triton import knobs
    from triton.backends.nvidia.compiler import CUDABackend

    assemble = CUDABackend.make_cubin

    def make_cubin(self, ptx, metadata, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            cubin = assemble(self, ptx, metadata, *arguments)
        metadata["ptxas_log"] = log.getvalue()
        return cubin

    CUDABackend.make_cubin = make_cubin
    knobs.nvidia.dump_ptxas_log = True
    knobs.cache.dir = str(Path(knobs.cache.dir, "with-ptxas-logs"))


def disassemble(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def inspect(binary):
    """Of a kernel that was compiled after `keep_ptxas_logs`."""
    log, ptx = binary.metadata.ptxas_log, binary.asm["ptx"]
    sass = disassemble(binary.asm["cubin"]) if "wgmma." in ptx or "e4m3" in ptx else ""
    return {
        "kernel": binary.name,
        "shared_bytes": binary.metadata.shared,
        "multiplies": bool(_DOT.search(binary.asm["ttgir"])),
        "matrix_units": "mma." in ptx,
        "fp8_units": bool(_FP8_PRODUCT.search(sass)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "spilled_bytes": spilled_bytes(log),
        "serialised": serialised(log),
        "buffer_depths": buffer_depths(binary.asm["ttgir"]),
        "hazards": register_hazards(sass) if "wgmma." in ptx else [],
    }


def spilled_bytes(log):
    counts = re.findall(r"(\d+) bytes spill stores", log)
    assert counts, f"ptxas said nothing of spills: {log!r}"
    return sum(map(int, counts))


def serialised(log):
    """Where ptxas waits for a `wgmma` that the kernel meant to leave running."""
    return re.findall(r"\(C75\d\d\).*(?:serialized|warpgroup\.wait is injected).*", log)


def buffer_depths(ttgir):
    """For each matrix that an inner loop loads and multiplies, its buffers in shared memory.

    With one, a load can't overlap the use of the tile before. A load straight to registers has 0.
    """
    allocated = r"ttg\.local_alloc\s+: \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x"
    depths = list(map(int, re.findall(allocated, ttgir)))
    innermost = r"^( +)[^\n]*scf\.for (?:(?!scf\.for ).)*?^\1\}"
    for loop in re.finditer(innermost, ttgir, re.MULTILINE | re.DOTALL):
        if _DOT.search(loop[0]):
            depths += [0] * len(re.findall(r"tt\.load .*: tensor<\d+x\d+x", loop[0]))
    return depths


@dataclass(frozen=True)
class _Instruction:
    text: str
    conditional: bool
    opcode: str
    operands: list[str]

    def registers(self, operand, count):
        first = re.match(r"R(\d+)", self.operands[operand]) if self.operands[operand:] else None
        return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())

    def written(self):
        name, *modifiers = self.opcode.split(".")
        if name in _WRITES_NONE:
            return frozenset()
        if name == "LDSM":
            count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
        elif "128" in modifiers or name in ("HMMA", "IMMA"):
            count = 4
        elif name in ("F2F", "I2F", "F2I"):  # the result's type comes first
            count = 2 if modifiers and modifiers[0] in ("F64", "S64", "U64") else 1
        elif name == "CS2R":
            count = 1 if "32" in modifiers else 2
        else:
            count = 2 if {"64", "WIDE"} & {*modifiers} or name in ("DADD", "DMUL", "DFMA") else 1
        after_predicate = name.startswith(_PREDICATE_FIRST) and self.operands[0].startswith("P")
        return self.registers(int(after_predicate), count)

    def wgmma_registers(self):
        """Its sums, and its left operand unless that is in shared memory."""
        shape = re.search(r"GMMA\.64x(\d+)x", self.opcode)
        return self.registers(0, int(shape[1]) // 2) | self.registers(1, 4)


def _parse(sass):
    """The instructions, and the index of each label."""
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.search(line):
            address, guard, opcode, operands = found.groups()
            text = f"{address}: {opcode} {operands}".strip()
            code.append(_Instruction(text, bool(guard), opcode, operands.strip().split(", ")))
    assert code, "no instruction was understood"
    return code, labels


def _successors(code, labels, index):
    instruction, following = code[index], [index + 1] if index + 1 < len(code) else []
    name = instruction.opcode.split(".")[0]
    if name in ("EXIT", "RET"):
        return following if instruction.conditional else []
    assert name != "BRX", "a jump table can't be followed"
    if name not in ("BRA", "CALL"):
        return following
    target = labels.get(instruction.operands[-1].strip("`()"))
    if name == "CALL":
        return following if target is None else [target, *following]
    assert target is not None, instruction.text
    may_pass = instruction.conditional or len(instruction.operands) > 1
    return [target, *following] if may_pass else [target]


def register_hazards(sass):
    """Instructions that write a register of a `wgmma` that may still run, on any path.

    `gsb0` on a `wgmma` closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` waits for all but the
    last n groups. A state holds the registers of each group in flight, and of the open one last.
    """
    code, labels = _parse(sass)
    hazards, seen, queue = set(), set(), [(0, (frozenset(),))]
    while queue:
        if (state := queue.pop()) in seen:
            continue
        seen.add(state)
        index, groups = state
        instruction = code[index]
        if "GMMA" in instruction.opcode:
            groups = (*groups[:-1], groups[-1] | instruction.wgmma_registers())
            if "gsb0" in instruction.operands:
                groups = (*groups, frozenset())
            if len(groups) > _MOST_GROUPS:  # or a loop that never waits would have no last state
                groups = (groups[0] | groups[1], *groups[2:])
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            if not instruction.conditional:
                groups = groups[-1 - int(instruction.operands[1], 16) :]
        elif any(instruction.written() & group for group in groups):
            hazards.add(instruction.text)
        queue += [(successor, groups) for successor in _successors(code, labels, index)]
    return sorted(hazards)
