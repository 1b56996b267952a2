"""Tensor completion: SALS and CDTF (Shin and Kang, ICDM 2014). Start reading at `assembly.py`.

A fit is a pipeline of stages, followed by a final fit on all the entries. The terms, from the outermost loop:

- stage: a resumable unit of work before the final fit, such as the rank search.
- trial: the fit of one or a few candidate hyperparameters, scored on the validation entries.
- descent: runs of alternating least squares (ALS) to a local minimum, with components restarted between the runs.
- epoch: one update of every factor column.
- chain: a Gibbs sampler's sequence of draws, which starts at the result of a descent.
- window: consecutive sweeps of a chain, whose draws are averaged and then merged into the posterior mean.
- sweep: an epoch of the Gibbs sampler. In the row solvers and the projection, it is any pass over the modes.

Most methods of `FactorState`, `Factors` and `Residuals` are collective: every process must call them in the same order.
"""
