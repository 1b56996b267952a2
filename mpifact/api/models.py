"""The public model classes. They document the interface, and delegate to `FittedModel` and the `models` package."""

from typing import Any, Unpack

import numpy as np

from mpifact.api.filling import fill_new_records, fill_training_data
from mpifact.api.frames import create_cell_frame, create_factor_frame
from mpifact.api.keywords import Columns, PathLike, ReadKeywords, expand_keywords
from mpifact.api.parameters import insert_parameter_docs
from mpifact.api.queries import predict_cells
from mpifact.boolean.model import BooleanScore, FittedBooleanModel
from mpifact.common import Array, expand_path
from mpifact.completion.model import CompletionScore, FittedCompletionModel
from mpifact.errors import require
from mpifact.io.options import ReadOptions
from mpifact.io.tensor_input import Data
from mpifact.models import serialization
from mpifact.models.fitted_model import FittedModel
from mpifact.models.labels import Labels, apply_labels
from mpifact.models.ranking_score import RankingScore
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.job import with_abort_guard
from mpifact.runtime.settings import OutputOptions
from mpifact.runtime.solver import History

DEFAULT_COUNT = 10  # The default length of a ranked list.


class Model[F: FittedModel, S]:
    """The base class of `BooleanModel` and `CompletionModel`, which a fit or `load` returns.

    Methods run on the calling process only, unless `comm` is given.
    """

    def __init__(self, fitted: F, template: Any = None) -> None:
        self._fitted = fitted
        self._template = template  # The pandas or xarray training input, which determines the return type of `fill`.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of rank {self.rank}, shape {' x '.join(map(str, self.shape))}>"

    @property
    def factors(self) -> list[Array]:
        """The factor matrix of each mode, with a row for each id and a column for each component."""
        return self._fitted.factors

    @property
    def labels(self) -> list[Array]:
        """The ids of each mode, in the row order of its factor matrix."""
        return self._fitted.labels

    @property
    def names(self) -> list[str]:
        """The name of each mode: its column name, or its 1-based index if it has none."""
        return self._fitted.names

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ids in each mode."""
        return self._fitted.shape

    @property
    def rank(self) -> int:
        """The number of components."""
        return self._fitted.rank

    @property
    def summary(self) -> dict[str, Any]:
        """The settings, final metrics and timings, as in summary.json."""
        return self._fitted.summary

    @property
    def history(self) -> History:
        """The metrics after each iteration, as in performance.out."""
        return self._fitted.history

    @property
    def preparation(self) -> History:
        """The metrics after each step before the iterations: initialization, search and hyperparameter tuning."""
        return self._fitted.preparation

    @with_abort_guard(Communicator)
    @expand_keywords(ReadOptions)
    @insert_parameter_docs
    def predict(
        self, cells: Data, *, return_std: bool = False, comm: Any = None, **keywords: Unpack[ReadKeywords]
    ) -> Any:
        """Predict the values of cells.

        Parameters
        ----------
        cells : path, DataFrame, array or list of tuples
            A row of ids for each cell. A table's columns are matched to the model's mode names and ids. A wide table
            queries every cell of its rows, and a new record in it is predicted from its own observed values.
        return_std : bool
            For a completion model, also return the predictive standard deviation: that of a new observation of each
            cell.
        {reading}
        comm : MPI communicator, optional
            Distribute the work over the processes of this communicator.

        Returns
        -------
        array, or two arrays
            The estimate of each cell, in input order; with `return_std`, also the standard deviations.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.predict([("b", "y")]).round(2)
        array([6.])
        """
        read_options = ReadOptions.from_keywords(dict(keywords))
        estimates = predict_cells(self._fitted, cells, read_options, Communicator(comm), return_std)
        return tuple(estimates.T.copy()) if return_std else estimates

    @with_abort_guard(Communicator)
    @expand_keywords(ReadOptions)
    @insert_parameter_docs
    def score(
        self,
        data: Data,
        *,
        mode: str | int | None = None,
        count: int = DEFAULT_COUNT,
        tensor: Data = None,
        comm: Any = None,
        **keywords: Unpack[ReadKeywords],
    ) -> S | RankingScore:
        """Evaluate the model's accuracy on test data.

        Parameters
        ----------
        {data}
        mode : str or int, optional
            Rank the ids of this mode and return ranking metrics. For an implicit-feedback model, the default is its
            item mode.
        count : int
            The list length for the ranking metrics: the k of recall@k, NDCG@k and hits@k.
        tensor : path or object, optional
            The training data, if it has moved. Its entries are excluded from the ranked lists.
        {reading}
        comm : MPI communicator, optional
            Distribute the work over the processes of this communicator.

        Returns
        -------
        CompletionScore, BooleanScore or RankingScore
            A CompletionScore has `entries`, `rmse` and `mae`. A BooleanScore has `error`, `precision` and `recall`.
            A RankingScore has `recall`, `ndcg`, `mrr` and `hits`, and its `popularity` has the same metrics for a
            popularity baseline.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> round(model.score([("b", "y", 5)]).rmse, 2)
        1.0
        """
        read_options = ReadOptions.from_keywords(dict(keywords))
        fitted = self._fitted
        if mode is None and not fitted.summary.get("implicit"):
            return fitted.compute_score(data, read_options, Communicator(comm))
        from mpifact.models.evaluation import evaluate_ranking

        item_mode = fitted.summary["ranked_mode"] if mode is None else mode
        return evaluate_ranking(fitted, data, item_mode, count, tensor, read_options, Communicator(comm))

    @insert_parameter_docs
    def top(
        self,
        mode: str | int,
        count: int = DEFAULT_COUNT,
        *,
        by: Columns | int | None = None,
        context: Any = None,
        contexts: Data = None,
        seen: bool = False,
        tensor: Data = None,
        labels: Labels = None,
    ) -> Any:
        """Recommend the top unseen items of a mode for each context, which is one id in each of the other modes.

        Parameters
        ----------
        mode : str or int
            The item mode, by name or 1-based index.
        count : int
            The maximum number of items in each list.
        by : str or sequence, optional
            Return one list for each id of these modes, such as each user. The remaining modes are averaged, unless
            `context` gives their ids. The default is every mode except the item mode.
        context : sequence or dict, optional
            An id for each of the other modes, or for each mode that is not in `by`. By default, every context in the
            training data gets a list.
        contexts : path or table, optional
            Return lists for these contexts only. The table has a row for each context and a column for each mode of
            `by`.
        seen : bool
            Include the items that the context has in the training data. By default they are excluded, regardless of
            when they were seen.
        tensor : path or object, optional
            The training data, if it has moved since the fit.
        {labels}

        Returns
        -------
        DataFrame
            A column of ids for each mode that is not averaged, and `score`.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.top(2, context="b").round(2).to_numpy().tolist()
        [['b', 'y', 6.0]]
        """
        from mpifact.models.ranking import TopQuery

        model = apply_labels(self._fitted, labels)
        query = TopQuery.from_arguments(model, mode, count, by, context, contexts, seen, tensor)
        batches = list(filter(None, query.iterate_rounds(Communicator.create_serial())))
        return create_cell_frame([*query.column_names, "score"], batches)

    @insert_parameter_docs
    def similar(self, mode: str | int, id: Any, count: int = DEFAULT_COUNT, *, labels: Labels = None) -> Any:
        """Find the nearest neighbours of an id: the most similar ids in its mode.

        Parameters
        ----------
        mode : str or int
            The mode, by name or 1-based index.
        id : str or int
            The id to compare the others with.
        count : int
            The maximum number of ids to return.
        {labels}

        Returns
        -------
        DataFrame
            The ids, and `score`: the cosine similarity of the two ids' slices of the model, excluding biases.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.similar(2, "x").round(2).to_numpy().tolist()
        [['y', 1.0]]
        """
        from mpifact.models.ranking import find_similar_ids

        column_name, neighbours = find_similar_ids(apply_labels(self._fitted, labels), mode, id, count)
        return create_cell_frame([column_name, "score"], [neighbours])

    def save(self, folder: PathLike, *, force: bool = OutputOptions.force, text: bool = OutputOptions.text) -> None:
        """Save the model as a result directory for `mpifact.load` and the command line. Call it on one process only.

        Parameters
        ----------
        folder : path
            The result directory to write.
        force : bool
            Overwrite a finished result in `folder`.
        text : bool
            Also write the factors as text files.

        Returns
        -------
        None

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.save("saved")
        """
        require(folder != "", "`folder` must be a directory path, but its name is empty")
        serialization.save_model(self._fitted, expand_path(folder), force, text)

    @expand_keywords(ReadOptions)
    @insert_parameter_docs
    def fill(
        self, data: Data = None, *, return_std: bool = False, pivot: bool = False, **keywords: Unpack[ReadKeywords]
    ) -> Any:
        """Impute the missing values of the training data, or of new records.

        Parameters
        ----------
        data : path, DataFrame, Series, DataArray or array, optional
            New records, with the columns of the training data. Each is imputed from its own observed values,
            regardless of its label. The default is the training data.
        return_std : bool
            Also return the uncertainty in the same layout: the standard deviation of each imputed cell, and 0 for each
            observed cell.
        pivot : bool
            Return every cell of the training tensor, as a DataFrame with a column for each id of the last mode. This
            is the default for a file that is a long table with no missing value.
        {reading}

        Returns
        -------
        array, DataFrame, Series or DataArray
            A copy of the object, with the same rows, order and columns, and only its missing cells changed. A file, or
            a model that was loaded, gives a DataFrame that is indexed by the labels that identify the rows.

        Examples
        --------
        >>> model = mpifact.sals([[1, 2], [3, float("nan")]], rank=1)
        >>> model.fill().round(2).tolist()
        [[1.0, 2.0], [3.0, 6.0]]
        >>> model.fill([[5, float("nan")]]).round(2).tolist()
        [[5.0, 10.0]]
        """
        read_options = ReadOptions.from_keywords(dict(keywords))
        if data is None:
            require(read_options == ReadOptions(), "the reading keywords require `data`, which is None")
            results = fill_training_data(self._fitted, self._template, return_std, pivot)
        else:
            require(not pivot, "--pivot cannot be combined with `data`")
            results = fill_new_records(self._fitted, data, read_options, return_std)
        return tuple(results) if return_std else results[0]

    def to_frames(self) -> dict[str, Any]:
        """Return each mode's factor matrix as a labelled DataFrame.

        Returns
        -------
        dict of DataFrame
            Keyed by mode name, and indexed by id. The columns are the components, numbered from 1, then any biases.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> list(model.to_frames()["mode 1"].index)
        ['a', 'b']
        """
        return {name: create_factor_frame(self._fitted, mode) for mode, name in enumerate(self._fitted.column_names)}

    def to_cp(self) -> list[Array]:
        """Return the model as CP (PARAFAC) factor matrices, with no separate bias terms.

        Returns
        -------
        list of array
            A bias model of rank K on N modes has K + N + 1 components. For a Boolean model, the CP value at a cell
            is the number of blocks that cover it.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> [factor.shape for factor in model.to_cp()]
        [(2, 1), (2, 1)]
        """
        return self._fitted.to_cp()

    def to_tensorly(self) -> Any:
        """Return the factors of `to_cp` as a TensorLy CP tensor.

        Returns
        -------
        tensorly.cp_tensor.CPTensor

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.to_tensorly().shape
        (2, 2)
        """
        from tensorly.cp_tensor import CPTensor

        factors = self.to_cp()
        return CPTensor((np.ones(factors[0].shape[1]), factors))

    def to_pyttb(self) -> Any:
        """Return the factors of `to_cp` as a pyttb Kruskal tensor.

        Returns
        -------
        pyttb.ktensor

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.to_pyttb().shape
        (2, 2)
        """
        from pyttb import ktensor

        return ktensor([np.asfortranarray(factor) for factor in self.to_cp()])

    def to_dense(self) -> Array:
        """Reconstruct the full tensor as a dense array.

        Returns
        -------
        array
            The estimate of every cell, in the model's shape.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.to_dense().round(2).tolist()
        [[1.0, 2.0], [3.0, 6.0]]
        """
        return self._fitted.to_dense()


class BooleanModel(Model[FittedBooleanModel, BooleanScore]):
    """A Boolean factorization: a union of blocks. A cell is in block r if all its ids have a 1 in factor column r."""

    @property
    def core(self) -> Array | None:
        """A Tucker model's core tensor, or None. `factors` is the same model as CP: a component per core entry."""
        return self._fitted.arrays.get("tucker/core")

    @property
    def tucker_factors(self) -> list[Array]:
        """The factor matrices of a Tucker model; an empty list for CP."""
        return self._fitted.get_mode_arrays("tucker")


