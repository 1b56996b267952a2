"""Infer a table's layout and schema, and detect missing-value codes, summaries and attributes."""
