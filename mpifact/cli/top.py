"""The `mpifact top` command."""

from mpifact.api.models import DEFAULT_COUNT
from mpifact.cli import options, output
from mpifact.cli.model_loading import load_model
from mpifact.errors import require
from mpifact.models.ranking import TopQuery, find_similar_ids
from mpifact.parallel.communicator import Communicator

USAGE = f"""List the best unseen items along a mode, such as each user's recommendations.

There is a list for each context, which is a choice of one id in each of the other modes. Each line of
output has a cell's ids and then its score.

Usage:
  mpifact top <result> --mode=MODE [--labels=MODE:FILE]... [options]

Ranking:
  --mode=MODE          The mode of the items, by name or by number from 1.
  -n N --count=N       The maximum number of items per list (default: {DEFAULT_COUNT}).
  --by=MODES           Create one list for each id of these modes, such as each user, and average over the
                       remaining modes (default: all modes but the items').
  --context=IDS        Create the list for only this context, given as a CSV line. With --by, it gives the ids of
                       the remaining modes (default: every context that has a training entry).
  --contexts=FILE      Create lists for the contexts in this file, which has a row for each.
  --like=ID            List the ids of the mode that are most similar to this one.
  --seen               Include the items that the context has in the training data. Otherwise they are
                       excluded, regardless of when they were seen.
  --tensor=FILE        The training data, if it has moved since the fit.
{options.FOLD_IN_HELP}
{options.LABELS_HELP}
{output.OUTPUT_OPTIONS_HELP}
"""


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    comm = Communicator.from_mpi(None)
    count = options.parse_count(keywords.get("count", str(DEFAULT_COUNT)), "--count")
    model = load_model(keywords, comm)
    by_modes = keywords.get("by")
    context_line = keywords.get("context")
    contexts_path = keywords.get("contexts")
    tensor_path = keywords.get("tensor")
    input_paths = [path for path in (contexts_path, tensor_path) if path]
    target = output.OutputTarget.from_keywords(keywords, model.get_protected_files(input_paths or None))
    if "like" in keywords:
        has_context = by_modes or context_line or contexts_path
        require(not has_context, "--like cannot be combined with --by, --context or --contexts")
        column_name, batch = find_similar_ids(model, keywords["mode"], keywords["like"], count)
        target.write_batches([batch if comm.is_root else None], [column_name, "score"], 1, comm)
    else:
        context_ids = options.parse_ids(context_line)
        include_seen = "seen" in keywords
        query = TopQuery.from_arguments(
            model, keywords["mode"], count, by_modes, context_ids, contexts_path, include_seen, tensor_path
        )
        header = [*query.column_names, "score"]
        target.write_batches(query.iterate_rounds(comm), header, len(query.column_names), comm)
