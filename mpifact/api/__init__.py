"""The public Python interface. Keyword defaults come from the settings dataclasses; see `keywords.py`."""
