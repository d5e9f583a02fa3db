"""`forerun batch`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from forerun.cli.options import (
    DRAFTER_HELP,
    ModelFlags,
    ReasoningEffort,
    SamplingFlags,
    System,
    ToolCallFormat,
    refuse_chat_flags,
    with_flag_groups,
)
from forerun.errors import OptionError
from forerun.utils.files import STANDARD_OUTPUT, is_stream, read_text, user_path
from forerun.utils.imports import require
from forerun.utils.log import notice


@with_flag_groups
def batch(
    *,
    requests: Annotated[
        str,
        Argument(metavar="IN", help="Prompts in a .txt, .csv, .tsv, .jsonl or .parquet, or OpenAI's batch requests."),
    ],
    results: Annotated[str, Argument(metavar="OUT", help="Their results, or -. An unfinished run resumes.")],
    model: ModelFlags,
    column: Annotated[str | None, Option(help="The column with the prompts.")] = None,
    template: Annotated[str | None, Option(help="The prompt, with {COLUMN} for a row's cells, or its file.")] = None,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompts as they are, with no chat template.")] = False,
    encoding: Annotated[str | None, Option(help="Of IN, if it is not Unicode, such as cp1252.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster: auto, or HOST:PORT.")] = None,
    sampling: SamplingFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    tool_call_format: ToolCallFormat = "auto",
) -> None:
    """Answer a table of prompts, or a file of requests."""
    from forerun.batch import input_file
    from forerun.batch.job import TableFlags, job_of, run
    from forerun.batch.outputs import open_output
    from forerun.batch.prompts import RowSettings, placeholders
    from forerun.batch.worker import Answerer, Worker

    if column is not None and template is not None:
        raise OptionError("give --column or --template, not both")
    if raw:
        refuse_chat_flags(model, system, reasoning_effort)
    if template is not None and not placeholders(template) and user_path(template).is_file():
        template = read_text(user_path(template)).removesuffix("\n")
    if template is not None and not placeholders(template):
        raise OptionError("--template has no {COLUMN}, and names no file that has one")
    flags = TableFlags(column, template, RowSettings(sampling.params(), system, reasoning_effort, raw))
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
    source_name, target_name = map(input_file.without_secrets, (requests, results))
    if ray is not None:
        require("--ray", "ray", "pyarrow", extra="ray")
        from forerun.ray import cluster, storage
    elif remote := [name for name in (source_name, target_name) if "://" in name]:
        raise OptionError(f"{remote[0]} is no file of this machine; copy it here, or give --ray")
    target = STANDARD_OUTPUT if results == "-" else user_path(results)
    if requests == results != "-" or (
        target.is_file() and user_path(requests).exists() and target.samefile(user_path(requests))
    ):
        raise OptionError(f"the results would replace the requests in {source_name}; name another file")

    with ExitStack() as stack:
        file = stack.enter_context((storage if "://" in requests else input_file).opened(requests, encoding))
        job = job_of(file, flags, repr(settings), None if is_stream(target) else Path(target_name).suffix.lower())
        output = stack.enter_context(
            storage.open_remote_output(results, job)
            if "://" in results
            else open_output(target, results, job.source, job.make_writer)
        )
        answerer: Answerer
        if ray is None:
            llm = stack.enter_context(model.load(drafter, tool_call_format, logs_progress=True))
            answerer = Worker(llm.session, model.model, job.rows)
        else:
            arguments = model.arguments() | {"drafter": drafter, "tool_call_format": tool_call_format}
            answerer = stack.enter_context(cluster.connected(ray, arguments, job.rows))
        total, failed, failures = run(job.source, output, answerer)
    for number, message in failures:
        print(f"forerun: error: {source_name}, line {number}: {message}", file=sys.stderr)
    notice(f"{total - failed} of {total} requests succeeded; the results and errors are in {target_name}")
    if failed:
        raise Exit(1)
