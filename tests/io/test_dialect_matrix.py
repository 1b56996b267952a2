"""Every representation of a labelled tensor converts to the same store, or raises an ambiguity error.

The environment variable MPIFACT_TENSOR_COUNT sets the number of random tensors.
"""

import csv
import gzip
import io
import itertools
import math
import os
import random

import pandas as pd
import pytest

from mpifact import InputError
from tests.helpers import convert_to_store, list_entries

WORDS = "ash birch cedar elm fir hazel larch maple oak pine rowan spruce teak willow yew".split()  # noqa: SIM905
LABEL_GENERATORS = {
    "words": lambda rng, affix: [word + affix * rng.choice([0, 1]) for word in WORDS],
    "coded": lambda rng, affix: [f"{affix}{number}" for number in range(5, 20)],
    "phrases": lambda rng, affix: [
        f"{word.title()} {rng.choice(['Zoë', 'Jr.', '& Co', '#1', 'St, North'])} {affix}" for word in WORDS
    ],
    "numbers": lambda rng, affix: rng.sample(range(2, 500), 15),
    "dates": lambda rng, affix: [f"2024-03-{day:02}" for day in range(1, 16)],
}
MODE_NAMES = [["user", "item", "day"], ["Grower", "Crop", "Season"], ["plot id", "Sensor", "when"]]
VALUE_GENERATORS = {
    "stars": lambda rng: float(rng.randint(1, 5)),
    "fractions": lambda rng: round(rng.gauss(0, 30), 2) + 0.01,
    "thousands": lambda rng: rng.randint(500, 90000) + 0.25,
    "booleans": lambda rng: float(rng.random() < 0.6),
}


def create_random_tensor(rng):
    """Return a long DataFrame, and whether its values are boolean.

    Every id has a nonzero entry, so that all representations have the same rows.
    """
    order = rng.choice([2, 2, 3])
    value_kind = rng.choice(list(VALUE_GENERATORS))
    label_kinds = rng.sample(list(LABEL_GENERATORS), order)
    modes = [
        rng.sample(LABEL_GENERATORS[label_kind](rng, affix), rng.randint(3, 12))
        for label_kind, affix in zip(label_kinds, "pqr", strict=False)
    ]
    is_boolean = value_kind == "booleans"
    density = 1 if is_boolean else rng.choice([0.4, 0.8, 1])
    draw_value = VALUE_GENERATORS[value_kind]
    cells = {cell: round(draw_value(rng), 2) for cell in itertools.product(*modes) if rng.random() < density}
    for index in range(max(map(len, modes))):
        cell = tuple(ids[index % len(ids)] for ids in modes)
        cells[cell] = cells.get(cell) or 1.0
    rows = [(*cell, value) for cell, value in cells.items()]
    if rng.random() < 0.5:
        rng.shuffle(rows)
    names = [*rng.choice(MODE_NAMES)[:order], rng.choice(["value", "Rating", "yield"])]
    return pd.DataFrame(rows, columns=names), is_boolean


def format_number(number, style):
    text = (f"{number:,}" if style == "grouped" else str(number)).removesuffix(".0")
    if style == "comma":
        return text.replace(".", ",")
    if style == "brackets" and number < 0:
        return f"({text[1:]})"
    return text


def format_as_text(rng, table, has_header, boolean_tokens):
    """Return `table` as bytes in a random dialect. `boolean_tokens`, unless None, replace the values 0 and 1."""
    separator = rng.choice(",;\t|")
    number_style = rng.choice(["default", "default", "comma", "grouped", "brackets"])
    missing_token = rng.choice(["", "", "NA", "nan"])
    trailing_separator_rate = rng.choice([0, 0, 0.3, 1])

    def format_cell(cell):
        if not isinstance(cell, float):
            return cell
        if math.isnan(cell):
            return missing_token
        return boolean_tokens[int(cell)] if boolean_tokens else format_number(cell, number_style)

    rows = [list(map(format_cell, row)) for row in table.itertuples(index=False)]
    if has_header:
        rows.insert(0, list(table.columns))
    for row in rows:
        if rng.random() < trailing_separator_rate:
            row.append("")
    if rng.random() < 0.3:
        rows.insert(rng.randint(2, len(rows)), [])
    preamble = rng.choice(
        [[], [], [["Harvest report"], []], [[len(table)]], [["# saved in 2026"]], [["Farm", "North"], []]]
    )
    quoting = csv.QUOTE_ALL if rng.random() < 0.2 else csv.QUOTE_MINIMAL
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=rng.choice(["\n", "\r\n"]))
    writer.writerows(preamble + rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))


def generate_inputs(rng, frame, is_boolean, directory):
    """Yield each representation of `frame`, with the options that resolve any ambiguity in it."""
    *modes, value = frame.columns
    series = frame.set_index(modes)[value]
    pivot = series.unstack()
    wide_frame = pivot.rename_axis(columns=None).reset_index()
    long_input = (frame, {"long": True, "value": len(modes) + 1})
    wide_input = (wide_frame, {"wide": True, "modes": list(range(1, len(modes)))})
    yield from [(series, {"value": value}), (pivot, {}), (series.to_xarray(), {}), long_input, wide_input]
    yield pivot.rename_axis(columns=None), {"wide": True}
    for index, (table, options) in enumerate([long_input, wide_input] * 3):
        path = directory / f"{index}.{rng.choice(['csv', 'txt', 'dat'])}"
        has_header = table is wide_frame or rng.random() < 0.6
        text = format_as_text(rng, table, has_header, rng.choice([None, ["FALSE", "TRUE"]]) if is_boolean else None)
        path.write_bytes(gzip.compress(text) if rng.random() < 0.2 else text)
        yield path, options | {"header": has_header}
    table, options = rng.choice([long_input, wide_input])
    table.to_excel(directory / "t.xlsx", index=False, startrow=rng.randint(0, 2))
    table.rename(columns=str).to_parquet(directory / "t.parquet")
    yield from [(directory / "t.xlsx", options | {"header": True}), (directory / "t.parquet", options)]


SEEDS = range(int(os.environ.get("MPIFACT_TENSOR_COUNT", 40)))


@pytest.mark.parametrize("seed", [*SEEDS[:5], *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS[5:])])
def test_all_representations_convert_to_same_store(seed, tmp_path, cli_messages):
    rng = random.Random(seed)
    frame, is_boolean = create_random_tensor(rng)
    rows = [tuple(row) for row in frame.itertuples(index=False)]
    expected = {row[:-1] for row in rows if row[-1]} if is_boolean else set(rows)
    stores = set()
    for data, options in generate_inputs(rng, frame, is_boolean, tmp_path):
        try:
            store = convert_to_store(data, tmp_path, boolean=is_boolean)
        except InputError as error:
            assert any(option in str(error) for option in ("--wide", "--header", "--value=")), (data, error)
            store = convert_to_store(data, tmp_path, boolean=is_boolean, **options)
        assert set(list_entries(store)) == expected, data
        stores.add(repr((store.fingerprint, [ids.to_pylist() for ids in store.ids])))
    assert len(stores) == 1
