"""The process and its surroundings: paths, locks, signals, devices and other hosts."""
