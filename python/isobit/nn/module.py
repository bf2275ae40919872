"""Modules and their parameters. The outermost module puts them on a runtime when it is first used."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from isobit._binding import StrPath, lib
from isobit.errors import InvalidError
from isobit.nn._net import Dims, Floats, Net, Variable, buffer
from isobit.nn.tensor import Tensor, as_tensor, to_numpy
from isobit.runtime import Runtime

if TYPE_CHECKING:
    from typing_extensions import Self


class Parameter(Tensor):
    """A tensor that is trained, if it is an attribute of a Module."""

    def __init__(self, values: Any, requires_grad: bool = True):
        self._first_values: Floats | None = to_numpy(values).astype(np.float32, order="C")
        self._declare(self._first_values.shape, lib.ISO_FILL, 0.0, requires_grad)

    @classmethod
    def drawn(
        cls, shape: tuple[int, ...], kind: Literal["fill", "uniform", "normal"], scale: float
    ) -> "Parameter":
        """Values that depend on the module's seed and the parameter's name alone, on every machine."""
        parameter = cls.__new__(cls)
        parameter._first_values = None
        kinds = {"fill": lib.ISO_FILL, "uniform": lib.ISO_UNIFORM, "normal": lib.ISO_NORMAL}
        parameter._declare(shape, kinds[kind], scale, True)
        return parameter

    def _declare(self, shape: tuple[int, ...], kind: int, scale: float, requires_grad: bool) -> None:
        self._shape, self._draw, self._requires_grad = Dims(shape), (kind, scale), requires_grad
        self._place = None
        self._feeds, self._recipe = {}, None

    def _make_in(self, net: Net, name: str) -> Variable:
        values = self.numpy() if self._place else self._first_values
        variable = net.parameters[name] = net.build("iso_net_parameter", (name, self._shape, *self._draw))
        if values is not None:
            net.call("iso_net_write", variable, buffer(values))
        net.freeze(variable, not self._requires_grad)
        return variable

    def _placed(self) -> tuple[Net, Variable]:
        if not self._place:
            raise InvalidError(
                "this parameter has no place yet; make it an attribute of a Module (in a ModuleList, not a "
                "list), and call the outermost module or its .to()"
            )
        return self._place

    @property
    def _net(self) -> Net:  # type: ignore[override]
        return self._placed()[0]

    @property
    def _variable(self) -> Variable:  # type: ignore[override]
        return self._placed()[1]

    def _check_fresh(self) -> None:
        """A parameter always stands for its latest values."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._shape)

    def numel(self) -> int:
        return int(np.prod(self._shape))

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self._place:
            self._net.freeze(self._variable, not value)
        self._requires_grad = value

    def _read(self, function: str) -> Floats:
        values = np.empty(self._shape, np.float32)
        self._net.call(function, self._variable, buffer(values))
        return values

    def numpy(self) -> Floats:
        """A copy of the values."""
        return self._read("iso_net_read")

    @property
    def grad(self) -> Floats:
        """A copy of the gradient. It exists between `backward` and the optimizer's step."""
        return self._read("iso_net_gradient")

    def _fitted(self, values: Any) -> Floats:
        array = to_numpy(values).astype(np.float32, order="C")
        if array.shape != self.shape:
            raise InvalidError(f"values of shape {array.shape} do not fit a parameter of shape {self.shape}")
        return array

    def copy_(self, values: Any) -> None:
        """Replaces the values."""
        if self._place:
            self._net.call("iso_net_write", self._variable, buffer(self._fitted(values)))
            self._net.version += 1
        else:
            self._first_values = self._fitted(values)


def _is_array(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__dlpack__")


class Module:
    """Define `forward`, and keep parameters and other modules in attributes."""

    training = True
    _net: Net | None = None

    forward: Callable[..., Any]

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Arrays among the arguments become tensors."""
        if len(inputs) == 1 and not options:
            (x,) = inputs
            return self.forward(as_tensor(self._placed(), x) if _is_array(x) else x)
        everything = (*inputs, *options.values())
        if any(map(_is_array, everything)):
            net = next((x._net for x in everything if isinstance(x, Tensor)), None) or self._placed()
            inputs = tuple(as_tensor(net, x) if _is_array(x) else x for x in inputs)
            options = {name: as_tensor(net, x) if _is_array(x) else x for name, x in options.items()}
        return self.forward(*inputs, **options)

    def _members(
        self, prefix: str = "", seen: set[int] | None = None
    ) -> Iterator[tuple[str, "Module | Parameter"]]:
        """Everything inside, once each, under the first name that leads to it."""
        seen = {id(self)} if seen is None else seen
        for name, value in vars(self).items():
            if isinstance(value, Module | Parameter) and id(value) not in seen:
                seen.add(id(value))
                yield prefix + name, value
                if isinstance(value, Module):
                    yield from value._members(f"{prefix}{name}.", seen)

    def modules(self) -> list["Module"]:
        return [self, *(value for _, value in self._members() if isinstance(value, Module))]

    def _parameters(self) -> dict[str, Parameter]:
        return {name: value for name, value in self._members() if isinstance(value, Parameter)}

    def to(
        self,
        device: str | Runtime = "auto",
        *,
        math: Literal["x16", "f32", "x8"] = "x16",
        seed: int = 0,
        **machine: Any,
    ) -> "Self":
        """Chooses where to run, with the keywords of Runtime. The seed decides every random draw.

        Parameters that have values keep them. Gradients and optimizers do not move.
        """
        if isinstance(device, Runtime) and machine:
            raise TypeError(f"{', '.join(machine)} cannot change a Runtime that is open")
        net = Net(device if isinstance(device, Runtime) else Runtime(device, **machine), math, seed)
        made = [(parameter, parameter._make_in(net, name)) for name, parameter in self._parameters().items()]
        for parameter, variable in made:
            parameter._place, parameter._first_values = (net, variable), None
        for module in self.modules():
            module._net = net
        return self

    def _placed(self) -> Net:
        if self._net is None:
            # A new wrapper around modules that have a place, such as a slice of a model, shares it.
            nets = {parameter._place and parameter._net for parameter in self._parameters().values()}
            self._net = (nets.pop() if len(nets) == 1 else None) or self.to()._placed()
        return self._net

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        self._placed()
        return list(self._parameters().items())

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def train(self, mode: bool = True) -> "Self":
        """Turns dropout on or off."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> "Self":
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> "Self":
        for parameter in self._parameters().values():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        """Clears the gradients of the whole model."""
        self._placed().clear_gradients()

    def state_dict(self) -> dict[str, Floats]:
        """Copies of the parameters. One that is shared appears once."""
        return {name: parameter.numpy() for name, parameter in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Changes nothing unless all names and shapes match."""
        parameters = self._parameters()
        if odd := sorted(parameters.keys() ^ state.keys()):
            raise InvalidError(f"these are in only one of the module and the state: {', '.join(odd)}")
        for name, values in [(name, parameters[name]._fitted(state[name])) for name in parameters]:
            parameters[name].copy_(values)

    def _whole_net(self) -> Net:
        net = self._placed()
        if {name: parameter._variable for name, parameter in self._parameters().items()} != net.parameters:
            raise InvalidError("only the outermost module is saved and loaded; use state_dict for a part")
        return net

    def save(self, path: StrPath) -> None:
        """Writes the parameters as safetensors."""
        self._whole_net().call("iso_net_save", str(Path(path)))

    def load(self, path: StrPath) -> None:
        """Reads safetensors with exactly this module's names and shapes."""
        net = self._whole_net()
        net.call("iso_net_load", str(Path(path)))
        net.version += 1