class CompletionModel(Model[FittedCompletionModel, CompletionScore]):
    """A CP (PARAFAC) model of real values or of implicit feedback.

    A cell's estimate is the sum over components of the product of its ids' factor entries. A bias model adds the global
    mean and the ids' biases. An id that is not in the training data uses its mode's average row.
    """

    def fold_in(self, data: Data) -> CompletionModel:
        """Add new ids, such as new users, by solving for their factor rows without refitting. This model is unchanged.

        Parameters
        ----------
        data : path or table
            Entries in the format of the training data. `top` treats all of them as seen.

        Returns
        -------
        CompletionModel
            A new model that includes the new ids.

        Examples
        --------
        >>> model = mpifact.sals([("a", "x", 1), ("a", "y", 2), ("b", "x", 3)], rank=1)
        >>> model.fold_in([("c", "x", 5)]).predict([("c", "y")]).round(2)
        array([10.])
        """
        from mpifact.completion.fold_in import fold_in_data

        return CompletionModel(fold_in_data(self._fitted, data, ReadOptions()))

    @property
    def biases(self) -> list[Array]:
        """The bias vector of each mode; an empty list for PARAFAC."""
        return self._fitted.biases

    @property
    def mean(self) -> float:
        """The global mean of a bias model; 0 for PARAFAC."""
        return self._fitted.mean

    @property
    def coupled_factors(self) -> list[Array]:
        """The factor matrices of the coupled tensor, starting with the shared one."""
        return self._fitted.get_mode_arrays("coupled_factors")
