"""The HTML page in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest

from respool._reports.report import read, render
from tests.support.synthetic_traces import CudaTrace

CHROMIUM = shutil.which("chromium")
HOSTILE = "</script><img src=x onerror=\"document.title='broken'\">"

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

BEFORE = """
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
"""
AFTER = """
document.body.replaceChildren(Object.assign(document.createElement("pre"), { textContent: JSON.stringify(seen) }));
"""

# Uses the page as a person would.
VISIT = """
const column = (index) => all("#rows tr").map((row) => row.cells[index].textContent);
const search = (text) => { one("#search").value = text; one("#search").dispatchEvent(new Event("input")); };
const seen = { title: document.title, images: all("img").length, elements: all("*").length, longest: column(1)[0] };

seen.modules = all(".module > span").map((name) => name.textContent);
all(".module").find((row) => row.title == "Block_7").click();
seen.opened = all(".module").length - seen.modules.length;

const canvas = one("#timeline");
let rectangles = 0;
const fillRect = CanvasRenderingContext2D.prototype.fillRect;
CanvasRenderingContext2D.prototype.fillRect = function (...box) { rectangles++; fillRect.apply(this, box); };
const whole = [one("#range").textContent, canvas.toDataURL()];
canvas.dispatchEvent(new KeyboardEvent("keydown", { key: "+" }));
seen.rectanglesPerPixel = rectangles / canvas.clientWidth;
seen.zoomed = whole[0] != one("#range").textContent && whole[1] != canvas.toDataURL();
canvas.dispatchEvent(new MouseEvent("dblclick"));
seen.back = whole[0] == one("#range").textContent;

one("#more").click();
seen.rows = column(1).length;
search("block_7.layer_3 GEMM");
seen.found = column(1).length;
all("th").find((header) => header.textContent == "module").click();
seen.first = column(1)[0];
"""


def visit(page, script, folder):
    """What the script has left in `seen`."""
    (folder / "page.html").write_text(page.replace("</body>", f"<script>{BEFORE}{script}{AFTER}</script></body>"))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [CHROMIUM, *flags, f"--user-data-dir={folder / 'chromium'}", (folder / "page.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = re.search("<pre>(.*)</pre>", result.stdout)
    assert found, result.stderr
    return json.loads(html.unescape(found[1]))


def test_the_page_with_100_000_kernels(tmp_path):
    trace = CudaTrace()
    for block in range(50):
        with trace.module(f"Block_{block}"):
            for layer in range(40):
                with trace.module(f"Layer_{layer}"):
                    launch = trace.call("cudaGraphLaunch")
                    for _ in range(50):
                        trace.kernel("gemm", 1 + layer / 10, launch)
    with trace.module(HOSTILE):
        trace.kernel(HOSTILE, 9000)
    page = render(read([trace.save(tmp_path / "trace.json")]), "html")
    assert not re.search(r"https?:|<link|<script src", page)
    seen = visit(page, VISIT, tmp_path)

    assert (seen["title"], seen["images"], seen["longest"], seen["modules"][-1]) == ("trace.json", 0, HOSTILE, HOSTILE)
    assert (len(seen["modules"]), seen["opened"]) == (52, 40)
    assert seen["zoomed"] and seen["back"]
    assert (seen["rows"], seen["found"], seen["first"]) == (600, 11, "Block_7.Layer_3")
    # The work to show it does not grow with the kernels.
    assert seen["elements"] < 3000 and seen["rectanglesPerPixel"] < 4


def test_the_page_of_merged_ranks_names_the_slowest(tmp_path):
    files = []
    for rank, times in enumerate([{"head": 100, HOSTILE: 400, "tiny": 1}, {"head": 300, HOSTILE: 200, "tiny": 2}]):
        trace = CudaTrace()
        for name, time in times.items():
            with trace.module(name):
                trace.kernel("gemm", time)
        saved = json.loads(render(read([trace.save(tmp_path / "trace.json")]), "json"))
        for section in saved["sections"].values():
            section["rank"] = rank
        files.append(tmp_path / f"rank{rank}.json")
        files[-1].write_text(json.dumps(saved))
    script = 'const seen = all("#ranks tr").map((row) => [...row.cells].map((cell) => cell.textContent));'
    assert visit(render(read(files), "html"), script, tmp_path) == [
        ["module", "slowest rank", "device", "fastest rank", "device"],
        ["(model)", "1", "502.0 µs", "0", "501.0 µs"],
        ["head", "1", "300.0 µs", "0", "100.0 µs"],
        [HOSTILE, "0", "400.0 µs", "1", "200.0 µs"],
    ]
