"""mixr: run, verify, explain, time, tune or compile a file in one step."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mixr import records
from mixr.support.errors import escape_unprintable
from mixr.tools.cli import options, paths
from mixr.tools.command import command, write_output
from mixr.verification.outcomes import EXIT_STATUSES, find_worst


@command("mixr")
def main(arguments: list[str]) -> int:
    given = options.parse(arguments)

    def show(line: str) -> None:
        if not given.json and given.csv != "-":
            print(escape_unprintable(line), flush=True)

    with records.use_file(given.tuning):
        report, sections, outcome = _run_action(given, show)
    if given.html:
        from mixr.tools import report as page

        title = f"mixr {given.action} {' '.join(given.files)[:200]}"
        write_output(given.html, page.render_document(title, sections))
    if given.csv:
        from mixr.tools.cli.table import format_csv

        write_output(given.csv, format_csv(given.action, report))
    if given.json:
        print(json.dumps(_spell_non_finite(report), indent=2))
    return EXIT_STATUSES[outcome]


def _run_action(
    given: Namespace, show: Callable[[str], None]
) -> tuple[dict[str, Any], list[str], str]:
    """Return the report for --json, the sections of the page for --html, and the worst outcome."""
    from mixr.tools.cli import sources  # --help has no need of these.
    from mixr.tools.cli.actions import FileReport, state_outcome

    # Flags that cannot be used are refused before any work.
    tuning = {}
    if given.action == "verify":
        from mixr.tools.cli.verify import refuse_bad_flags

        refuse_bad_flags(given)
    elif given.action == "tune":
        from mixr.tools.cli.tune import open_tuning_file

        (kept := open_tuning_file()).check()
        tuning = {"tuning": str(kept.path)}
    takes_many = given.action in options.BATCH_ACTIONS
    files = paths.list_files(given.files) if takes_many or given.files[1:] else given.files
    paths.refuse_overwriting_inputs(given, [sources.split_line(file)[0] for file in files])
    found_sources = sources.list_sources(files, given.function, given.sweep)
    is_log = found_sources[0].module and found_sources[0].file == given.files[0]

    times_many = given.action == "perf" and (found_sources[1:] or found_sources[0].config)
    if times_many or (takes_many and (is_log or _is_batch(given))):
        from mixr.tools.cli import batch

        entries = batch.run_batch(given, found_sources, show)
        worst = find_worst(entry.verdict for entry in entries)
        listed = [entry.as_dict(given.action) for entry in entries]
        report = {**state_outcome(given.action, worst), **tuning, "files": listed}
        sections = [*batch.render_sections(entries, given.action)] if given.html else []
    else:
        source = sources.select_one(found_sources, given.action)
        own = {"file": source.file, "text": source.text}
        own["problem"] = source.config and source.config.flags
        (found := FileReport()).run_action(Namespace(**vars(given) | own), show)
        worst, sections = found.verdict, found.sections
        outcome = state_outcome(given.action, worst) if takes_many else {}
        report = {"file": given.files[0], **outcome, "functions": found.functions}
        report = {**outcome, **tuning, "files": [report]} if tuning else report
    if tuning and any(each["functions"] for each in report["files"]):
        show(f"the winners are in {tuning['tuning']}")
    return report, sections, worst


def _is_batch(given: Namespace) -> bool:
    """Return whether the work is split into jobs. One file's tuning is, if there are several cards."""
    from mixr.runtime.gpu import list_cards

    (first, *others), tunes = given.files, given.action == "tune"
    if others or os.path.isdir(first) or given.targets[1:] or given.scheduler:
        return True
    if not tunes:
        return given.timeout is not None
    return given.target != "cpu" and len(list_cards()) > 1


def _spell_non_finite(value: Any) -> Any:
    """Turn each NaN and infinity into a string, since JSON has none."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
