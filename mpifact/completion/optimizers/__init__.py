"""The optimizers, which share one loop over subsets of columns and modes: see `sals.py`."""
