"""Finding methods, and reading their inputs, parameters and help from the functions themselves."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar, overload

from docstring_parser import Docstring, numpydoc
from pydantic import ConfigDict, TypeAdapter, ValidationError

from napari_stx.model.errors import InputError
from napari_stx.model.parameters import Hint

STAGES = ("open", "register", "decode", "segment", "assign", "analyse")
REQUIRED = inspect.Parameter.empty
_QUESTIONS = (
    *("celltypes", "genes", "patterns", "domains"),
    *("neighbours", "signalling", "reference", "deconvolution", "subcellular"),
)
"""The packages of analyses, in the order in which users come to them. Others follow."""

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter:
    """One keyword of a method."""

    name: str
    annotation: Any
    default: Any
    """`REQUIRED` if the user must give it."""
    help: str

    @functools.cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """Validates values, and gives the type and bounds as ``json_schema()``."""
        config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
        return TypeAdapter(self.annotation, config=config)

    @property
    def hints(self) -> set[Hint]:
        """The hints anywhere in the annotation."""
        return {part for part in _parts(self.annotation) if isinstance(part, Hint)}

    def validate(self, value: Any) -> Any:
        """The value as the method wants it, or an `InputError`."""
        try:
            return self.adapter.validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise InputError(f"{self.name} cannot be {value!r}: it {reason}.") from None


@dataclass(frozen=True)
class Method:
    """A function whose positional arguments are data, and whose keywords are its parameters."""

    function: Callable[..., Any]
    recommended: bool = False
    needs: str | None = None
    """The optional package, and the extra of the same name, that it cannot run without."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def stage(self) -> str:
        _, layer, package, *_ = self.function.__module__.split(".")
        return package if layer == "methods" else "open"

    @property
    def question(self) -> str:
        """What it answers: the first line of its package's docstring."""
        package = sys.modules[self.function.__module__.rpartition(".")[0]]
        return (package.__doc__ or "").splitlines()[0]

    @functools.cached_property
    def doc(self) -> Docstring:
        return numpydoc.parse(self.function.__doc__)

    @property
    def summary(self) -> str:
        return self.doc.short_description or ""

    @property
    def references(self) -> str:
        """The papers to cite, a line each."""
        return "\n".join(m.description or "" for m in self.doc.meta if m.args == ["references"])

    @functools.cached_property
    def inputs(self) -> dict[str, bool]:
        """The names of the data that it takes, and whether each is required."""
        arguments = inspect.signature(self.function).parameters.values()
        return {a.name: a.default is REQUIRED for a in arguments if a.kind is not a.KEYWORD_ONLY}

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        arguments = inspect.signature(self.function).parameters.values()
        keywords = [a for a in arguments if a.kind is a.KEYWORD_ONLY]
        # Only keywords are resolved, so that slow imports such as anndata's can stay late.
        annotated = SimpleNamespace(__annotations__={a.name: a.annotation for a in keywords})
        scope = vars(sys.modules[self.function.__module__])
        types = typing.get_type_hints(annotated, scope, include_extras=True)
        return {
            a.name: Parameter(a.name, types[a.name], a.default, self.help(a.name)) for a in keywords
        }

    def help(self, argument: str) -> str:
        """What the docstring says of an input or a parameter, on one line."""
        for entry in self.doc.params:
            if argument in entry.arg_name.split(", "):
                return " ".join((entry.description or "").split())
        return ""

    @property
    def install_hint(self) -> str | None:
        """What to tell the user if the method cannot run as things are installed."""
        if self.needs is None or importlib.util.find_spec(self.needs):
            return None
        return f"{self.name} needs {self.needs}: install it with `pip install {self.needs}`."

    def validate(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The given keywords, checked against their types and bounds."""
        for name in values:
            if name not in self.parameters:
                known = ", ".join(self.parameters) or "none"
                raise InputError(f"{self.name} has no parameter {name!r}: it has {known}.")
        for name, parameter in self.parameters.items():
            if parameter.default is REQUIRED and name not in values:
                raise InputError(f"{self.name} needs a value for {name}: {parameter.help}")
        return {name: self.parameters[name].validate(value) for name, value in values.items()}


_METHODS: dict[str, Method] = {}


@overload
def method(function: F, /) -> F: ...
@overload
def method(*, recommended: bool = False, needs: str | None = None) -> Callable[[F], F]: ...
def method(function: Any = None, *, recommended: bool = False, needs: str | None = None) -> Any:
    """Offer a function in the dock, on the command line and in recipes, and check its keywords."""
    if function is None:
        return functools.partial(method, recommended=recommended, needs=needs)

    @functools.wraps(function)
    def checked(*data: Any, **keywords: Any) -> Any:
        if hint := described.install_hint:
            raise InputError(hint)
        named = {name: keywords.pop(name) for name in described.inputs if name in keywords}
        return function(*data, **named, **described.validate(keywords))

    described = _METHODS[function.__name__] = Method(checked, recommended, needs)
    return checked


@functools.cache
def methods_of(stage: str) -> tuple[Method, ...]:
    """A stage's methods, grouped by question, with the recommended one first in each group."""
    package = importlib.import_module(f"{__package__}.{stage}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    found = (one for one in _METHODS.values() if one.stage == stage)
    return tuple(sorted(found, key=_place))


def _place(method: Method) -> tuple[Any, ...]:
    package = method.function.__module__.split(".")[:-1]
    rank = [*_QUESTIONS, package[-1]].index(package[-1])
    return rank, package, not method.recommended, method.name


def all_methods() -> Iterator[Method]:
    """Every method, stage by stage. Later stages are imported only if they are reached."""
    for stage in STAGES[1:]:
        yield from methods_of(stage)


def find_method(name: str, stage: str | None = None) -> Method:
    """The method of this name."""
    names = []
    for one in methods_of(stage) if stage else all_methods():
        if one.name == name.replace("-", "_"):
            return one
        names.append(one.name)
    close = difflib.get_close_matches(name, names, 1)
    remedy = f"did you mean {close[0]}?" if close else "`napari-stx methods` lists them."
    raise InputError(f"There is no {stage + ' ' if stage else ''}method {name!r}: {remedy}")


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)
