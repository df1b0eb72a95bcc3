"""One rank of one measurement: python -m tools.benchmarks.worker MODULE.FUNCTION JSON."""

import importlib
import json
import sys

from tools.benchmarks.workload import Workload, report

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    arguments = json.loads(sys.argv[2])
    measure = getattr(importlib.import_module(f"tools.benchmarks.{module}"), function)
    report(measure(Workload(**arguments.pop("workload")), **arguments))
