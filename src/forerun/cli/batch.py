"""`forerun batch`."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from forerun.cli.options import DRAFTER_HELP, ChatTemplate, ModelFlags, with_flag_groups
from forerun.cli.serve import ToolCallFormat, check_server_options
from forerun.utils.files import user_path
from forerun.utils.log import notice

_REPORT_SECONDS = 5
_FAILURES_SHOWN = 10


@with_flag_groups
def batch(
    *,
    requests: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    results: Annotated[Path, Argument(metavar="OUT.jsonl", help="Their results. If it exists, the run resumes.")],
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    chat_template: ChatTemplate = None,
    tool_call_format: ToolCallFormat = "auto",
) -> None:
    """Answer a file of requests."""
    check_server_options(tool_call_format)

    from forerun.llm import session_of
    from forerun.server.batch import MAX_QUEUE, Batch
    from forerun.server.runner import Runner
    from forerun.server.served_model import ServedModel

    settings = (
        model.model,
        model.revision,
        model.lora,
        model.quantize,
        model.max_model_len,
        chat_template,
        tool_call_format,
    )
    work = Batch(user_path(requests), user_path(results), repr(settings))
    total, reported = len(work.lines), time.monotonic()
    if work.results:
        notice(f"{len(work.results)} of {total} requests have their results already")

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            reported = time.monotonic()
            notice(f"{len(work.results)} of {total} requests are done")

    if len(work.results) < total:
        session = session_of(model.load(drafter, chat_template, logs_progress=True))
        served, runner = ServedModel(session, model.model, tool_call_format), Runner(session, MAX_QUEUE)
        try:
            work.run(served, runner, report)
        finally:
            runner.stop()
    failures = work.failures
    for failure in failures[:_FAILURES_SHOWN]:
        print(f"forerun: error: {requests}, line {failure['line']}: {failure['message']}", file=sys.stderr)
    notice(f"{total - len(failures)} of {total} requests succeeded; the results and errors are in {results}")
    if failures:
        raise Exit(1)
