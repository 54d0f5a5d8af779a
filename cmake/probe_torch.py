"""Tell CMake, as JSON, where torch is and what an engine built for it is called.

With a folder as its argument it describes the torch package there, which need not be one that this Python can import.
"""

import json
import runpy
import sys
from pathlib import Path

# The package is not installed yet, so its one dependency-free file is run by path.
key = runpy.run_path(str(Path(__file__).parents[1] / "python" / "respool" / "_loader" / "key.py"))

try:
    torch = key["unpacked_torch"](Path(sys.argv[1])) if sys.argv[1:] else key["supported_torch"]()
except key["EngineUnavailable"] as error:
    print(json.dumps({"problem": str(error)}))
else:
    print(json.dumps({"problem": "", "root": str(torch.root), "platform_key": key["platform_key"](torch)}))
