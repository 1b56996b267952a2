"""The stages that select hyperparameters by their error on validation entries."""
