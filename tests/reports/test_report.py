import html
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest
from support import editing, run_tiny, write_cohort

from medkdu.files import read_json
from medkdu.reports.findings import sentences

pytestmark = pytest.mark.figures

NAMES = ["<script>alert(1)</script>", "=1+1", r"$\frac{$ 東京"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A run whose sites have awkward names, and one of them only controls."""
    folder = tmp_path_factory.mktemp("odd")
    with editing(write_cohort(folder / "data", dict(zip(NAMES, [(6, 6), (6, 6), (8, 0)], strict=True)))) as table:
        table["simulated"] = "yes"
    run_tiny(folder / "data", folder / "run", prior__kind="pca")
    return folder / "run"


def test_the_page_gives_the_finding_then_every_part(finished):
    page, results = (finished / "report.html").read_text(), read_json(finished / "results.json")
    first = results["scores"][0]
    assert f"AUC of {first['value']:.3f} (95% interval {first['ci95'][0]:.3f} to" in sentences(results)[0]
    parts = [html.escape(sentences(results)[0]), "<h2>Contents", ">Cohort</h2>", "7 control, 5 patient"]
    parts += [
        ">Training</h2>",
        "Within-site AUC",
        "ROC and precision-recall",
        "Predicted against true",
        ">Warnings</h2>",
    ]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert "are simulated" not in page
    assert page.index("What went wrong") < page.index("<h2>Contents")
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert all(link.startswith("data:image/svg+xml") or f'id="{link.removeprefix("#")}"' in page for link in links)


def test_users_text_stays_text(odd):
    page = (odd / "report.html").read_text()
    assert "<script" not in page
    assert all(html.escape(name) in page for name in NAMES)
    assert set(pd.read_csv(odd / "predictions.csv")["site"]) == {NAMES[0], "'=1+1", NAMES[2]}


def test_simulated_data_and_unscored_sites_are_declared(odd):
    page = (odd / "report.html").read_text()
    assert "These data are simulated" in page
    assert "On 2 simulated held-out sites" in page
    assert f"does not vary there: {NAMES[2]}" in page
    assert all("Simulated data" in figure.read_text() for figure in odd.glob("figures/*.svg"))
    assert all("simulated" in table.read_text() for table in (*odd.glob("tables/*"), odd / "methods.md"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_shows_every_figure_and_nothing_overflows(odd, tmp_path):
    # The page itself allows no script, so it is measured from a frame around it.
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{(odd / "report.html").as_uri()}" width="420" onload="const page = this.contentDocument;'
        "document.title = [page.images.length, [...page.images].filter(image => image.naturalWidth > 0).length,"
        ' page.documentElement.scrollWidth <= 420].join()"></iframe>'
    )
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-quic"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.run(
        ["chromium", *flags, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    figures = len(list(odd.glob("figures/*.svg")))
    assert f"<title>{figures},{figures},true</title>" in shown.stdout, shown.stderr
