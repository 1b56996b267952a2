"""Take the manual's screenshots of the reports that its examples write. Requires chromium."""

import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from tests.helpers import ROOT

# For each image: the page, the result directory that it writes, and the HTML prefix of each section to show.
_PICTURES = {
    "report-blocks.png": ("tutorial-blocks.md", "blocks", ("<h1>", "<h2>The data")),
    "report-anomalies.png": ("tutorial-blocks.md", "log", ("<h2>Timeline", "<h2>Ones that")),
    "report-completion.png": ("tutorial-completion.md", "delays", ("<h1>", "<h2>Loadings")),
}
_CHROMIUM_FLAGS = "--headless --disable-background-networking --disable-gpu --no-first-run --window-size=1000,2400"


def take_screenshots(runner):
    for image_name, (page_name, result_name, section_prefixes) in _PICTURES.items():
        page = ROOT / "docs" / page_name
        runner.run_page(page)
        report_path = runner.get_directory(page) / result_name / "report.html"
        head, _, body = report_path.read_text().partition("<body>")
        title_section, *other_sections = body.lstrip().split("<h2>")
        all_sections = [title_section, *(f"<h2>{section}" for section in other_sections)]
        sections = [section for section in all_sections if section.startswith(section_prefixes)]
        assert len(sections) == len(section_prefixes), f"the report of {result_name} lacks one of {section_prefixes}"
        _render_html(f"{head}<body>{''.join(sections)}").save(ROOT / "docs" / image_name, optimize=True)


def _render_html(html):
    """Return a screenshot of `html`, cropped to its content and quantized to 128 colours to reduce the file size."""
    with tempfile.TemporaryDirectory() as directory:
        html_path = Path(directory, "page.html")
        html_path.write_text(html)
        flags = [*_CHROMIUM_FLAGS.split(), f"--user-data-dir={directory}/profile"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = ["chromium", *flags, f"--screenshot={directory}/page.png", html_path.as_uri()]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        image = Image.open(f"{directory}/page.png").convert("RGB")
    image = ImageOps.expand(image.crop(ImageOps.invert(image).getbbox()), 16, "white")
    return image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
