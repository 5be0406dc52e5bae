"""The results of runs and sweeps, as JSON, tables and a page."""
