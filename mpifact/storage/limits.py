"""Upper limits on the size of inputs."""

MAX_ORDER = 32
MAX_ROWS = 2**31 - 1  # The maximum number of rows, summed over all modes.
MAX_EMPTY_BINS = 10**7  # The maximum number of empty bins in one time mode.
MAX_SHEET_CELLS = 10**8  # The maximum cell count of the rectangle from A1 to the last non-empty row and column.
MAX_RANK = 4096
MAX_LINE_BYTES = 2**20
MAX_ABS_VALUE = 1e100  # The maximum magnitude of a value, so that squares and sums of squares stay finite.
