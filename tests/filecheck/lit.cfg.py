import os
import sys
from pathlib import Path

import lit.formats

here = Path(__file__).parent
config.name = "mixr"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parents[1] / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["MIXR_CACHE"] = ""
config.environment["PYTHONPATH"] = str(here.parents[1])
config.substitutions.append(("%examples", str(here.parents[1] / "examples")))
