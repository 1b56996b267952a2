"""Operations on fitted models of either family: prediction, ranking, imputation and serialization."""
