"""Compiles the builtin engine's kernels to PTX, or checks the PTX. Run it as build-kernels."""

import argparse
import ctypes
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gisagent.stress.worker.builtin.modules import FOLDER, MODULES, Module

NVIDIA = Path(sysconfig.get_path("platlib"), "nvidia")
ASSEMBLERS = (NVIDIA / "cuda_nvcc/bin/ptxas", NVIDIA / "cu13/bin/ptxas")
SOURCE = b'#include "units.cu"\n#include "memory.cu"\n'
# The Jetson TX1 and TX2 give a block half of an SM's registers.
HALF_THE_REGISTERS = (53, 62)
# In one step of each unit. fp16 has 94 in one pipe, and again as many that its two pipes share.
HOPPER_INSTRUCTIONS = {
    "DFMA": 46,
    "DMUL": 23,
    "FFMA": 188,
    "FMUL ": 94,
    "HFMA2 ": 130,
    "HFMA2.MMA": 40,
    "MUFU": 18,
    "DMMA": 7,
    "HMMA": 51,
    "HGMMA": 8,
    "IMMA": 17,
    "QGMMA": 3,
}
HEADING = "// Made from units.cu and memory.cu by scripts/build-kernels. Do not edit.\n"


def compile_to_ptx(module: Module) -> str:
    libraries = NVIDIA / "cuda_nvrtc/lib"
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.11.8"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.11.2"))
    program = ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    architecture = module.target.removeprefix("sm_").removesuffix("a")
    words = [f"--gpu-architecture=compute_{architecture}", "--std=c++17", f"-I{FOLDER}"]
    options = (ctypes.c_char_p * len(words))(*(word.encode() for word in words))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE, b"kernels.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(words), options):
        sys.exit(fetch("ProgramLog"))

    # A compiler declares its own PTX version, whatever the code needs, and an older driver refuses
    # that. The assembler checks every instruction against the version that we declare instead.
    code = fetch("PTX").partition(".address_size")[2]
    lines = [line.rstrip() for line in f".address_size{code}".splitlines()]
    body = "".join(f"{line}\n" for line in lines if line and not line.lstrip().startswith("//"))
    return f"{HEADING}.version {module.ptx_version}\n.target {module.target}\n{body}"


def architectures() -> dict[int, Path]:
    """Every architecture that either assembler knows, with the newer one that does."""
    found = {}
    for assembler in ASSEMBLERS:
        text = subprocess.run([assembler, "--help"], capture_output=True, text=True).stdout
        found |= {int(number): assembler for number in re.findall(r"'sm_(\d+)'", text)}
    return found


def assemble(module: Module, number: int, assembler: Path) -> str | None:
    """What is wrong, if anything. Registers that spill to memory would slow a unit down."""
    name = module.target if module.target.endswith("a") else f"sm_{number}"
    words = [assembler, f"-arch={name}", module.path, "-o", "/dev/null"]
    words += [] if number in HALF_THE_REGISTERS else ["--warn-on-spills"]
    done = subprocess.run(words, capture_output=True, text=True)
    failed = done.returncode or done.stderr
    return f"{module.target}.ptx for {name}:\n{done.stderr}" if failed else None


def missing_instructions() -> list[str]:
    """The assembler may drop work that it thinks is needless, or move it to another pipe."""
    with tempfile.NamedTemporaryFile() as code:
        words = ["-arch=sm_90a", MODULES[-1].path, "-o", code.name]
        subprocess.run([ASSEMBLERS[-1], *words], check=True)
        listing = subprocess.check_output(
            [NVIDIA / "cu13/bin/nvdisasm", "-c", code.name], text=True
        )
    return [
        f"Hopper's code has {found} of {name}, and the source asks for {count}."
        for name, count in HOPPER_INSTRUCTIONS.items()
        if (found := listing.count(f" {name}")) < count
    ]


def check() -> list[str]:
    problems = [
        f"{module.target}.ptx is out of date. Run scripts/build-kernels."
        for module in MODULES
        if Path(module.path).read_text() != compile_to_ptx(module)
    ]
    problems += missing_instructions()
    jobs = []
    for number, assembler in sorted(architectures().items()):
        fitting = [module for module in MODULES if module.suits(divmod(number, 10))]
        # The module for a current driver, and the one for a driver too old for that.
        newest = fitting[-2:] if fitting[-1].cuda_version > 11020 else fitting[-1:]
        jobs += [(module, number, assembler) for module in newest]
    with ThreadPoolExecutor() as pool:
        problems += filter(None, pool.map(lambda job: assemble(*job), jobs))
    print("assembled for", *dict.fromkeys(f"sm_{number}" for _, number, _ in jobs))
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        for module in MODULES:
            Path(module.path).write_text(compile_to_ptx(module))
    sys.exit("\n".join(check()) or None)


if __name__ == "__main__":
    main()
