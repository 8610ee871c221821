"""Call the audited function: find the library and the types that it takes, and differentiate it."""

import contextlib
import inspect
import io
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np

from grpo.check.batches import ARGUMENTS, LossInputs, ragged
from grpo.core.arrays import Floats
from grpo.errors import UserError, describe

LIBRARIES = ("torch", "numpy", "jax")
SIGNATURE = f"f({', '.join(ARGUMENTS)})"
GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 48)  # the row counts that a function may need a multiple of
QUICK_XLA = {"xla_backend_optimization_level": 0}  # compiling is most of an audit of JAX
STEP = 2.0**-13  # of finite differences: exact in float32, and inside GSPO's clip range


class Raised(Exception):
    """The audited function raised, or returned something that is not a loss."""


class NotALoss(Exception):
    """Its result is not one number, which no other way of calling it would change."""


@dataclass(frozen=True)
class Reading:
    value: float
    gradient: Floats | None  # (N, L), in logp; None without automatic differentiation

    @property
    def finite(self) -> bool:
        gradient = 0 if self.gradient is None else self.gradient
        return bool(np.isfinite(self.value) and np.isfinite(gradient).all())


@dataclass
class Subject:
    """The audited function, and the way to call it."""

    function: Callable[..., Any]
    library: str
    dtype: str
    mask_dtype: str
    group: int = 1  # it takes only multiples of this many rows
    spare_columns: int = 0  # 1 if it cannot take L = 1
    differentiable: bool = True
    max_drift: float = math.inf  # it must match a known loss only up to this |logp - old_logp|
    _compiled: Any = field(default=None, init=False)
    _readings: dict[object, Reading] = field(default_factory=dict, init=False)

    def read(self, batch: LossInputs) -> Reading:
        key = batch.dtype, batch.mask.shape, *(array.tobytes() for array in batch.arrays)
        if key not in self._readings:
            self._readings[key] = self.read_uncached(batch)
        return self._readings[key]

    def read_uncached(self, batch: LossInputs) -> Reading:
        with _silenced():
            if self.library == "torch":
                return self._torch(batch)
            if self.library == "jax":
                return self._jax(batch)
            return Reading(float(self._call(*self._arrays(batch))), None)

    def clips(self, batch: LossInputs) -> bool:
        """Whether its autograd graph may hold a clip. Values cannot reveal one that never acts."""
        with contextlib.suppress(Raised), _silenced():
            if self.library == "jax":
                import jax

                with jax.enable_x64(True):
                    graph = jax.make_jaxpr(self._call)(*self._arrays(batch))
                return bool(re.search(r"= (min|clamp)\b", str(graph)))
            nodes, seen = [self._torch_loss(batch)[1].grad_fn], set()
            while nodes:
                seen.add(node := nodes.pop())
                nodes += [
                    before for before, _ in node.next_functions if before not in {None} | seen
                ]
            return any(re.match("Clamp|Min|Max", node.name()) for node in seen)
        return True

    def slopes(self, batch: LossInputs) -> Floats:
        """The gradient. Without autograd, central differences, which ignore stop-gradients."""
        if (gradient := self.read(batch).gradient) is not None:
            return gradient
        slopes = np.zeros(batch.logp.shape)
        for index in np.ndindex(slopes.shape):
            step = np.zeros(slopes.shape)
            step[index] = STEP
            up, down = (self.read(replace(batch, logp=batch.logp + s)) for s in (step, -step))
            slopes[index] = (up.value - down.value) / (2 * STEP)
        return slopes

    def shaped(self, token: LossInputs) -> LossInputs:
        """Repeat and pad a batch of one token to the smallest shape that the function takes."""
        batch = token.rows([0] * self.group) if self.group > 1 else token
        return batch.widened() if self.spare_columns else batch

    def dtypes(self, batch: LossInputs) -> list[str]:
        """The dtype to pass each argument as."""
        logps = batch.dtype or self.dtype
        others = "float32" if logps == "bfloat16" else logps
        return [logps] * 3 + [others, others if self.mask_dtype == "float" else self.mask_dtype]

    def _arrays(self, batch: LossInputs) -> list[Any]:
        return list(map(np.array, batch.arrays, self.dtypes(batch)))

    def _torch_loss(self, batch: LossInputs) -> tuple[Any, Any]:
        """Call the function on tensors, and return (logp, loss)."""
        import torch

        types = [getattr(torch, name) for name in self.dtypes(batch)]
        with torch.inference_mode(False), torch.enable_grad():
            logp, *others = (
                torch.tensor(a, dtype=t) for a, t in zip(batch.arrays, types, strict=True)
            )
            return logp, self._call(logp.requires_grad_().clone(), *others)  # a leaf refuses edits

    def _torch(self, batch: LossInputs) -> Reading:
        import torch

        logp, loss = self._torch_loss(batch)
        if not isinstance(loss, torch.Tensor):
            return Reading(float(loss), None)
        gradient = None
        if loss.requires_grad:
            with torch.inference_mode(False):
                (gradient,) = torch.autograd.grad(loss, logp, allow_unused=True)
        gradient = torch.zeros_like(logp) if gradient is None else gradient
        return Reading(loss.item(), gradient.double().cpu().numpy())

    def _jax(self, batch: LossInputs) -> Reading:
        import jax

        types = [jax.numpy.dtype(name) for name in self.dtypes(batch)]
        with jax.enable_x64(True):
            arrays = [jax.device_put(a.astype(t)) for a, t in zip(batch.arrays, types, strict=True)]
            if not self.differentiable:
                return Reading(float(self._call(*arrays)), None)
            if self._compiled is None:
                self._compiled = jax.jit(jax.value_and_grad(self._call), compiler_options=QUICK_XLA)
            try:
                loss, gradient = self._compiled(*arrays)
            except Exception:  # it may branch on values, which only jit forbids
                loss, gradient = jax.value_and_grad(self._call)(*arrays)
                self._compiled = jax.value_and_grad(self._call)
        return Reading(float(loss), np.asarray(gradient).astype(np.float64))

    def _call(self, *arrays: Any) -> Any:
        loss = loss_in(self.function(*arrays))
        if isinstance(loss, float | int | np.generic | np.ndarray) and self.differentiable:
            raise TypeError(f"it returns a {type(loss).__name__}, which has no gradient")
        if isinstance(loss, float | int):
            return loss
        if not hasattr(loss, "shape"):
            raise NotALoss(f"it returns {type(loss).__name__}")
        if np.prod(loss.shape) != 1:
            raise NotALoss(f"it returns an array of shape {tuple(loss.shape)}")
        made_by = type(loss).__module__.split(".")[0].removesuffix("lib")
        if made_by in ("torch", "jax") and made_by != self.library:
            raise TypeError(f"it returns a {made_by} array")  # which has a gradient to check
        return loss.reshape(())


