"""Regenerate the reference pages, and update the output of each example in its page.

Usage:
  docs [--pictures] [<page>...]

Options:
  --pictures  Also retake the screenshots of the reports, which requires chromium.

With no page, the examples of all pages are run.
"""

import tempfile
from pathlib import Path

from docopt import docopt

from tests.docs import pictures, reference
from tests.docs.examples import PAGES, PageRunner, replace_outputs


def main():
    arguments = docopt(__doc__)
    for page, text in reference.generate_pages().items():
        page.write_text(text)
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = PageRunner(Path(temporary_directory))
        for page in [Path(name).resolve() for name in arguments["<page>"]] or PAGES:
            if examples := runner.run_page(page):
                page.write_text(replace_outputs(page.read_text(), examples))
                print(f"{page.name}: ran {len(examples)} examples", flush=True)
        if arguments["--pictures"]:
            pictures.take_screenshots(runner)


if __name__ == "__main__":
    main()
