"""`forerun batch`."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from forerun.cli.options import DRAFTER_HELP, ModelFlags, ToolCallFormat, with_flag_groups
from forerun.errors import OptionError
from forerun.utils.files import STANDARD_OUTPUT, user_path
from forerun.utils.log import notice

_REPORT_SECONDS = 5
_FAILURES_SHOWN = 10


@with_flag_groups
def batch(
    *,
    requests: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    results: Annotated[
        Path, Argument(metavar="OUT.jsonl", help="Their results, or -. If the file exists, the run resumes.")
    ],
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    tool_call_format: ToolCallFormat = "auto",
) -> None:
    """Answer a file of requests."""

    from forerun.frontend.identity import model_identity
    from forerun.server.batch import MAX_QUEUE, answer_all
    from forerun.server.batch_files import open_results, read_requests
    from forerun.server.runner import Runner
    from forerun.server.served_model import ServedModel

    source, target = user_path(requests), STANDARD_OUTPUT if str(results) == "-" else user_path(results)
    if target.is_file() and source.exists() and target.samefile(source):
        raise OptionError(f"the results would replace the requests in {source}; name another file")
    # The ids of stored results follow from this tuple, so it cannot change.
    settings = (
        model.model,
        model.revision,
        model.lora,
        model.quantize,
        model.max_model_len,
        model.chat_template,
        tool_call_format,
    )
    lines = read_requests(source, repr(settings))
    total, reported = len(lines), time.monotonic()

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            reported = time.monotonic()
            notice(f"{len(output.results)} of {total} requests are done")

    with open_results(target, lines) as output:
        session = model.load(drafter, tool_call_format, logs_progress=True).session
        output.start(model_identity(session))
        if output.results:
            notice(f"{len(output.results)} of {total} requests have their results already")
        served, runner = ServedModel(session, model.model), Runner(session, MAX_QUEUE, full_stats=True)
        try:
            answer_all(lines, output, served, runner, report)
        finally:
            runner.stop()
    failures = [error for line in lines if (error := output.results[line.id]["error"])]
    for failure in failures[:_FAILURES_SHOWN]:
        print(f"forerun: error: {requests}, line {failure['line']}: {failure['message']}", file=sys.stderr)
    notice(f"{total - len(failures)} of {total} requests succeeded; the results and errors are in {results}")
    if failures:
        raise Exit(1)
