"""One rank of one measurement: python -m tools.benchmarks.worker MODULE.FUNCTION JSON RESULT."""

import importlib
import json
import sys
from pathlib import Path

from tools.benchmarks.workload import Workload

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    arguments = json.loads(sys.argv[2])
    measure = getattr(importlib.import_module(f"tools.benchmarks.{module}"), function)
    result = measure(Workload(**arguments.pop("workload")), **arguments)
    Path(sys.argv[3]).write_text(json.dumps(result))
