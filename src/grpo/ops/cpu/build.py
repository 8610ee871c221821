"""The C files in c/, built by the machine's compiler at first use and kept in the user's cache."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

FOLDER = Path(__file__).with_name("c")
# Sums may be reordered. Not -ffast-math, which would let a NaN vanish.
FLAGS = [
    *("-O2", "-ftree-vectorize", "-fpeel-loops", "-march=native", "-fopenmp", "-fno-math-errno"),
    *("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"),
]
WIDE_VECTORS = ["-mprefer-vector-width=512"]
MAX_MESSAGE = 2000

failures: list[str] = []  # why each build that failed did so


@cache
def build(names: tuple[str, ...], dtype: torch.dtype) -> ctypes.CDLL | None:
    """These files as a library, for matrix work in `dtype`. None if there is no compiler for it."""
    cpu = dict(torch.cpu.get_capabilities())
    command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, "-shared", "-fPIC"]
    command += ["-Wl,-Bsymbolic"] * (sys.platform == "linux")  # our `norm` is not another library's
    command += WIDE_VECTORS * bool(cpu.get("avx512_f")) + ["-DBFLOAT16"] * (dtype == torch.bfloat16)
    # Machines with other CPUs may share a home folder.
    sources = [file.read_bytes() for file in sorted(FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr([names, sources, command, sorted(cpu.items())]).encode())
    command += [str(FOLDER / name) for name in names]

    def built_in(folder: Path) -> ctypes.CDLL:
        library = folder / f"kernels-{key.hexdigest()[:24]}.so"
        with suppress(OSError):
            return ctypes.CDLL(str(library))
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:  # another process may be building it too
            draft = Path(scratch, library.name)
            subprocess.run([*command, "-o", draft, "-lm"], check=True, capture_output=True)
            draft.replace(library)
        return ctypes.CDLL(str(library))

    try:
        with suppress(OSError, RuntimeError):  # there is no home folder that can be written
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            return built_in(Path(home, "grpo").absolute())
        with TemporaryDirectory() as folder:
            return built_in(Path(folder))
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()
        failures.append(f"{command[0]} could not build {', '.join(names)}:\n{said:.{MAX_MESSAGE}}")
    except OSError as error:
        failures.append(f"{error}.")
    return None