def loss_in(result: Any) -> Any:
    """The loss in a function's result, which may be a tuple, dict or object with metrics too."""
    loss = result[0] if isinstance(result, tuple | list) and result else result
    return loss.get("loss", loss) if isinstance(loss, Mapping) else getattr(loss, "loss", loss)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide the function's output and warnings, and turn any error that it raises into Raised."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (Exception, SystemExit) as error:
            raise Raised(describe(error).splitlines()[0]) from error


def require_library(library: str) -> None:
    if library not in LIBRARIES:
        raise UserError(f"The library is {library!r}. Choose one of: {', '.join(LIBRARIES)}.")
    if find_spec(library) is None:
        raise UserError(f"{library} is not installed. Install it, or choose another library.")


def make_subject(function: Callable[..., Any], library: str) -> Subject:
    """The first way of calling `function` that works, with `library` tried first."""
    if library != "torch":  # the default, which a numpy or JAX user need not have
        require_library(library)
    function = positional(function)
    errors: dict[str, Raised] = {}
    # A function that fails on all but square batches is callable; the audit says what is wrong.
    for batch in (ragged(GROUPS[-1], 5, 0.1), ragged(4, 4, 0.1)):
        for subject in _ways_to_call(function, library):
            try:
                subject.read(batch)
            except Raised as error:
                if isinstance(error.__cause__, NotALoss):
                    raise UserError(
                        f"The function must return one number, or a tuple that starts with it, "
                        f"but {error.__cause__}. Wrap it in a function that does."
                    ) from None
                errors.setdefault(subject.library, error)
            else:
                return _with_smallest_shape(_numpy_if_no_gradient(subject, batch))
    lines = [f"  with {name} arrays: {error}" for name, error in errors.items()]
    if find_spec(library) is None:
        lines.append(f"  {library} is not installed")
    raise UserError(
        f"The function raises when called as {SIGNATURE}, where advantages is (N,) and the "
        "others are (N, L):\n" + "\n".join(lines)
    )


def _ways_to_call(function: Callable[..., Any], library: str) -> Iterator[Subject]:
    # An integer mask comes last: ~mask and logp[mask] accept it, and mean something else.
    types = list(product(("float", "bool", "int64"), ("float64", "float32")))
    order = list(product((True, False), dict.fromkeys((library, *LIBRARIES))))
    if library == "jax":  # its functions take numpy arrays too, which would hide a lost gradient
        order.insert(1, (False, "jax"))
    for differentiable, name in order:
        if name in sys.modules or (name == library and find_spec(name)):
            for mask_dtype, dtype in types:
                exact = differentiable and name != "numpy"
                yield Subject(function, name, dtype, mask_dtype, differentiable=exact)


def _numpy_if_no_gradient(subject: Subject, batch: LossInputs) -> Subject:
    """Switch to numpy if tensors give no gradient, as in a loop over math.exp()."""
    gradient = subject.read(batch).gradient
    if subject.library == "torch" and gradient is not None and not gradient.any():
        plain = replace(subject, library="numpy", differentiable=False)
        with contextlib.suppress(Raised):
            plain.read(batch)
            return plain
    return subject


def _with_smallest_shape(subject: Subject) -> Subject:
    """Find the smallest batch that it takes, which a fixed group size or squeeze() may limit."""
    for spare_columns, group in product((0, 1), GROUPS):
        with contextlib.suppress(Raised):
            if subject.read(ragged(group, 1, 0.1).widened(spare_columns)).finite:
                subject.group, subject.spare_columns = group, spare_columns
                break
    return subject


def positional(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking the five arguments in our order even if it names them in another."""
    if not callable(function):
        raise UserError(f"This is a {type(function).__name__}. Name a function {SIGNATURE}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may have none
        return function
    with contextlib.suppress(TypeError):
        if set(ARGUMENTS) <= set(signature.parameters):
            signature.bind(**dict.fromkeys(ARGUMENTS))
            return lambda *arrays: function(**dict(zip(ARGUMENTS, arrays, strict=True)))
    try:
        signature.bind(*ARGUMENTS)
    except TypeError as error:
        raise UserError(
            f"The function cannot be called as {SIGNATURE}: {error}. "
            "Give its other arguments defaults, or wrap it in a function that has this signature."
        ) from None
    return function
