"""Runs transforms that are not medkdu's: a user's function or class, or one of MONAI's, torchvision's or TorchIO's.

They run in the loader, on one (C, ...) float tensor at a time. Each is tried on random images before any training.
"""

import copy
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medkdu.errors import InputError
from medkdu.plugins import resolve
from medkdu.seeds import seeded

Shape = tuple[int, ...]

# A transform may act only now and then, so it is tried on about this many values before any training.
_VALUES_TRIED = 2**22
_MOST_TRIALS = 32


@dataclass(frozen=True)
class ExternalTransform:
    """Calls another library's transform on one image, with seeded generators, and checks what it returns.

    Attributes:
        name: As in the recipe.
        shape: That of every view that it returns.
        spacing: The size of a voxel in mm, which some of TorchIO's arguments are measured against.
        torch_only: It is known to draw from torch's global generator alone, so no other is seeded.
    """

    name: str
    transform: Callable[[Any], Any]
    shape: Shape
    spacing: tuple[float, ...]
    torch_only: bool = False

    def __call__(self, image: Tensor) -> Tensor:
        view = self.unchecked(image)
        if view.shape != self.shape:
            raise _changed_shape(self.name, image.shape, view.shape)
        return view

    @torch.no_grad()
    def unchecked(self, image: Tensor) -> Tensor:
        """Return the view, whatever its shape."""
        if self.torch_only:
            view = self._apply(image)
        else:
            with _other_generators_from_torch(self.transform):
                view = self._apply(image)
        if isinstance(view, np.ndarray):
            view = torch.from_numpy(view.copy())  # torch takes no negative strides
        if not isinstance(view, Tensor) or not view.is_floating_point():
            kind = view.dtype if isinstance(view, Tensor) else type(view).__name__
            raise InputError(f"augment: {self.name} returns {kind}. It must return the image, as a tensor of floats.")
        # MONAI and torchvision return subclasses, which would carry their bookkeeping into the network.
        return view.as_subclass(Tensor).float()

    def _apply(self, image: Tensor) -> Any:
        tio = sys.modules.get("torchio")
        if tio is None or not isinstance(self.transform, tio.Transform):
            return self.transform(image)
        is_picture = image.ndim == 3
        volume = tio.ScalarImage(tensor=image[..., None] if is_picture else image, affine=np.diag([*self.spacing, 1.0]))
        view = self.transform(tio.Subject(image=volume))["image"].data.float()
        return view.squeeze(-1) if is_picture else view

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the transform by value. Spawned loader workers cannot import a lambda or a notebook's class."""
        from joblib import wrap_non_picklable_objects  # type: ignore[import-untyped]

        return vars(self) | {"transform": wrap_non_picklable_objects(self.transform, keep_wrapper=False)}


