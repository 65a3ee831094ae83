"""CPU kernels for the five operators that torch's SyncBatchNorm needs, which exist only for GPUs."""

import torch


def _other_axes(x):
    return [0, *range(2, x.ndim)]


def _per_channel(values, like):
    return values.view(1, -1, *[1] * (like.ndim - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    return ((x - _per_channel(mean, x)) * _per_channel(invstd * weight, x) + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted):
    summed = gradient.float().sum(_other_axes(x))
    with_centred = (gradient * (x - _per_channel(mean, x))).sum(_other_axes(x))
    return summed, with_centred, with_centred * invstd, summed.clone()


def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, summed, with_centred, counts):
    total = counts.sum()
    along_input = (x - _per_channel(mean, x)) * _per_channel(invstd**2 * with_centred / total, x)
    return ((gradient - _per_channel(summed / total, x) - along_input) * _per_channel(invstd * weight, x)).to(x.dtype)


def register():
    """They stay registered for as long as what this returns is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            library.impl(name, kernel, "CPU")
    return library
