"""Joins JAX's distributed runtime, as the environment says. The scripts in launch/ set it."""

import os
import re
import sys
import threading
from typing import Any

from jaxsocial.errors import EXIT_LOST, EXIT_USAGE, UserError, hard_exit

COORDINATOR, PROCESSES, PROCESS, LOCAL_DEVICES, TIMEOUT = (
    f"JAXSOCIAL_{name}"
    for name in ("COORDINATOR", "PROCESSES", "PROCESS", "LOCAL_DEVICES", "TIMEOUT")
)
DEFAULT_TIMEOUT_SECONDS = 60
JOIN_TIMEOUT_FACTOR = 5  # joining may take longer, as hosts start at different times
_PREEMPTION_SERVICE = "jax_enable_preemption_service"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+", re.IGNORECASE)


def is_joined() -> bool:
    """Returns whether JAX's distributed runtime is up, without importing JAX."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def timeout_seconds() -> int:
    """Returns the seconds of silence after which a host is lost."""
    return _number(TIMEOUT, 3, 86_400) if os.environ.get(TIMEOUT) else DEFAULT_TIMEOUT_SECONDS


def connection() -> tuple[Any, bool]:
    """Returns the coordinator's client, and whether the coordinator runs in this process."""
    from jax._src.distributed import global_state  # as Orbax does: JAX has no public name for it

    return global_state.client, global_state.service is not None


def join() -> None:
    """Joins the hosts, unless there is no coordinator or the user has joined them already."""
    address = os.environ.get(COORDINATOR, "").strip()
    if not address or is_joined():
        return
    options, seconds = _options(address), JOIN_TIMEOUT_FACTOR * timeout_seconds()
    import jax

    preemption_service = getattr(jax.config, _PREEMPTION_SERVICE)
    jax.config.update(_PREEMPTION_SERVICE, False)  # it would swallow SIGTERM
    late = f"Error: Not all hosts joined {address} in {seconds} s. Check {COORDINATOR} on each."
    timer = threading.Timer(seconds, hard_exit, (late, EXIT_LOST))
    timer.start()
    try:
        # JAX's own limits abort the process with a stack dump, so they come after ours.
        jax.distributed.initialize(
            **options, initialization_timeout=2 * seconds, heartbeat_timeout_seconds=seconds
        )
        jax.devices()  # hosts tell each other of theirs
    except (RuntimeError, ValueError) as error:
        message = f"Cannot join the hosts at {COORDINATOR}={address}: {error}"
        if is_joined():  # by half: an ordinary exit would wait for the others
            hard_exit(f"Error: {message}", EXIT_USAGE)
        raise UserError(message) from error
    finally:
        timer.cancel()
        jax.config.update(_PREEMPTION_SERVICE, preemption_service)


def _options(address: str) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`, from the environment."""
    options: dict[str, Any] = {}
    if devices := os.environ.get(LOCAL_DEVICES, "").strip():
        if not re.fullmatch(r"\d+(\s*,\s*\d+)*", devices):
            raise UserError(f"{LOCAL_DEVICES} must list GPUs, such as 0,1; got '{devices}'.")
        options["local_device_ids"] = [int(device) for device in devices.split(",")]
    if address.lower() == "auto":
        return options
    port = re.fullmatch(r"[^/\s]+:(\d+)", address)
    if not port or not 0 < int(port[1]) < 1 << 16:
        raise UserError(f"{COORDINATOR} must be HOST:PORT, or auto on a TPU pod; got '{address}'.")
    processes = _number(PROCESSES, 1, 999_999)
    return options | {
        "coordinator_address": address,
        # JAX listens on all interfaces otherwise.
        "coordinator_bind_address": address if _LOOPBACK.fullmatch(address) else None,
        "num_processes": processes,
        "process_id": _number(PROCESS, 0, processes - 1),
        "cluster_detection_method": "deactivate",
    }


def _number(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text.isdecimal() or not low <= int(text) <= high:
        raise UserError(f"{name} must be a whole number from {low} to {high}; got '{text}'.")
    return int(text)