def imported_transform(
    name: str, options: dict[str, Any], shape: Shape, final_sides: Shape, spacing: tuple[float, ...] = (1, 1, 1)
) -> ExternalTransform:
    """Return the transform that a recipe names as `package.module:name`, once it has passed its trials.

    It is given images of `shape`. It must keep that, or cut the sides to `final_sides`, the recipe's image.shape.
    """
    part = resolve(name, "augment")
    if not callable(part):
        raise InputError(f"augment: {name} is a {type(part).__name__}. Name a class or a function of one image.")
    trials = min(_MOST_TRIALS, max(1, _VALUES_TRIED // math.prod(shape)))
    with _explaining_errors(name, part):
        always = ExternalTransform(name, _instantiate(part, options | _always_on(part)), shape, spacing)
        view_shape = _trial(always, shape, 0).shape
        if view_shape not in (shape, (shape[0], *final_sides)):
            raise _changed_shape(name, shape, view_shape)
        transform = ExternalTransform(name, _instantiate(part, options), tuple(view_shape), spacing)
        _check_repeatable(always, shape, 0)
        for trial in range(trials):
            view = _check_repeatable(transform, shape, trial)
            if view.shape != view_shape:
                raise _changed_shape(name, shape, view_shape if view.shape == shape else view.shape)
    return transform


def torchio_transform(
    kind: type, options: dict[str, Any], shape: Shape, spacing: tuple[float, ...]
) -> ExternalTransform:
    """Return one of TorchIO's own transforms, once it has been tried on an image of `shape`."""
    name = kind.__name__
    with _explaining_errors(name, kind):
        always = ExternalTransform(name, _instantiate(kind, options | {"p": 1}), shape, spacing, torch_only=True)
        view_shape = _trial(always, shape, 0).shape
        if view_shape != shape:
            raise _changed_shape(name, shape, view_shape)
        return ExternalTransform(name, _instantiate(kind, {"copy": False} | options), shape, spacing, torch_only=True)


def _instantiate(part: Any, options: dict[str, Any]) -> Callable[[Any], Any]:
    """Return an instance of a class, or a function or an object with its arguments bound."""
    arguments = {key: _with_tuples(value) for key, value in options.items()}
    if inspect.isclass(part):
        # What a class draws when it is made must be the same in every process, and after a resume.
        with seeded("augment"), _other_generators_from_torch(None):
            instance: Any = part(**arguments)
        return instance
    # Seeding changes an object, and a run's identity holds a digest of the user's own.
    part = copy.deepcopy(part)
    return partial(part, **arguments) if arguments else part


def _with_tuples(value: Any) -> Any:
    """Turn YAML's lists into tuples, since TorchIO takes only those."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _argument_names(part: Any) -> list[str]:
    names = []
    with suppress(TypeError, ValueError):  # a compiled function may have no signature
        parameters = inspect.signature(part).parameters.values()
        names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not inspect.isclass(part):
        return names[1:]
    tio = sys.modules.get("torchio")
    return [*names, "p"] if tio and issubclass(part, tio.Transform) and "p" not in names else names


def _always_on(part: Any) -> dict[str, float]:
    """Return the argument that makes one of the three libraries' random transforms act every time."""
    if inspect.isclass(part) and part.__module__.startswith(("monai.", "torchio.", "torchvision.")):
        return {key: 1.0 for key in ("p", "prob") if key in _argument_names(part)}
    return {}


def _trial(transform: ExternalTransform, shape: Shape, number: int) -> Tensor:
    with seeded("trial", number):
        return transform.unchecked(torch.rand(shape))


def _check_repeatable(transform: ExternalTransform, shape: Shape, number: int) -> Tensor:
    """Return the view of one trial, which must come out the same a second time."""
    first = _trial(transform, shape, number).clone()
    second = _trial(transform, shape, number)
    if first.shape != second.shape or not torch.allclose(first, second, equal_nan=True):
        raise InputError(
            f"augment: {transform.name} gives two views from one seed, so a run could not be repeated or resumed. "
            "Draw from the global generator of torch, numpy.random or random, and not from one of its own. A Compose "
            "of MONAI's has its own: name it directly, and do not call it from a function."
        )
    return first


def _changed_shape(name: str, before: Shape, after: Shape) -> InputError:
    return InputError(
        f"augment: {name} changes the image's shape, from {tuple(before)} to {tuple(after)}. Remove it or make it keep "
        "the shape, which image.shape sets."
    )


@contextmanager
def _explaining_errors(name: str, part: Any) -> Iterator[None]:
    """Turn whatever a transform raises into an InputError that lists its arguments."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the code is not medkdu's, and may raise anything
        arguments = ", ".join(_argument_names(part)) or "none"
        raise InputError(
            f"augment: {name} fails ({type(error).__name__}: {error}). It is given one image, as a tensor with its "
            f"channels first. Its arguments: {arguments}."
        ) from error


@contextmanager
def _other_generators_from_torch(transform: Any) -> Iterator[None]:
    """Seed Python's, NumPy's and MONAI's generators from torch's, and restore the shared ones afterwards."""
    python_seed, own_seed, *numpy_seeds = torch.randint(2**31, (4,)).tolist()
    shared: list[Any] = [np.random]
    if monai := sys.modules.get("monai.transforms"):
        # A transform of MONAI's draws from this one until it is given a state of its own.
        shared.append(monai.Randomizable.R)
        unbound = transform.func if isinstance(transform, partial) else transform
        if isinstance(unbound, monai.Randomizable):
            unbound.set_random_state(seed=own_seed)
    python_state = random.getstate()
    numpy_states = [generator.get_state() for generator in shared]
    random.seed(python_seed)
    for generator, seed in zip(shared, numpy_seeds, strict=False):
        generator.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        for generator, state in zip(shared, numpy_states, strict=True):
            generator.set_state(state)
