"""Small and degenerate inputs whose results are known exactly, and invalid options."""

import numpy as np
import pytest

import mpifact
from tests.helpers import SEVEN_ENTRY_TENSOR, write_file

parametrize_solvers = pytest.mark.parametrize("fit", [mpifact.sals, mpifact.cdtf])


def read_estimates(output_directory):
    """Return a (cell, separator, value) triple of strings for each line of estimate.out."""
    return [line.rpartition(",") for line in (output_directory / "estimate.out").read_text().splitlines()]


@pytest.mark.mpi
@pytest.mark.openmpi
@pytest.mark.three_processes
@parametrize_solvers
def test_absent_cell_is_estimated_and_query_order_is_preserved(fit, shared_directory):
    query = write_file(shared_directory / "query.tns", "2 2 2 / 1 1 1 / 2 2 2")
    tensor = write_file(shared_directory / "t.tns", SEVEN_ENTRY_TENSOR)
    fit(tensor, rank=1, query=query, output=shared_directory / "out")
    lines = read_estimates(shared_directory / "out")
    assert [cell for cell, _, _ in lines] == ["2,2,2", "1,1,1", "2,2,2"]
    assert [float(value) for _, _, value in lines] == pytest.approx([8, 1, 8], abs=0.01)


@parametrize_solvers
@pytest.mark.parametrize(
    "options",
    [
        {"rank": 15},
        {"lambda_": 0},
        pytest.param({"iterations": 1000, "tolerance": 0, "single": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_factors_remain_finite_for_underdetermined_fit(fit, options, shared_directory):
    model = fit(write_file(shared_directory / "t.tns", SEVEN_ENTRY_TENSOR), **{"rank": 3} | options)
    assert all(np.isfinite(factor).all() for factor in model.factors)
    assert model.summary["train_rmse"] < 0.01


@pytest.mark.mpi
@parametrize_solvers
def test_singular_normal_equations_are_solved(fit):
    assert fit(np.ones((2, 2, 2)), rank=2, lambda_=0).summary["train_rmse"] < 1e-6


@pytest.mark.mpi
@pytest.mark.openmpi
@pytest.mark.three_processes
@parametrize_solvers
def test_single_entry_is_fitted_with_empty_partitions(fit, shared_directory):
    model = fit(write_file(shared_directory / "t.tns", "1 1 1 5"), rank=2)
    assert np.prod(model.factors, axis=0).sum() == pytest.approx(5, abs=1e-3)


@pytest.mark.mpi
@parametrize_solvers
def test_unseen_id_gets_mean_estimate_and_is_reported(fit, shared_directory, caplog):
    test = write_file(shared_directory / "test.csv", "c,y,5")
    train = write_file(shared_directory / "train.csv", "a,x,4 / b,x,2")
    model = fit(train, test=test, query=test, output=shared_directory / "out")
    assert float(read_estimates(shared_directory / "out")[0][2]) == pytest.approx(3, abs=1e-3)
    assert model.summary["test_rmse"] == pytest.approx(2, abs=1e-3)
    assert "1 of 1 entry" in caplog.text


def test_nonnegative_fit_recovers_missing_cell(shared_directory):
    model = mpifact.cdtf(write_file(shared_directory / "t.tns", SEVEN_ENTRY_TENSOR), rank=1, nonneg=True)
    assert np.prod([factor[1] for factor in model.factors]) == pytest.approx(8, abs=0.01)


@parametrize_solvers
def test_large_penalties_reduce_model_to_mean(fit, shared_directory, caplog):
    tensor = write_file(shared_directory / "t.tns", SEVEN_ENTRY_TENSOR)
    fit(tensor, model="bias", lambda_=1e9, lambda_bias=1e9, query=tensor, output=shared_directory / "out")
    assert [float(value) for _, _, value in read_estimates(shared_directory / "out")] == pytest.approx([19 / 7] * 7)
    assert float((shared_directory / "out/mu").read_text()) == pytest.approx(19 / 7)
    assert "10 of the 10 components are numerically zero" in caplog.text


@pytest.mark.mpi
@parametrize_solvers
def test_coupled_tensor_is_joined_by_id(fit, shared_directory):
    main = write_file(shared_directory / "x.csv", "a,1,1 / a,2,2 / b,1,2 / b,2,4")
    coupled = write_file(shared_directory / "y.csv", "extra,p,30 / b,p,20 / a,p,10")
    model = fit(main, coupled=coupled, rank=1, output=shared_directory / "out")
    assert list(model.labels[0]) == ["a", "b", "extra"]
    assert model.factors[0][:, 0] / model.factors[0][0, 0] == pytest.approx([1, 2, 3], abs=1e-3)
    assert model.coupled_factors[0] @ model.coupled_factors[1][0] == pytest.approx([10, 20, 30], abs=1e-2)
    assert (shared_directory / "out/coupled_factor_matrices/2").read_text().startswith("p,")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nonneg": True}, "use cdtf"),
        ({"penalty": "l1"}, "use cdtf"),
        ({"model": "parafac", "lambda_bias": 1}, "no biases"),
        ({"coupled": [("x", "y")]}, "has no values"),
        ({"coupled": ([["x", "y"]], [1.0])}, "no id in common"),
    ],
)
def test_incompatible_options_raise_input_error(options, cause):
    with pytest.raises(mpifact.InputError, match=cause):
        mpifact.sals(np.ones((2, 2)), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"range": (5, 1)}, r"`range` must be .*, got '5(\.0)?,1(\.0)?'"),
        ({"absent_weight": 1.5}, "`absent_weight` must be > 0 and <= 1, got 1.5"),
        ({"coupled_weight": -2.5}, "`coupled_weight` must be > 0, got -2.5"),
        ({"pooling": 1.5}, "`pooling` must be < 1, got 1.5"),
        ({"subset": 129}, "`subset` must be <= 128, got 129"),
        ({"pooling": 0.5, "penalty": "l1"}, 'pooling=0.5 cannot be combined with penalty="l1"'),
    ],
)
def test_invalid_option_error_names_option_and_value(options, message):
    with pytest.raises(mpifact.InputError, match=message):
        mpifact.sals(np.ones((2, 2)), **options)


@pytest.mark.mpi
def test_malformed_query_is_rejected_before_fit(shared_directory, caplog):
    caplog.set_level("INFO")
    query = write_file(shared_directory / "q.tns", "1 1 1 / 2 2 2 / 2 2")
    tensor = write_file(shared_directory / "t.tns", SEVEN_ENTRY_TENSOR)
    with pytest.raises(mpifact.InputError, match="line 3"):
        mpifact.sals(tensor, query=query, output=shared_directory / "out")
    assert "iteration" not in caplog.text


@parametrize_solvers
def test_nan_in_array_is_treated_as_missing(fit):
    array = np.einsum("i,j,k", *[[1.0, 2.0]] * 3)
    array[1, 1, 1] = np.nan
    assert fit(array, rank=1).predict([(1, 1, 1)]) == pytest.approx([8], abs=0.01)
