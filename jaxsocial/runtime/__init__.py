"""The process and its surroundings: paths, locks, signals, devices and other hosts."""

# The environment variables that describe a job of several hosts.
COORDINATOR, PROCESSES, PROCESS, LOCAL_DEVICES, TIMEOUT = (
    f"JAXSOCIAL_{name}"
    for name in ("COORDINATOR", "PROCESSES", "PROCESS", "LOCAL_DEVICES", "TIMEOUT")
)
