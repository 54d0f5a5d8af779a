"""The HTML page in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest

from respool import _reports
from synthetic_traces import CudaTrace

CHROMIUM = shutil.which("chromium")
HOSTILE = "</script><img src=x onerror=\"document.title='broken'\">"

# Uses the page as a person would, and leaves what it saw in an element.
VISIT = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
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
document.body.replaceChildren(Object.assign(document.createElement("pre"), { textContent: JSON.stringify(seen) }));
</script>"""


@pytest.mark.browser
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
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
    page = _reports.render(_reports.read([trace.save(tmp_path / "trace.json")]), "html")
    assert not re.search(r"https?:|<link|<script src", page)
    (tmp_path / "page.html").write_text(page.replace("</body>", VISIT + "</body>"))

    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'chromium'}", (tmp_path / "page.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = re.search("<pre>(.*)</pre>", result.stdout)
    assert found, result.stderr
    seen = json.loads(html.unescape(found[1]))

    assert (seen["title"], seen["images"], seen["longest"], seen["modules"][-1]) == ("trace.json", 0, HOSTILE, HOSTILE)
    assert (len(seen["modules"]), seen["opened"]) == (52, 40)
    assert seen["zoomed"] and seen["back"]
    assert (seen["rows"], seen["found"], seen["first"]) == (600, 11, "Block_7.Layer_3")
    # The work to show it does not grow with the kernels.
    assert seen["elements"] < 3000 and seen["rectanglesPerPixel"] < 4
