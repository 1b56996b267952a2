"""Test, query and coupled files are matched to the model's mode names and ids."""

import pandas as pd
import pytest

import mpifact
from mpifact import InputError
from tests.helpers import write_file

pytestmark = pytest.mark.usefixtures("cli_messages")
SALES = "ann,x,1 / ann,y,2 / bob,x,3 / bob,y,6"


@pytest.mark.parametrize("header", ["shop,product,sales / ", ""])
@pytest.mark.parametrize(
    "query",
    [
        "shop,product / ann,y / bob,x",
        "product,shop / y,ann / x,bob",
        "PRODUCT ;Shop;extra / y;ann;p / x;bob;q",
        "store,item / ann,y / bob,x",
        "ann,y / bob,x",
        "y,ann / x,bob",
        "Ann,Y / BOB,x",
        "ann,y,NA / bob,x,9",
        "9.5,y,ann / 9.5,x,bob",
        "To estimate / ann,y, / bob,x",
    ],
)
def test_query_columns_are_matched_to_modes(header, query, shared_directory):
    model = mpifact.sals(write_file(shared_directory / "t.csv", header + SALES), rank=1)
    assert model.predict(write_file(shared_directory / "q.csv", query)) == pytest.approx([2, 3], abs=0.01)


@pytest.mark.mpi
@pytest.mark.parametrize(
    "test",
    ["ann,y,2 / bob,x,3", "Sales,Product,Shop / 2,y,ann / 3,x,bob", "shop,x,y / ann,,2 / bob,3,", "ann;y;2 / bob;x;3"],
)
def test_header_option_does_not_drop_rows_of_test_or_query_files(test, shared_directory):
    train, test = (
        write_file(shared_directory / "t.csv", f"shop,product,sales / {SALES}"),
        write_file(shared_directory / "q.csv", test),
    )
    query = write_file(shared_directory / "query.csv", "ann,y / bob,x")
    model = mpifact.sals(
        train, header=True, separator=",", rank=1, test=test, query=query, output=shared_directory / "out"
    )
    assert (model.summary["test_rmse"], model.score(test).entries) == (pytest.approx(0, abs=0.01), 2)
    assert len((shared_directory / "out/estimate.out").read_text().splitlines()) == 2


def test_header_like_row_with_model_ids_is_data(shared_directory):
    model = mpifact.dbtf([("user", "item"), ("source", "target"), ("ann", "item")])
    assert list(model.predict(write_file(shared_directory / "q.csv", "user,item / source,item"))) == [1, 0]


def test_headerless_file_reuses_training_column_roles(shared_directory):
    train = write_file(shared_directory / "t.csv", "rating,note,item,user / 1,5,1,1 / 2,5,2,1 / 3,5,1,2 / 6,5,2,2")
    model = mpifact.sals(train, modes="user,item", rank=1)
    assert model.score(write_file(shared_directory / "test.csv", "2,5,2,1 / 3,5,1,2")).rmse < 0.01
    assert model.predict(write_file(shared_directory / "q.csv", "1,2")) == pytest.approx([2], abs=0.01)


def test_modes_with_shared_ids_are_not_swapped(shared_directory):
    model = mpifact.dbtf([("a", "r", "b"), ("b", "r", "c")])
    assert list(model.predict(write_file(shared_directory / "q.csv", "c,r,b"))) == [0]


def test_first_row_with_unknown_ids_is_ambiguous(shared_directory):
    model = mpifact.sals(write_file(shared_directory / "t.csv", SALES), rank=1)
    query = write_file(shared_directory / "q.csv", "tienda,cosa / ann,y")
    with pytest.raises(InputError, match="--header or --no-header"):
        model.predict(query)
    assert len(model.predict(query, header=True)) == 1


@pytest.mark.mpi
@pytest.mark.parametrize(
    "coupled",
    [
        "shop,trait,level / ann,p,10 / bob,p,30",
        "trait,SHOP,level / p,ann,10 / p,bob,30",
        "p,ann,10 / p,bob,30",
        "shop,p,q / ann,10.5,1.5 / bob,30.5,",
    ],
)
def test_coupled_table_is_joined_on_shared_mode(coupled, shared_directory):
    model = mpifact.sals(
        write_file(shared_directory / "t.csv", f"shop,product,sales / {SALES}"),
        coupled=write_file(shared_directory / "c.csv", coupled),
        rank=1,
    )
    assert list(model.labels[0]) == ["ann", "bob"]
    assert model.coupled_factors[0] @ model.coupled_factors[1][0] == pytest.approx([10, 30], abs=0.6)


@pytest.mark.mpi
def test_permuted_modes_of_store_or_series_are_reordered(shared_directory):
    frame = pd.read_csv(write_file(shared_directory / "t.csv", f"shop,product,sales / {SALES}"))
    model = mpifact.sals(frame, rank=1)
    permuted = frame.set_index(["product", "shop"])["sales"]
    for data in (permuted, permuted.to_xarray(), mpifact.convert(permuted, shared_directory / "t.h5").path):
        assert model.score(data).rmse < 0.01
        assert float(mpifact.explain(model, tensor=data).listings[0].rows[0][-1]) in (
            pytest.approx(value, abs=0.01) for value in (1, 2, 3, 6)
        )


def test_store_preserves_time_bins_and_date_format(shared_directory):
    log = write_file(shared_directory / "t.csv", "host,when / a,13/02/2024 / b,03/04/2024")
    model = mpifact.dbtf(mpifact.convert(log, shared_directory / "t.h5", modes="host,when:month").path)
    assert list(model.predict(write_file(shared_directory / "q.csv", "a,01/02/2024 / b,01/02/2024 / b,2024-04"))) == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("query", ["item_id,user_id / 2,1", "items,Users / 2,1", "id,userId,itemId / 2,1,2"])
def test_column_names_are_matched_by_stem(query, shared_directory):
    model = mpifact.sals(
        write_file(shared_directory / "t.csv", "user,item,rating / 1,1,1 / 1,2,2 / 2,1,3 / 2,2,6"), rank=1
    )
    assert model.predict(write_file(shared_directory / "q.csv", query)) == pytest.approx([2], abs=0.01)
