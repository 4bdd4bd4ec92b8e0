"""A second device, "fake:0", that computes on the CPU and enforces CUDA's rules about devices.

Import it before anything else uses torch, in a process of its own. `WAITS` counts what would make the host wait for a
GPU, by the line of the package that caused it. It leans on private names of torch 2.13. It tells nothing of
cuDNN, of speed, or of code that asks whether a device is "cuda".
"""

import sys
from collections import Counter
from functools import partial

import torch as th
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from sb3_ac_family.envs import tensor_tasks

_setup_privateuseone_for_python_backend("fake")
th.autograd.set_multithreading_enabled(False)
DEVICE, CPU, aten = th.device("fake", 0), th.device("cpu"), th.ops.aten
ON_CPU, storage_at = th._C.DispatchKeySet(th._C.DispatchKey.CPU), th._C._construct_storage_from_data_pointer
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
INDEXING = {"index", "index_put_", "_index_put_impl_", "index_put"}
PRODUCTS = {"mm", "addmm", "bmm", "mv", "addmv", "dot"}
WITHOUT_CPU_KERNEL = {"convolution", "convolution_backward", "_fused_adam_", "_fused_adam_.tensor_lr"}
WAITS = Counter()


def count_wait():
    frame = sys._getframe()
    while frame and ("sb3_ac_family/" not in (name := frame.f_code.co_filename) or name.endswith("arrays.py")):
        frame = frame.f_back
    WAITS[frame and f"{name.rpartition('sb3_ac_family/')[2]}:{frame.f_lineno}"] += 1


def share_memory(target, tensor):
    """Point a tensor of the device at the memory of one on the CPU."""
    own = tensor.untyped_storage()
    storage = storage_at(own.data_ptr(), DEVICE, own.nbytes())
    storage.keeps = own
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, target, storage, *layout)
    return target


def on_device(x):
    return share_memory(th._C._acc.create_empty_tensor((0,), x.dtype), x) if isinstance(x, th.Tensor) else x


def on_cpu(x):
    if not isinstance(x, th.Tensor) or x.is_cpu:
        return CPU if isinstance(x, th.device) else x
    if not x.numel():
        return th.empty(x.shape, dtype=x.dtype)
    storage = storage_at(x.untyped_storage().data_ptr(), CPU, x.untyped_storage().nbytes())
    return th.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())


def enforce_rules(name, args, tensors):
    foreign = [x for x in tensors if x.is_cpu and x.ndim]
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if args[0].is_cpu:
            raise RuntimeError("A tensor on the CPU cannot be indexed by one on the device")
        if any(index.is_cpu or index.dtype is th.bool for index in indices):
            count_wait()
        foreign = [x for x in foreign if not any(x is index for index in indices)]
    if foreign or (name.endswith("_") and isinstance(args[0], th.Tensor) and args[0].is_cpu):
        raise RuntimeError(f"{name} was given tensors on both fake:0 and the CPU")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"CUDA has no {name} for {tensors[0].dtype}")
    if name in WAITING:
        count_wait()


def run(operation, *args, **kwargs):
    tensors, originals = [x for x in tree_leaves((args, kwargs)) if isinstance(x, th.Tensor)], {}
    enforce_rules(operation._schema.name.removeprefix("aten::"), args, tensors)
    args = [
        th.tensor(x, dtype=th.result_type(tensors[0], x)) if str(own.type) == "Tensor" and not th.is_tensor(x) else x
        for own, x in zip(operation._schema.arguments, args, strict=False)
    ]

    def lowered(x):
        if th.is_tensor(y := on_cpu(x)):
            originals[id(y)] = (x, y, y.shape)
        return y

    def lifted(y):
        if id(y) not in originals:
            return on_device(y)
        x, _, shape = originals[id(y)]
        return x if y.shape == shape else share_memory(x, y)

    with th.no_grad():
        return tree_map(lifted, operation(*tree_map(lowered, args), **tree_map(lowered, kwargs)))


def copy_from(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and source.numel() and not non_blocking:
        count_wait()
    with th.no_grad():
        on_cpu(target).copy_(on_cpu(source))
    return target


def resize(x, size, memory_format=None):
    return x if list(x.shape) == list(size) else share_memory(x, on_cpu(x).clone().resize_(size))


def lstm_cell(from_input, from_hidden, c, *biases):
    """torch has this only for GPUs."""
    i, f, g, o = sum((bias for bias in biases if bias is not None), from_input + from_hidden).chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, from_input.detach().clone()


def register_kernels():
    library, has_kernel = th.library.Library("aten", "IMPL"), th._C._dispatch_has_kernel_for_dispatch_key
    for full_name in (name for name in th._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        base, _, overload = (name := full_name.removeprefix("aten::")).partition(".")
        is_primitive = name in WITHOUT_CPU_KERNEL or has_kernel(full_name, "CPU")
        if own := {"_copy_from": copy_from, "resize_": resize}.get(name):
            library.impl(name, own, "PrivateUse1")
        elif is_primitive and not has_kernel(full_name, "CompositeImplicitAutograd"):
            operation = getattr(getattr(aten, base), overload or "default")
            is_view = operation.is_view or base in ("set_", "is_set_to")
            kernel = partial(operation.redispatch, ON_CPU) if is_view else partial(run, operation)
            library.impl(name, kernel, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    return library


class TorchWithHostGenerators:
    """The device has no generator of its own."""

    def Generator(self, device):
        return th.Generator()

    def __getattr__(self, name):
        return getattr(th, name)


def apply_in_place(module, convert, *args, apply=th.nn.Module._apply, **kwargs):
    """CUDA's `to` keeps each `Parameter` object. For another backend torch does so only under this flag."""
    before = th.__future__.get_swap_module_params_on_conversion()
    moves = any(convert(th.empty(0, device=p.device)).device != p.device for p in list(module.parameters())[:1])
    th.__future__.set_swap_module_params_on_conversion(before or moves)
    try:
        return apply(module, convert, *args, **kwargs)
    finally:
        th.__future__.set_swap_module_params_on_conversion(before)


def deep_copy(x, memo, copy=th.Tensor.__deepcopy__):
    if x.device != DEVICE or not x.is_leaf:
        return copy(x, memo)
    return memo.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))


KERNELS = register_kernels()
tensor_tasks.th, th.nn.Module._apply, th.Tensor.__deepcopy__ = TorchWithHostGenerators(), apply_in_place, deep_copy
