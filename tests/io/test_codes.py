"""Missing-value codes, flags and counts: no value is removed or changed without a warning or an error."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact import InputError
from tests.helpers import convert_to_cells, convert_to_store, list_entries, write_file
from tests.tables import create_people, create_sales, write_csv

pytestmark = pytest.mark.usefixtures("cli_messages")
IS_CODED = np.random.default_rng(0).random((40, 8)) < 0.05


def list_cells(table):
    return {(*cell, value) for cell, value in table.stack().dropna().items()}


@pytest.mark.parametrize(
    ("level", "codes"), [(1000, [-999]), (50, [-999, -9999]), (5, [-99.9]), (5, [99999]), (50, [1e20])]
)
def test_impossible_conventional_code_is_read_as_missing(level, codes, shared_directory, caplog):
    sales = create_sales(40, level=level)
    coded = sales.mask(IS_CODED, np.resize(codes, sales.shape))
    assert convert_to_cells(write_csv(coded, shared_directory / "t.csv"), shared_directory) == list_cells(
        sales.mask(IS_CODED)
    )
    assert f"as missing in {IS_CODED.sum()} cells" in caplog.text
    assert convert_to_cells(coded, shared_directory, missing="none") == list_cells(coded)


@pytest.mark.parametrize(("level", "value"), [(1000, -200), (50, -1), (1000, 0), (5, 99.99), (50, 999), (5, 7777)])
def test_recurring_extreme_value_is_ambiguous(level, value, shared_directory):
    sales = create_sales(40, level=level)
    coded = sales.mask(IS_CODED, value)
    with pytest.raises(InputError, match=f"pass --missing={value} if it is, or --missing=none"):
        convert_to_store(coded, shared_directory)
    assert convert_to_cells(coded, shared_directory, missing=value) == list_cells(sales.mask(IS_CODED))
    assert convert_to_cells(coded, shared_directory, missing="none") == list_cells(coded)


@pytest.mark.parametrize("codes", [[997, 998], [-888, -777], [-9, -8, -7]])
def test_adjacent_codes_are_detected(codes, shared_directory):
    sales = create_sales(40)
    coded = sales.copy()
    coded.iloc[np.arange(12), 0] = np.resize(codes, 12)
    with pytest.raises(InputError, match=f"the value {codes[0]} recurs"):
        convert_to_store(coded, shared_directory)
    assert convert_to_store(coded, shared_directory, missing=codes).entries == sales.size - 12


def test_ambiguity_error_lists_detected_codes(shared_directory):
    coded = create_sales(40, level=5).mask(IS_CODED, -999)
    coded.iloc[:3] = 99.99
    with pytest.raises(InputError, match="--missing=-999 --missing=none if it is data"):
        convert_to_store(coded, shared_directory)
    assert convert_to_cells(coded, shared_directory, missing=[-999, "none"]) == list_cells(coded.mask(coded == -999))


def test_code_is_detected_in_column_with_different_scale(shared_directory):
    people = create_people().assign(income=lambda table: 900 * table["height"] - 150_000)
    people.loc[[3, 20, 41], "pulse"] = -200
    with pytest.raises(InputError, match="the value -200 recurs"):
        convert_to_store(people, shared_directory)


def create_questionnaire():
    """Return a table in which 99 is both a valid age and a missing-value code, and the table without the code."""
    rng = np.random.default_rng(0)
    responses = create_people(100).assign(age=rng.integers(18, 100, 100), answer=rng.integers(1, 6, 100))
    responses.loc[:10, "age"] = 99
    responses.loc[[20, 30, 40], "answer"] = np.nan
    return responses.fillna(99), responses


@pytest.mark.parametrize("form", ["wide", "long"])
def test_missing_code_can_be_scoped_to_one_column(form, shared_directory):
    coded, responses = create_questionnaire()
    table = coded if form == "wide" else coded.stack().rename_axis(["person", "field"]).reset_index(name="value")
    with pytest.raises(InputError, match=r"far from the others of answer, .* pass --missing=answer:99 if it is"):
        convert_to_store(table, shared_directory)
    assert convert_to_cells(table, shared_directory, missing="answer:99") == list_cells(responses)
    with pytest.raises(InputError, match="99 for 'answers', which is neither a column of values nor an id"):
        convert_to_store(table, shared_directory, missing="answers:99")


def test_column_code_applies_to_fill_and_to_new_records():
    coded, responses = create_questionnaire()
    model = mpifact.sals(coded, missing="answer:99", rank=1, iterations=2)
    for filled in (model.fill(), model.fill(coded)):
        pd.testing.assert_frame_equal(filled.mask(responses.isna()), responses)
        assert filled["answer"].max() < 6
    with pytest.raises(InputError, match="is not a table"):
        mpifact.sals(coded.to_numpy(), missing="7:99")


@pytest.mark.mpi
def test_rare_code_in_large_array_is_detected(shared_directory):
    values = np.random.default_rng(0).random((300, 400), np.float32)
    values[7, :3] = -999.9
    assert convert_to_store(values, shared_directory).entries == values.size - 3


TABLES_WITHOUT_CODES = {
    "a product with one price": create_sales(level=5).T.assign(s0=250.0, s1=250.0).T,
    "round prices beside small measurements": create_sales(60).assign(price=np.arange(60) % 6 * 1e4 + 1e5),
    "rain": (create_sales() - 50).clip(lower=0),
    "a ceiling": create_sales(level=90).clip(upper=99),
    "signs": create_sales().rank().mod(3).sub(1).assign(Jan=create_sales()["Jan"]),
    "a closed month": create_sales(level=1000).assign(Aug=0.0),
}


@pytest.mark.parametrize("name", TABLES_WITHOUT_CODES)
def test_ordinary_recurring_values_are_data(name, shared_directory):
    assert convert_to_cells(TABLES_WITHOUT_CODES[name], shared_directory) == list_cells(TABLES_WITHOUT_CODES[name])


def test_detected_code_applies_to_fill_and_test_data(shared_directory):
    sales = create_sales(40)
    coded = sales.mask(IS_CODED, -999)
    model = mpifact.sals(write_csv(coded, shared_directory / "t.csv"), rank=1, test=coded, iterations=3)
    filled, deviations = model.fill(return_std=True)
    assert np.abs(filled - sales).max(axis=None) < 5
    np.testing.assert_array_equal(deviations > 0, IS_CODED)
    assert model.summary["test_rmse"] == pytest.approx(model.score(coded).rmse) == pytest.approx(1, abs=0.3)


def test_consistent_extreme_values_are_fitted_and_widen_intervals():
    rng = np.random.default_rng(0)
    rain = np.outer(rng.uniform(0.8, 1.2, 12), rng.exponential(2, 60) * (rng.random(60) < 0.4)).round(2)
    rain[:4, 30] = np.nan, 130, 110, 125
    model = mpifact.sals(rain, iterations=5)
    filled, deviations = model.fill(return_std=True)
    assert model.summary["outliers"] == 0
    assert model.predict([(1, 30), (2, 30)]) == pytest.approx([130, 110], rel=0.1)
    assert abs(filled[0, 30] - 120) < 1.645 * deviations[0, 30]


@pytest.mark.parametrize("missing", ["-inf", -np.inf, ["inf", "-Inf"]])
def test_missing_option_accepts_infinity(missing, shared_directory):
    path = write_file(shared_directory / "t.csv", "protein,a,b / x,1.5,-inf / y,2.5,3.25")
    with pytest.raises(InputError, match="--missing=-inf"):
        convert_to_store(path, shared_directory)
    assert convert_to_store(path, shared_directory, missing=missing).entries == 3


@pytest.mark.parametrize("cells", ["0.25,T,0.04,N", "0,T,0,0", "2.5,yes,1,0"])
def test_boolean_token_in_numeric_column_is_rejected(cells, shared_directory):
    rows = [f"s{row // 2},d{row % 2},{cell}" for row, cell in enumerate(cells.split(","))]
    path = write_file(shared_directory / "t.csv", " / ".join(["station,day,rain", *rows]))
    with pytest.raises(InputError, match=r"line 3: the value '(T|yes)' .* --missing="):
        convert_to_store(path, shared_directory)
    assert convert_to_store(path, shared_directory, missing=["T", "N", "yes"]).entries >= 2


def test_flagged_numbers_require_strip_flags_option(shared_directory):
    rows = [
        "unit,area\\time\t2022 \t2021 \t2020 ",
        "PC,XA\t30.4 e\t: \t-2.5 ",
        "PC,XB\t46.4 p\t78.1*\t: c",
        "PC,XC\t1.5 e\t3 \t4 ",
    ]
    path = write_file(shared_directory / "t.tsv", "\n".join(rows).encode())
    with pytest.raises(InputError, match="--strip-flags"):
        convert_to_store(path, shared_directory)
    values = [value for *_, value in sorted(list_entries(convert_to_store(path, shared_directory, strip_flags=True)))]
    assert values == [-2.5, 30.4, 78.1, 46.4, 4, 3, 1.5]
    with pytest.raises(InputError, match="'5k'"):
        convert_to_store(
            write_file(shared_directory / "t.csv", "u,i,value / a,x,1.5 / a,y,2 / b,x,5k"),
            shared_directory,
            strip_flags=True,
        )


def create_log(**columns):
    rng = np.random.default_rng(0)
    users = rng.integers(30, size=200)
    items = rng.integers(40, size=200)
    return pd.DataFrame({"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]} | columns)


@pytest.mark.parametrize("values", [[0, 5, 10, 20], [0.0, 0.1, 0.25, 0.5]])
def test_count_like_name_is_insufficient_for_event_weights(values, shared_directory):
    path = write_csv(create_log(discount=values * 50), shared_directory / "t.csv")
    assert sum(count for *_, count in convert_to_cells(path, shared_directory, implicit=True, modes="user,item")) == 200
    with pytest.raises(InputError, match="--value=none"):
        convert_to_store(create_log(score=values * 50), shared_directory, implicit=True, modes="user,item")


def test_description_column_with_repeated_ids_is_mode(shared_directory):
    log = create_log().set_axis(["customer", "description"], axis=1)
    log["country"] = np.where(log["customer"].str.len() > 2, "France", "Norway")
    assert convert_to_store(write_csv(log, shared_directory / "t.csv"), shared_directory, implicit=True).names == (
        "customer",
        "description",
    )


@pytest.mark.parametrize(("name", "values"), [("quantity", [4, 2, 5, 3]), ("bought", [1, 1, 2, 6])])
def test_sparse_count_table_is_ambiguous(name, values):
    log = create_log(**{name: values * 50})
    options = {"rank": 1, "lambda_": 0.1, "iterations": 1}
    with pytest.raises(InputError, match=r"--implicit .* --no-implicit"):
        mpifact.sals(log, **options)
    assert not mpifact.sals(log, implicit=False, **options).summary.get("implicit")


def test_wide_table_preserves_event_counts(shared_directory):
    path = write_file(shared_directory / "t.csv", "user,Jan,Feb,Mar / a,50,0,1 / b,0,2,7")
    expected = {("a", "Jan", 50), ("a", "Mar", 1), ("b", "Feb", 2), ("b", "Mar", 7)}
    assert convert_to_cells(path, shared_directory, implicit=True) == expected


@pytest.mark.mpi
def test_negative_counts_are_netted_and_logged(shared_directory, caplog):
    path = write_file(
        shared_directory / "t.csv", "customer,product,quantity / a,x,4 / a,y,2 / b,x,1 / a,x,-1 / a,y,-2 / b,y,-3"
    )
    assert convert_to_cells(path, shared_directory, implicit=True) == {("a", "x", 3), ("b", "x", 1)}
    assert "netted 3 rows with a negative count" in caplog.text


@pytest.mark.parametrize(
    ("header", "id_format", "is_shared"),
    [
        (["a", "b"], "node {}", True),
        (["a", "b"], "{}000", True),
        (["head", "tail"], "{}", True),
        (["user", "item"], "{}", False),
    ],
)
def test_graph_endpoint_modes_share_ids(header, id_format, is_shared, shared_directory):
    edges = pd.DataFrame(
        [(id_format.format(node), id_format.format(node + 3)) for node in range(1, 21)], columns=header
    )
    path = write_csv(edges, shared_directory / "t.csv")
    assert convert_to_store(path, shared_directory, boolean=True, header=True).shape == (
        (23, 23) if is_shared else (20, 20)
    )
    assert convert_to_store(path, shared_directory, boolean=True, header=True, same_ids="none").shape == (20, 20)
