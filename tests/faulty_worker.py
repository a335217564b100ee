"""A tuning worker that does to some candidates what a broken compiler would. FAULTS says which."""

import json
import os
import time
from pathlib import Path

from mixr import Error
from mixr.support.workers import serve
from mixr.tuning import worker

FAULTS = json.loads(os.environ["FAULTS"])


def answer(job, **request):
    note = Path(request["path"] + ".config")
    if job == "build":
        note.write_text(request["config"])
    fault = FAULTS.get(note.read_text())
    if (job, fault) == ("build", "refuses"):
        raise Error("no code for this")
    if (job, fault) in (("build", "aborts"), ("measure", "crashes")):
        os.abort()
    if (job, fault) == ("measure", "hangs"):
        time.sleep(1000)
    if (job, fault) == ("build", "is wrong"):
        piece = Path(request["folder"], "kernel.mlir").read_text().replace("addf", "subf")
        worker.compile_candidate(
            piece, worker.targets.get_target(request["target"]), request["config"]
        ).save(request["path"])
        return {}
    reply = worker.answer(job, **request)
    if "seconds" in reply:  # Times that make the winner certain.
        reply["seconds"] = 1e-6 if fault == "wins" else 1e-3
    return reply


serve(answer, Error)
