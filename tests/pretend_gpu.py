"""A GPU that is not there: tensors compute on the CPU, and are held to a real device's rules.

Within `pretending("cuda")` or `pretending("mps")`, torch finds such a device. A mark on a tensor's storage says that it
lies there. Mixed devices, `.numpy()`, a CPU generator, and on MPS float64 and copies that do not block, all raise. The
device has a generator of its own, and the host's waits for it are counted by the line of source that caused them.

It cannot see cuDNN, NCCL, CUDA's autocast rules (the CPU's stand in), memory or races.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo  # now, since importing it reads functions that are patched below
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import medkdu

PACKAGE = str(Path(medkdu.__file__).parent)
CPU = torch.device("cpu")
aten = torch.ops.aten

# Their results' values or shapes are needed by the host.
WAITING_OPERATORS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.bincount,
    aten._linalg_check_errors,
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# These take a second tensor for its shape or kind alone, or set an attribute.
MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "backward", "grad"}


class DeviceError(RuntimeError):
    """What a real device would have raised, or silently got wrong."""


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_device(tensor):
    return getattr(storage_of(tensor), "on_device", False)


def tensors_in(*things):
    """It runs several times for each operation, where torch's own `tree_leaves` would take most of the time."""
    found = []
    for thing in things:
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, list | tuple):
            found += tensors_in(*thing)
        elif isinstance(thing, dict):
            found += tensors_in(*thing.values())
    return found


def mark(result, on_device=True):
    for tensor in tensors_in(result):
        storage_of(tensor).on_device = on_device
    return result


class Transfer(torch.autograd.Function):
    """A copy to the other side, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, to_device):
        ctx.to_device = to_device
        return mark(tensor.clone(), to_device)

    @staticmethod
    def backward(ctx, gradient):
        return mark(gradient.clone(), not ctx.to_device), None


class PretendGpu(TorchFunctionMode):
    """
    Attributes:
        waits: How often the host had to wait, by medkdu's `file:line`.
        launches: The operators that ran on the device, views left out.
    """

    def __init__(self, kind, index=0):
        super().__init__()
        self.device = torch.device(kind, index)
        self.generator = torch.Generator()
        self.generator.seed()  # as a real one starts
        self.waits = Counter()
        self.launches = Counter()
        self.makes_on_device = False
        self.in_backward = False

    def wait(self):
        frame = sys._getframe()
        while frame.f_back and not self._is_caller(frame.f_code.co_filename):
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    @staticmethod
    def _is_caller(file):
        return file.startswith(PACKAGE) or Path(file).name.startswith("test_")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._move(name, args, kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            storage_of(pinned).pinned = True
            return pinned
        if name == "_parse_to":
            return function(*args, **kwargs)

        given = tensors_in(args, kwargs)
        on_device = any(map(is_on_device, given))
        if on_device:
            self._check(name, args, kwargs, given)
        target = torch.device(kwargs["device"]) if kwargs.get("device") is not None else None
        if target and target.type == self.device.type:
            kwargs["device"] = CPU
            if name in ("tensor", "as_tensor") and not on_device:
                return self._transfer(function(*args, **kwargs), True, False)
        if target:
            on_device = target.type == self.device.type
        if on_device and kwargs.get("generator") is not None:
            raise DeviceError(f"{name}: expected a generator of {self.device}, and got the CPU's")

        before, self.makes_on_device = self.makes_on_device, on_device
        try:
            result = function(*args, **kwargs)
        finally:
            self.makes_on_device = before
        if on_device and name not in ("copy_", "__set__", "__deepcopy__"):
            inputs = {id(storage_of(tensor)) for tensor in given}
            self._adopt([tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in inputs], name)
        elif on_device and name == "__deepcopy__":
            mark(result)
        return result

    def _attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and is_on_device(tensor):
            return self.device if name == "device" else name == f"is_{self.device.type}"
        return getter(tensor)

    def _adopt(self, tensors, name):
        if self.device.type == "mps" and any(tensor.dtype == torch.float64 for tensor in tensors):
            raise DeviceError(f"{name}: MPS has no float64")
        mark(tensors)

    def _check(self, name, args, kwargs, given):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError(f"a tensor on {self.device} cannot become an array")
        on_host = [tensor for tensor in given if tensor.ndim and not is_on_device(tensor)]
        if name in ("numpy", "tolist"):
            self.wait()
        elif name == "copy_":
            if is_on_device(args[0]) != is_on_device(args[1]):
                self.wait()
        elif name in INDEXING and is_on_device(args[0]):
            indices = tensors_in(args[1])
            if name == "__setitem__" and any(tensor is args[2] for tensor in on_host):
                self.wait()
            has_list = any(isinstance(part, list) for part in (args[1] if isinstance(args[1], tuple) else [args[1]]))
            if has_list or any(index.dtype == torch.bool or not is_on_device(index) for index in indices):
                self.wait()
        elif on_host and name not in MAY_MIX:
            raise DeviceError(f"{name}: expected all tensors on one device, and found {self.device} and cpu")
        if name == "repeat_interleave" and isinstance([*args[:2]][-1], Tensor) and "output_size" not in kwargs:
            self.wait()

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, memory_format = None, None, False, None
        if name in ("cpu", "cuda"):
            device = torch.device(name)
        elif rest and isinstance(rest[0], Tensor):
            device, dtype = self.device if is_on_device(rest[0]) else rest[0].device, rest[0].dtype
        elif rest or kwargs:
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*rest, **kwargs)
        if device and device.type == "meta":
            return tensor.to(device, dtype)
        if device and device.type not in ("cpu", self.device.type):
            raise DeviceError(f"there is no {device}")

        was_on_device = is_on_device(tensor)
        to_device = was_on_device if device is None else device.type != "cpu"
        if to_device != was_on_device:
            tensor = self._transfer(tensor, to_device, non_blocking, dtype)
        layout = memory_format or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        if to_device:
            self._adopt([result], name)
        return result

    def _transfer(self, tensor, to_device, non_blocking, dtype=None):
        if self.device.type == "mps" and to_device and (dtype or tensor.dtype) == torch.float64:
            raise DeviceError("MPS has no float64")
        if non_blocking and (self.device.type == "mps" or not to_device):
            raise DeviceError("this copy does not block, and may read or give memory that is not ready")
        if not (non_blocking and getattr(storage_of(tensor), "pinned", False)):
            self.wait()
        self.launches["copy"] += 1
        with _disable_current_modes():
            return Transfer.apply(tensor, to_device)


def computed(operator, args, kwargs):
    """Some CPUs get a thin volume's gradient wrong in bf16. That fault is not the device's, so it is kept out."""
    is_convolution = operator is torch.ops.aten.convolution_backward.default
    if not (is_convolution and args[0].dtype == torch.bfloat16 and args[0].ndim == 5):
        return operator(*args, **kwargs)
    gradients = operator(*(tensor.float() for tensor in args[:3]), *args[3:], **kwargs)
    return tuple(None if gradient is None else gradient.bfloat16() for gradient in gradients)


class Operators(TorchDispatchMode):
    """Sees what the function mode cannot: the backward pass, and the inside of torch's own functions."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        gpu = self.gpu
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = tensors_in(args, kwargs)
            on_device = any(map(is_on_device, given)) if given else gpu.in_backward or gpu.makes_on_device
            if not on_device:
                return operator(*args, **kwargs)
            if operator.overloadpacket in WAITING_OPERATORS:
                gpu.wait()
            if not operator.is_view and "empty" not in operator.__name__:
                gpu.launches[operator.__name__] += 1
            with self._generator_for(operator):
                result = computed(operator, args, kwargs)
            inputs = {id(storage_of(tensor)) for tensor in given}
            mark([tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in inputs])
            return result

    @contextmanager
    def _generator_for(self, operator):
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.gpu.generator.get_state())
            yield
            self.gpu.generator.set_state(torch.get_rng_state())


