"""This process verifies or tunes one file of many: `python -m mixr.tools.cli.job_worker`."""

import io
import os
from argparse import Namespace
from contextlib import redirect_stderr

from mixr import plugins, targets
from mixr.support.errors import Error, GpuFault, OutOfMemory
from mixr.support.workers import Message, serve
from mixr.tools.cli.actions import FileReport
from mixr.tools.command import as_error
from mixr.transforms.pipelines import load_plugin


def answer(options: Message, reads: Message, writes: str | None, tuning: str) -> Message:
    os.environ["MIXR_TUNING"] = tuning
    (file,) = reads["file"] or [options["file"]]
    given = Namespace(**options | reads | {"file": file, "reduce": writes})
    given.cores = targets.choose_thread_count()
    lines: list[str] = []
    report, reply = FileReport(), {}
    with redirect_stderr(notes := io.StringIO()):
        try:
            with plugins.unload_on_exit(), plugins.report_errors():
                plugins.refuse_other_versions(given.packages)
                for path in given.load:
                    load_plugin(path)
                report.run_action(given, lines.append)
        except Exception as caught:
            error = as_error(caught)
            out_of_memory = isinstance(error, OutOfMemory)
            must_restart = (
                out_of_memory or isinstance(caught, GpuFault) or not isinstance(caught, Error)
            )
            reply = {
                "refusal": [error.message, error.location],
                "out_of_memory": out_of_memory,
                "must_restart": must_restart,
            }
    return reply | vars(report) | {"lines": lines, "notes": notes.getvalue().splitlines()}


if __name__ == "__main__":
    serve(answer)
