"""Sweeps: many runs from one config, compared in a table.

`spec.py` reads what is asked for, and `plan.py` turns that into rows and runs without writing
anything. `train.py` trains the runs that are missing, in groups that share a compiled step.
`folder.py` is the sweep on disk, and `baseline.py` names rows and pairs them for comparison.
"""
