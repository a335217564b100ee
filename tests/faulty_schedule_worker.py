"""A worker of `time_schedules.py` whose compiler breaks some candidates. FAULTS says which."""

import json
import os
import time

import schedule_worker

from mixr import Error
from mixr.support.workers import serve
from mixr.tuning.tunable_kernels import compile_candidate

FAULTS = json.loads(os.environ["FAULTS"])


def compile_with_faults(text, target, config):
    if FAULTS.get(config) == "hangs":
        time.sleep(1000)
    is_wrong = FAULTS.get(config) == "is wrong"
    return compile_candidate(text.replace("addf", "subf") if is_wrong else text, target, config)


schedule_worker.compile_candidate = compile_with_faults
serve(schedule_worker.time_problem, Error)
