"""The optimizers of torch.optim, and the learning-rate schedules of transformers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from isobit._binding import StrPath, check, choose, create, ffi, lib, to_c
from isobit._handle import Closable, Handle
from isobit.errors import InvalidError
from isobit.nn.module import Parameter

Moments = Literal["f32", "bf16-m", "bf16"]


class Optimizer(Closable):
    """Updates every parameter of one model that is not frozen. `lr` may be changed between steps."""

    def __init__(self, params: Iterable[Parameter], lr: float, moments: Moments, **options: Any):
        self.lr, self._parameters, self._norm = lr, list(params), ffi.new("double *")
        if not self._parameters or not all(isinstance(each, Parameter) for each in self._parameters):
            raise InvalidError("an optimizer takes a module's parameters(); groups are not implemented")
        self._net = net = self._parameters[0]._net
        given = {each._variable for each in self._parameters}
        self._others = [variable for variable in net.parameters.values() if variable not in given]
        self._check_parameters()
        options["moments"] = choose("moments", "MOMENTS", moments.replace("-", "_"))
        with net.handle.turn():
            struct = ffi.new("iso_optimizer_options *", options)
            pointer = create("iso_optimizer", lib.iso_optimizer_open, net.handle.pointer, struct)
            self._handle = Handle("optimizer", pointer, lib.iso_optimizer_close, net.handle).close_with(self)

    def _check_parameters(self) -> None:
        for each in self._parameters:
            if each._placed()[0] is not self._net:
                raise InvalidError(
                    "the parameters have moved, or are of two models; make the optimizer after .to()"
                )
        if not self._net.frozen.issuperset(self._others):
            raise InvalidError(
                "an optimizer updates the whole model; set requires_grad=False on what it leaves out"
            )

    def step(self) -> float:
        """Updates the parameters and clears their gradients. Returns the gradient's norm before clipping."""
        self._check_parameters()
        with self._handle.turn():
            check(lib.iso_optimizer_step(self._handle.pointer, self.lr, self._norm))
            self._net.version += 1
            return float(self._norm[0])

    def zero_grad(self) -> None:
        self._net.clear_gradients()

    def save(self, path: StrPath) -> None:
        """Writes the moments and counters. With the module's own file, they resume a run bit for bit."""
        with self._handle.turn():
            check(lib.iso_optimizer_save(self._handle.pointer, to_c(Path(path))))

    def load(self, path: StrPath) -> None:
        with self._handle.turn():
            check(lib.iso_optimizer_load(self._handle.pointer, to_c(Path(path))))


class SGD(Optimizer):
    """`moments` is the type of the momentum's buffer."""

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        moments: Moments = "f32",
    ):
        super().__init__(
            params,
            lr,
            rule=lib.ISO_SGD,
            momentum=momentum,
            moments=moments,
            weight_decay=weight_decay,
            decays_vectors=True,
            max_grad_norm=max_grad_norm,
        )


class Adam(Optimizer):
    """`moments` holds neither moment, the first or both in bf16. A `max_grad_norm` of 0 does not clip."""

    _rule, _default_decay = lib.ISO_ADAM, 0.0

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        decay_vectors: bool = True,
        max_grad_norm: float = 0.0,
        moments: Moments = "f32",
    ):
        super().__init__(
            params,
            lr,
            rule=self._rule,
            beta1=betas[0],
            beta2=betas[1],
            epsilon=eps,
            moments=moments,
            weight_decay=self._default_decay if weight_decay is None else weight_decay,
            decays_vectors=decay_vectors,
            max_grad_norm=max_grad_norm,
        )


class AdamW(Adam):
    """Adam with its decay apart from the gradient, by default 0.01."""

    _rule, _default_decay = lib.ISO_ADAMW, 0.01


class Schedule:
    """Sets an optimizer's rate. Call `step` after each of the optimizer's; `steps_done` resumes a run."""

    def __init__(
        self,
        optimizer: Optimizer,
        kind: Literal["linear", "cosine", "constant"],
        steps: int,
        *,
        warmup_steps: int = 0,
        steps_done: int = 0,
    ):
        self._optimizer, self._peak, self._kind = optimizer, optimizer.lr, choose("kind", "SCHEDULE", kind)
        self._steps, self._warmup_steps, self.steps_done = steps, warmup_steps, steps_done - 1
        self.step()

    def step(self) -> None:
        self.steps_done += 1
        share = lib.iso_schedule_factor(self._kind, self.steps_done + 1, self._warmup_steps, self._steps)
        self._optimizer.lr = self._peak * share
