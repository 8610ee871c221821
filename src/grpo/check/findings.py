"""Compare results, and report a fault with the smallest input that shows it."""

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from grpo.check.batches import ARGUMENTS, LossInputs, shrink
from grpo.check.subject import Raised, Reading, Subject

TOLERANCE = 1.5e-3  # relative; float32 inside, or 1e-3 added to a denominator, stays within it
IMPORTS = {"torch": "import torch", "numpy": "import numpy as np", "jax": "import jax.numpy as jnp"}
Evidence = tuple[str, str] | None  # what was expected and what came, if they differ
Test = Callable[[LossInputs], Evidence]


@dataclass(frozen=True)
class Finding:
    message: str
    batch: LossInputs
    expected: str
    got: str

    def report(self, subject: Subject) -> str:
        """The message, followed by Python code that builds the input."""
        code = [IMPORTS[subject.library]]
        module = code[0].split()[-1]
        types = subject.dtypes(self.batch)
        for name, array, dtype in zip(ARGUMENTS, self.batch.arrays, types, strict=True):
            values = (array.astype(int) if name == "mask" else array.round(10) + 0.0).tolist()
            if module == "torch":
                grad = ", requires_grad=True" * (name == "logp")
                code.append(f"{name} = torch.tensor({values}, dtype=torch.{dtype}{grad})")
            else:  # JAX has float64 only on request
                dtype = dtype.replace("64", "32") if module == "jnp" else dtype
                code.append(f'{name} = {module}.array({values}, dtype="{dtype}")')
        code += [f"# expected: {self.expected}", f"# got:      {self.got}"]
        return f"Fault: {self.message}\n\n" + textwrap.indent("\n".join(code), "    ")


def search(message: str, test: Test, batches: Iterable[LossInputs]) -> Finding | None:
    """A Finding for the first of `batches` that fails `test`, shrunk. None if all pass."""

    def fails(batch: LossInputs) -> Evidence:
        try:
            return test(batch)
        except Raised:  # the function does not take this shape
            return None

    for batch in filter(fails, batches):
        batch = shrink(batch, fails)
        if evidence := fails(batch):
            return Finding(message, batch, *evidence)
    return None


def close(got: ArrayLike, expected: ArrayLike, size: float, tolerance: float = TOLERANCE) -> bool:
    """Whether they differ by at most tolerance * size. `size` is that of the terms summed."""
    return bool(np.all(abs(np.subtract(got, expected)) <= tolerance * size + 1e-13))


def compare(
    got: Reading, expected: Reading, value: bool = True, gradient: bool = True, size: float = 0
) -> Evidence:
    """How they differ, if they do. `size` widens the tolerance for terms that should be 0."""
    slopes = np.zeros(1) if expected.gradient is None else abs(expected.gradient)
    height = abs(expected.value) + slopes.sum() / 4 + size
    if value and not close(got.value, expected.value, height):
        return f"value {expected.value:.6g}", f"value {got.value:.6g}"
    if not gradient or got.gradient is None or expected.gradient is None:
        return None
    if close(got.gradient, expected.gradient, slopes.max() + size):
        return None
    return f"gradient {numbers(expected.gradient)}", f"gradient {numbers(got.gradient)}"


def shown(reading: Reading) -> str:
    value = f"value {reading.value + 0.0:.6g}"
    return value if reading.gradient is None else f"{value}, gradient {numbers(reading.gradient)}"


def numbers(array: ArrayLike) -> str:
    return str(np.vectorize(lambda x: float(f"{x + 0.0:.5g}"))(array).tolist())
