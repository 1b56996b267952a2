"""The self-contained HTML report."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from mpifact.parallel.communicator import Communicator
from mpifact.reports.explanation import Report
from mpifact.runtime.output_directory import stage_output_file

_MAX_COMPONENTS = 50
_MAX_LABELS = 10  # The maximum number of labels for each mode of a component, and of rows in each table.
_MATPLOTLIB_STYLE = {
    "svg.fonttype": "none",  # Emit SVG text elements, which the browser renders with its own fonts.
    "text.parse_math": False,  # A dollar sign in a label is not mathtext.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def write_report(report: Report[Any], path: Path, tensor: Any, force: bool) -> None:
    """Write `report` to `path` as HTML. `tensor` is the training data, or None for the model's store."""
    import jinja2
    import matplotlib

    model = report.model
    comm = Communicator.create_serial()
    with (
        stage_output_file(path, force, model.get_protected_files(tensor), comm) as staging_path,
        model.open_tensor(tensor, comm) as training,
    ):
        explanation = report.explain(None, _MAX_LABELS, training.store.path)
        with matplotlib.rc_context(_MATPLOTLIB_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            plots = [
                (heading, caption, _encode_svg(figure)) for heading, caption, figure in report.iterate_plots(training)
            ]
        loader = jinja2.PackageLoader(__package__, ".")
        # StrictUndefined makes a misspelled attribute in the template an error instead of an empty string.
        environment = jinja2.Environment(
            loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
        )
        html = environment.get_template("page.html").render(
            model=model, report=report, plots=plots, explanation=explanation, max_components=_MAX_COMPONENTS
        )
        staging_path.write_text(html, encoding="utf-8")


def _encode_svg(figure: Any) -> str:
    """Return `figure` as base64-encoded SVG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()
