"""Parse cells: numbers, dates and time bins."""
