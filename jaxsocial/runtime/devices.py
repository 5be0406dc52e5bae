"""The devices at hand: precision, kernels, the mesh and memory."""

import ctypes
import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxsocial.core.backend import CPU_OPTIONS, Backend, default_dtype, lacks_bfloat16
from jaxsocial.runtime import distributed
from jaxsocial.runtime.progress import log
from jaxsocial.runtime.resources import available_memory

RUNS, DATA = "runs", "data"
# Cards with the chip on which the kernels were measured.
KERNEL_DEVICES = re.compile(r"NVIDIA G?H[12]00\b(?!.*MIG)")
MIN_MULTIPROCESSORS = 114  # of the smallest such card, the H100 PCIe
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


def local_backend(precision: str, kernels: bool) -> Backend:
    """Returns the backend of this host's devices, for `train.precision` and `train.kernels`."""
    device = jax.local_devices()[0]
    dtype = default_dtype(device) if precision == "auto" else jnp.dtype(precision)
    # Not a refusal, since a run that was trained in bfloat16 must resume and predict here too.
    if dtype == jnp.bfloat16 and lacks_bfloat16(device):
        _warn_once(f"The {device.device_kind} has no bfloat16, so it computes in float32.")
        dtype = jnp.dtype(jnp.float32)
    kernels = kernels and dtype == jnp.bfloat16 and _suits_kernels(device)
    return Backend(device.platform, dtype, kernels)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _suits_kernels(device: jax.Device) -> bool:
    """Returns whether this is a whole, measured card: the LSTM's programs wait for each other."""
    percentage = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "100")
    return (
        KERNEL_DEVICES.match(device.device_kind) is not None
        and percentage == "100"
        and "CUDA_MPS_SM_PARTITION" not in os.environ
        # A share that the MPS server sets shows only here.
        and getattr(device, "core_count", MIN_MULTIPROCESSORS) >= MIN_MULTIPROCESSORS
    )


def compiler_options(backend: Backend, mesh: Mesh) -> dict[str, Any]:
    """Returns XLA's options for the programs of a backend."""
    if backend.platform == "cpu":
        return CPU_OPTIONS
    if backend.kernels and mesh.size == 1:
        return {
            # Independent kernels run side by side: the LSTM leaves half of the GPU idle.
            "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
            "xla_gpu_dot_merger_threshold_mb": 0,  # merging products would copy their operands
        }
    return {}


def make_mesh(members: int, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns a mesh of runs by data. Devices go to runs first, as runs exchange no gradients."""
    devices = devices or jax.devices()
    runs = max(n for n in range(1, min(members, len(devices)) + 1) if len(devices) % n == 0)
    grid = _neighbours_in_a_row(devices).reshape(runs, -1)
    return Mesh(grid, (RUNS, DATA), axis_types=(AxisType.Auto,) * 2)


def _neighbours_in_a_row(devices: Sequence[jax.Device]) -> np.ndarray:
    """Orders the devices by TPU slice or GPU node, and within each along its links.

    JAX's own meshes of two axes refuse several slices or nodes, and many shapes of one slice.
    """
    slices = defaultdict(list)
    for device in devices:
        slices[getattr(device, "slice_index", 0)].append(device)
    return np.concatenate(
        [mesh_utils.create_device_mesh([len(part)], part) for _, part in sorted(slices.items())]
    )


def memory_limit() -> int:
    """Returns the bytes that a program may use on a device. All hosts get the same, the least."""
    return min(distributed.gather(_local_memory()))


def _local_memory() -> int:
    """Returns one local device's memory. CPU devices share half of the job's."""
    if stats := jax.local_devices()[0].memory_stats():
        return int(0.9 * stats["bytes_limit"])
    return available_memory() // 2 // jax.local_device_count()


@contextmanager
def keep_freed_memory(backend: Backend) -> Iterator[None]:
    """Has glibc keep up to 1 GiB of freed memory for reuse, unless the user has tuned it.

    On a CPU a step's temporaries are one block. Above 32 MiB glibc would map it anew for each step,
    and the page faults can cost more than the step's own work.
    """
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if backend.platform != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        # Once set, the thresholds no longer adapt. These are the values that they adapt up to.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