@contextmanager
def pretending(kind="cuda", index=0, gib=16, capability=(8, 0)):
    """Yield the `PretendGpu`. `index` is this process's GPU, and there are as many as it needs."""
    gpu = PretendGpu(kind, index)
    module = getattr(torch, kind)
    answers = {
        "is_available": lambda: True,
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "manual_seed": gpu.generator.manual_seed,
        "synchronize": lambda device=None: gpu.wait(),
    }
    if kind == "cuda":
        answers |= {
            "device_count": lambda: index + 1,
            "current_device": lambda: index,
            "reset_peak_memory_stats": lambda device=None: None,
            "set_device": lambda device: None,
            "get_device_capability": lambda device=None: capability,
            "get_device_name": lambda device=None: "pretend GPU",
            "get_arch_list": lambda: [f"sm_{capability[0]}{capability[1]}"],
            "mem_get_info": lambda device=None: (int(gib * 2**30),) * 2,
            "is_current_stream_capturing": lambda: False,
            **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], lambda device=None: 0),
        }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(module, name, answer))
        stack.enter_context(patch.object(torch.backends.mps, "is_available", lambda: kind == "mps"))
        if kind == "mps":
            stack.enter_context(patch.object(torch.cuda, "device_count", lambda: 0))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=True))
        for patcher in _torch_internals(gpu):
            stack.enter_context(patcher)
        stack.enter_context(gpu)
        stack.enter_context(Operators(gpu))
        yield gpu


def _torch_internals(gpu):
    """Yield patches of the few places where torch goes around its modes."""
    group = torch._C._group_tensors_by_device_and_dtype
    run_backward = torch.autograd._engine_run_backward
    start_autocast = torch.autocast.__init__

    def grouped(lists, with_indices=False):
        groups = group(lists, with_indices)
        return {(parts[0][0][0].device, dtype): parts for (_, dtype), parts in groups.items()}

    def backward(*args, **kwargs):
        """The function mode is off inside `backward`, and a block that is run again there still needs it."""
        before, gpu.in_backward = gpu.in_backward, True
        try:
            with gpu:
                return run_backward(*args, **kwargs)
        finally:
            gpu.in_backward = before

    def autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type == gpu.device.type:
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    yield patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped)
    yield patch.object(torch.autograd, "_engine_run_backward", backward)
    yield patch.object(torch.autocast, "__init__", autocast)
    # Its check of a block that is run again asks for devices, from where no mode answers.
    yield patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"form": (x.shape, x.dtype)})
    # So the loader does not pin, and the optimiser does not ask for a stream.
    yield patch.object(torch.accelerator, "is_available", lambda: False)
    yield patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None)
