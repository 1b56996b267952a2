"""Aggregates (totals and means) are detected from their values; a label only lowers the detection threshold."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact.io.inference.summary_rows import find_summary_rows
from tests.helpers import convert_to_cells, convert_to_labels, convert_to_store, write_file
from tests.tables import MONTHS, create_sales, hide_cells, write_csv

COMPLETE_SALES = create_sales()
SALES = hide_cells(COMPLETE_SALES)
HALF_YEARS = [COMPLETE_SALES[months].sum(axis=1).round(2) for months in (MONTHS[:4], MONTHS[4:])]
SHOPS = "shop,area,temp / a,774.5,-1.5 / b,102.5,5.25 / c,,2.5 / d,310.25,0.5"


def create_row(label, values):
    return pd.DataFrame([values.round(2)], pd.Index([label], name="store"))


def add_subtotals(labels, is_leading=False):
    groups = [SALES[start : start + 5] for start in range(0, 20, 5)]
    pairs = [(group, create_row(label, group.sum())) for group, label in zip(groups, labels, strict=True)]
    return pd.concat([table for pair in pairs for table in pair[:: -1 if is_leading else 1]])


TABLES_WITH_SUMMARIES = {
    "a total": pd.concat([SALES, create_row("Total", SALES.sum())]),
    "a leading total": pd.concat([create_row("All stores", SALES.sum()), SALES]),
    "a total with no hint": pd.concat([SALES, create_row("Yhteensä", SALES.sum())]),
    "a total with no label": pd.concat([SALES, create_row("", SALES.sum())]),
    "a total that has unlisted stores": pd.concat([SALES, create_row("Total", 1.05 * SALES.sum())]),
    "a total of cells that went missing": pd.concat([SALES, create_row("Total", COMPLETE_SALES.sum())]),
    "a rounded mean and a sum": pd.concat(
        [SALES, create_row("Mean", SALES.mean().round(1)), create_row("Sum", SALES.sum())]
    ),
    "subtotals": add_subtotals(["Subtotal"] * 4),
    "subtotals and their total": pd.concat([add_subtotals(["Subtotal"] * 4), create_row("Grand total", SALES.sum())]),
    "a total above subtotals": pd.concat([create_row("Total", SALES.sum()), add_subtotals(["Subtotal"] * 4)]),
    "regions above their stores": add_subtotals(["North", "East", "South", "West"], is_leading=True),
    "a column of means": SALES.assign(Average=SALES.mean(axis=1).round(2)),
    "a column of totals with no hint": SALES.assign(Year=SALES.sum(axis=1).round(2)),
    "half-year columns": SALES[MONTHS[:4]]
    .assign(H1=SALES[MONTHS[:4]].sum(axis=1))
    .join(SALES[MONTHS[4:]])
    .assign(H2=SALES[MONTHS[4:]].sum(axis=1)),
    "statistics": pd.concat([SALES, SALES.describe().round(2).rename_axis("store")]),
    "a median above a total": pd.concat([SALES, create_row("Median", SALES.median()), create_row("Sum", SALES.sum())]),
    "columns of extremes": SALES.assign(Lowest=SALES.min(axis=1), Highest=SALES.max(axis=1)),
    "half-year columns at the end": SALES.assign(H1=HALF_YEARS[0], H2=HALF_YEARS[1]),
    "half-year columns and their sum": SALES.assign(H1=HALF_YEARS[0], H2=HALF_YEARS[1], Year=sum(HALF_YEARS)),
    "regions above all stores": pd.concat(
        [create_row("North", SALES[:12].sum()), create_row("South", SALES[12:].sum()), SALES]
    ),
    "both margins": pd.concat([SALES, create_row("All", SALES.sum())]).assign(All=lambda table: table.sum(axis=1)),
}


@pytest.mark.parametrize("name", TABLES_WITH_SUMMARIES)
def test_summaries_are_excluded_from_fit_and_preserved_by_fill(name, shared_directory, caplog):
    table = TABLES_WITH_SUMMARIES[name]
    model = mpifact.sals(write_csv(table, shared_directory / "t.csv"), rank=1, lambda_=0.1, iterations=2)
    assert [list(labels) for labels in model.labels] == [list(SALES.index), MONTHS]
    assert "not fitting" in caplog.text
    filled = model.fill()
    assert (list(filled.index.fillna("")), list(filled.columns)) == (list(table.index), list(table.columns))
    np.testing.assert_array_equal(filled.to_numpy()[table.notna()], table.to_numpy()[table.notna()])
    assert filled.loc[SALES.index, MONTHS].notna().all(axis=None)


@pytest.mark.mpi
def test_total_beyond_sampled_rows_is_detected(shared_directory):
    sales = create_sales(2100)
    table = pd.concat([sales, create_row("Total", sales.sum())])
    assert convert_to_labels(write_csv(table, shared_directory / "t.csv"), shared_directory, memory=1)[0] == list(
        sales.index
    )


@pytest.mark.parametrize(
    ("rows", "expected_labels"),
    [
        ("All Saints,,", ["All Saints"]),
        ("Max,95.5,5.25", ["Max"]),
        ("Total,95.5,3.25", ["Total"]),
        ("Mean Street,20.5,1.25 / Sum,1207.75,8.0", ["Mean Street"]),
        (",, / Provisional,,", []),
        ("Exported on 2024-01-01,,", []),
    ],
)
def test_summary_label_without_matching_values_is_data(rows, expected_labels, shared_directory):
    assert convert_to_labels(write_file(shared_directory / "t.csv", f"{SHOPS} / {rows}"), shared_directory)[0] == [
        *expected_labels,
        *"abcd",
    ]


def test_random_rows_are_not_detected_as_summaries():
    false_positive_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        tables = [
            hide_cells(create_sales(12, seed), seed=seed).to_numpy()[:, :6],
            rng.poisson(rng.lognormal(0, 1, (40, 1)), (40, 6)).astype(float),
            np.outer(np.arange(1, 13), rng.random(4)),
        ]
        for values in tables:
            has_hint = np.arange(len(values)) == rng.integers(3, len(values))
            assert not find_summary_rows(values, has_hint & False).any()
            is_summary = find_summary_rows(values, has_hint)
            if values is tables[0]:
                false_positive_count += is_summary.sum()
    assert false_positive_count == 0


@pytest.mark.parametrize("seed", range(5))
def test_small_integers_are_not_detected_as_summaries(seed, shared_directory):
    rng = np.random.default_rng(seed)
    films = ["Mean Girls", "Total Recall", "All About Eve", "Max", "Count Dracula", *"abc"]
    ratings = pd.DataFrame(rng.integers(1, 6, (60, 8)), [f"u{user}" for user in range(60)], films)
    ratings = ratings.mask(rng.random(ratings.shape) < 0.4).rename_axis(index="user", columns="film")
    assert convert_to_store(ratings, shared_directory).shape == (60, 8)
    assert convert_to_store(ratings.stack().dropna().rename("rating").reset_index(), shared_directory).shape == (60, 8)
    products = [f"Total care {row}" if row % 5 == 0 else f"p{row}" for row in range(200)]
    counts = pd.DataFrame(rng.poisson(3, (200, 4)), pd.Index(products, name="product"), MONTHS[:4])
    assert convert_to_store(counts, shared_directory).shape == (200, 4)


def stack_months(table):
    return table.rename_axis(columns="month").stack().rename("sales").reset_index()


@pytest.mark.mpi
@pytest.mark.parametrize(
    "name", ["a total", "a total with no hint", "a rounded mean and a sum", "both margins", "statistics"]
)
def test_long_table_summaries_are_excluded_from_fit(name, shared_directory, caplog):
    path = write_csv(stack_months(TABLES_WITH_SUMMARIES[name]), shared_directory / "t.csv")
    assert convert_to_cells(path, shared_directory) == set(stack_months(SALES).dropna().itertuples(index=False))
    assert "summary row" in caplog.text


def test_long_table_fill_preserves_totals_and_ids_named_total(shared_directory):
    table = stack_months(TABLES_WITH_SUMMARIES["a total"]).replace({"store": {"s3": "Total Energies"}})
    table.loc[len(table) - 1, "sales"] = np.nan
    table.loc[len(table)] = "All", "All", SALES.sum(axis=None).round(2)
    model = mpifact.sals(write_csv(table, shared_directory / "t.csv"), rank=1, lambda_=0.1, iterations=2)
    assert model.shape == (20, 8)
    filled = model.fill()
    assert list(filled.index[filled["sales"].isna()]) == [len(table) - 2]
    pd.testing.assert_frame_equal(filled.mask(table.isna()), table)
    assert model.score(shared_directory / "t.csv").entries == SALES.count().sum()
