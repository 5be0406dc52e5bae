"""The devices at hand: precision, kernels, the mesh, memory and the compilation cache."""

import ctypes
import os
import platform
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh

from jaxsocial import hosts
from jaxsocial.config import TrainConfig
from jaxsocial.graph.target import CPU_OPTIONS, Target

RUNS, DATA = "runs", "data"
# Whole cards with the chip on which the kernels were measured. The LSTM's needs many processors.
KERNEL_DEVICES = re.compile(r"NVIDIA G?H[12]00\b(?!.*MIG)")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of malloc.h


def local_target(config: TrainConfig) -> Target:
    device = jax.local_devices()[0]
    automatic = "float32" if device.platform == "cpu" else "bfloat16"
    dtype = jnp.dtype(automatic if config.precision == "auto" else config.precision)
    measured = bool(KERNEL_DEVICES.match(device.device_kind))
    return Target(device.platform, dtype, config.kernels and measured and dtype == jnp.bfloat16)


def compiler_options(target: Target, mesh: Mesh) -> dict[str, Any]:
    if target.platform == "cpu":
        return CPU_OPTIONS
    if target.kernels and mesh.size == 1:
        return {
            # Independent kernels run side by side: the LSTM leaves half of the GPU idle.
            "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
            "xla_gpu_dot_merger_threshold_mb": 0,  # merging products would copy their operands
        }
    return {}


def make_mesh(members: int, devices: list[jax.Device] | None = None) -> Mesh:
    """Runs by data. Devices go to runs first, as runs exchange no gradients."""
    devices = devices or jax.devices()
    runs = max(n for n in range(1, min(members, len(devices)) + 1) if len(devices) % n == 0)
    shape = (runs, len(devices) // runs)
    return jax.make_mesh(shape, (RUNS, DATA), (AxisType.Auto,) * 2, devices=devices)


def memory_limit() -> int:
    """Bytes that a program may use on each device: the least of any host, so all plan alike."""
    return min(hosts.gather(_local_memory()))


def _local_memory() -> int:
    """CPU devices share half of the host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return int(0.9 * stats["bytes_limit"])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // jax.local_device_count()


def keep_freed_memory() -> None:
    """For the rest of the process, glibc keeps up to 1 GiB of freed memory for its next use.

    On a CPU a step's temporaries are one block. Above 32 MiB glibc would map it anew for each step,
    and the page faults can cost more than the step's own work.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
