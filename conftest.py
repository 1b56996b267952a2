import pytest

import mpifact
from mpifact.boolean import budget as boolean_budget
from mpifact.completion import policy

CHEAP_SEARCH_LIMITS = boolean_budget.SearchLimits(base_moves=10, max_extra_moves=10, max_annealing_runs=1)
CHEAP_POLICY = policy.SearchPolicy(
    burn_in_sweeps=10, min_trial_sweeps=30, max_trial_sweeps=50, chain_sweeps=50, max_chains=2
)
PRODUCTION_BUDGET_MARKERS = ("accuracy", "docs", "cluster", "production_budgets")


@pytest.fixture(scope="session", autouse=True)
def _use_cheap_budgets():
    """Lower the search limits in this process, including for module-scoped fixtures. Subprocesses are unaffected."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boolean_budget, "LIMITS", CHEAP_SEARCH_LIMITS)
        patch.setattr(policy, "DEFAULT_POLICY", CHEAP_POLICY)
        yield


@pytest.fixture(autouse=True)
def _restore_production_budgets(request):
    """Restore the default limits for a doctest, or a test with one of `PRODUCTION_BUDGET_MARKERS`."""
    is_marked = any(map(request.node.get_closest_marker, PRODUCTION_BUDGET_MARKERS))
    with pytest.MonkeyPatch.context() as patch:  # Not the `monkeypatch` fixture, which some tests undo.
        if is_marked or isinstance(request.node, pytest.DoctestItem):
            patch.setattr(boolean_budget, "LIMITS", boolean_budget.SearchLimits())
            patch.setattr(policy, "DEFAULT_POLICY", policy.SearchPolicy())
        yield


@pytest.fixture(autouse=True)
def _run_doctests_in_temporary_directory(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace")["mpifact"] = mpifact
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
