"""Turns records into batches, on the host or on the devices."""
