"""Tell CMake, as JSON, where torch is and what an engine built for it is called."""

import json
import runpy
from pathlib import Path

# The package is not installed yet, so its one dependency-free file is run by path.
engine_key = runpy.run_path(str(Path(__file__).parents[1] / "python" / "respool" / "_loader" / "key.py"))

try:
    torch = engine_key["supported_torch"]()
except engine_key["EngineUnavailable"] as error:
    print(json.dumps({"problem": str(error)}))
else:
    print(json.dumps({"problem": "", "root": str(torch.root), "platform_key": engine_key["platform_key"](torch)}))
