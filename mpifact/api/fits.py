"""The public fit functions: `dbtf`, `sals` and `cdtf`."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from mpifact.api.boolean_fit import fit_boolean
from mpifact.api.completing import fit_completion
from mpifact.api.keywords import Columns, OutputKeywords, PathLike, ReadKeywords, expand_keywords
from mpifact.api.models import BooleanModel, CompletionModel
from mpifact.api.parameters import insert_parameter_docs
from mpifact.boolean.settings import BooleanSettings
from mpifact.completion.settings import CompletionSettings
from mpifact.io.options import ReadOptions
from mpifact.io.tensor_input import Data
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.job import with_abort_guard
from mpifact.runtime.settings import OutputOptions


class BooleanKeywords(OutputKeywords, ReadKeywords, total=False):
    """The keywords of `dbtf`: the fields of `BooleanSettings`, and the unknown cells."""

    rank: int | Literal["auto"]
    iterations: int
    tolerance: float
    seed: int
    init: Literal["fibers", "random"]
    starts: int
    effort: float
    one_weight: float
    core: Sequence[int] | None
    cache_rank: int | None
    unknown: Data
    undirected: Columns | None
    exact: bool
    min_size: int | Sequence[int] | None


class CompletionKeywords(OutputKeywords, ReadKeywords, total=False):
    """The keywords that `sals` and `cdtf` share: `CompletionSettings` except `subset`, and the secondary inputs."""

    rank: int | Literal["auto"] | None
    iterations: int
    tolerance: float
    seed: int
    test: Data
    validation: Data
    query: Data
    coupled: Data
    model: Literal["parafac", "bias"] | None
    lambda_: float | None
    lambda_bias: float | None
    weighted: bool | None
    pooling: float | None
    penalty: Literal["l2", "l1"]
    nonneg: bool
    init: Literal["spectral", "random"] | PathLike | CompletionModel
    implicit: bool | None
    absent_weight: float | None
    inner: int
    single: bool
    coupled_mode: str | int
    coupled_shape: Sequence[int] | None
    coupled_weight: float
    range: Literal["none"] | Sequence[float | None] | None


@with_abort_guard(Communicator.from_mpi)
@expand_keywords(BooleanSettings, OutputOptions, ReadOptions)
@insert_parameter_docs
def dbtf(data: Data, *, comm: Any = None, **keywords: Unpack[BooleanKeywords]) -> BooleanModel:
    """Find blocks (biclusters) in binary data, by Boolean CP or Tucker factorization.

    Parameters
    ----------
    {data}
    {fitting}
    init : "fibers" or "random"
        The initialization of the factors: "fibers" grows each block from the data, and "random" is that of the
        published algorithm.
    starts : int
        The number of initializations to try. The fit continues from the best one.
    effort : float
        A multiplier on the length of the local search for better blocks. 0 skips the search.
    one_weight : float
        The cost of a false negative (an uncovered one), relative to 1 for a false positive (a covered zero). Increase
        it for sparse data.
    core : sequence of int, optional
        Fit a Tucker model with a core tensor of this shape.
    cache_rank : int, optional
        The maximum number of components in one table of precomputed Boolean sums. It affects only speed and memory.
    unknown : as `data`, optional
        Missing cells, which count as neither one nor zero, in addition to the NaN and empty cells of `data`.
    undirected : str or sequence, optional
        The two endpoint modes of an undirected graph. They share their ids, and self-loops are unknown cells.
    exact : bool
        Allow no false positives: no block covers a zero. With `rank="auto"`, find a small set of blocks that covers
        all the ones.
    min_size : int or sequence of int, optional
        The minimum number of ids that a block has in each mode.
    {output}
    {reading}
    {comm}

    Returns
    -------
    BooleanModel

    Examples
    --------
    >>> mpifact.dbtf([("ann", "tea"), ("ann", "jam"), ("bob", "tea"), ("bob", "jam")], rank=1).summary["error"]
    0
    """
    return fit_boolean({**keywords, "data": data, "comm": comm})


@with_abort_guard(Communicator.from_mpi)
@expand_keywords(CompletionSettings, OutputOptions, ReadOptions)
@insert_parameter_docs
def sals(
    data: Data,
    *,
    subset: int | None = CompletionSettings.subset,
    comm: Any = None,
    **keywords: Unpack[CompletionKeywords],
) -> CompletionModel:
    """Fit a tensor completion model for imputation or recommendation, by subset alternating least squares (SALS).

    Parameters
    ----------
    {data}
    {fitting}
    subset : int, optional
        The number of factor columns that are solved together. The default is the rank, split evenly if it is large.
    {completion}
    {output}
    {reading}
    {comm}

    Returns
    -------
    CompletionModel

    Examples
    --------
    >>> mpifact.sals([[1, 2], [3, float("nan")]], rank=1).predict([(1, 1)]).round(2)
    array([6.])
    """
    return fit_completion("sals", {**keywords, "data": data, "subset": subset, "comm": comm})


@with_abort_guard(Communicator.from_mpi)
@expand_keywords(CompletionSettings, OutputOptions, ReadOptions)
@insert_parameter_docs
def cdtf(data: Data, *, comm: Any = None, **keywords: Unpack[CompletionKeywords]) -> CompletionModel:
    """Fit a tensor completion model by coordinate descent (CDTF), which is `sals` with `subset=1`.

    Parameters
    ----------
    {data}
    {fitting}
    {completion}
    {output}
    {reading}
    {comm}

    Returns
    -------
    CompletionModel

    Examples
    --------
    >>> mpifact.cdtf([[1, 2], [3, float("nan")]], rank=1, nonneg=True).predict([(1, 1)]).round(2)
    array([6.])
    """
    return fit_completion("cdtf", {**keywords, "data": data, "subset": 1, "comm": comm})
