"""A stage for Ray Data, whose rows are those of `ray.data.llm`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import pyarrow
import ray
import ray.data

from forerun.batch.pipeline import Pipeline, Started
from forerun.batch.prompts import RowSettings
from forerun.batch.worker import row_choices
from forerun.errors import ForerunError, OptionError, PromptError, check_integer, one_line
from forerun.outputs import Completion
from forerun.ray.fleet import Fleet
from forerun.sampling import SamplingParams

Row = dict[str, Any]

_ERROR = "__inference_error__"
_ADDED = pyarrow.schema(
    {
        "generated_text": pyarrow.string(),
        "generated_tokens": pyarrow.list_(pyarrow.int64()),
        "num_generated_tokens": pyarrow.int64(),
        "prompt_token_ids": pyarrow.list_(pyarrow.int64()),
        "num_input_tokens": pyarrow.int64(),
        "finish_reason": pyarrow.string(),
        _ERROR: pyarrow.string(),
    }
)
_REQUEST = "__forerun_request__"
_INPUTS = ("messages", "prompt", "sampling_params")
_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)} - {"n", "logprobs"}


class Processor:
    """Call it on a dataset. docs/scaling.md describes the rows."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        preprocess: Callable[[Row], Row] | None = None,
        postprocess: Callable[[Row], Row] | None = None,
        batch_size: int = 32,
        **engine_kwargs: Any,
    ) -> None:
        """`engine_kwargs` are the other arguments of `LLM`."""
        self._arguments, self._batch_size = (
            {"model": model, **engine_kwargs},
            check_integer("batch_size", batch_size, 1),
        )
        self._preprocess, self._postprocess = preprocess, postprocess

    def __call__(self, dataset: ray.data.Dataset) -> ray.data.Dataset:
        preprocess, postprocess = self._preprocess, self._postprocess

        def before(row: Row) -> Row:
            """The request is kept from Arrow, which would give every row's schema the keys of all the others."""
            made = preprocess(row) if preprocess else {}
            request = {name: value for name, value in (row | made).items() if name in _INPUTS}
            kept = {name: value for name, value in made.items() if name not in _INPUTS}
            return row | kept | {_REQUEST: ray.cloudpickle.dumps(request)}

        def after(row: Row) -> Row:
            assert postprocess
            return row if row[_ERROR] else postprocess(row) | {_ERROR: ""}

        answered = Fleet(self._arguments).map_batches(dataset.map(before), _Stage, self._batch_size)
        return answered.map(after) if postprocess else answered


class _Stage:
    def __init__(self, fleet: Fleet) -> None:
        self._session = fleet.load()
        self._pipeline = Pipeline(self._session)

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        requests = enumerate(map(ray.cloudpickle.loads, batch[_REQUEST].to_pylist()))
        replies = {
            number: reply for (number, _), reply in self._pipeline.run(requests, lambda pair: self._start(pair[1]))
        }
        rows = [{_ERROR: one_line(one)} if isinstance(one, Exception) else one for _, one in sorted(replies.items())]
        if unexpected := [
            one for one in replies.values() if isinstance(one, Exception) and not isinstance(one, ForerunError)
        ]:
            raise unexpected[0]
        added = pyarrow.Table.from_pylist(rows, _ADDED)
        batch = batch.drop_columns([name for name in batch.column_names if name in (_REQUEST, *_ADDED.names)])
        return pyarrow.table([*batch.columns, *added.columns], schema=pyarrow.schema([*batch.schema, *_ADDED]))

    def _start(self, request: Row) -> Started[Row]:
        request = _plain(request)
        given = request.get("sampling_params", {})
        if not isinstance(given, SamplingParams | dict):
            raise OptionError(f"sampling_params must be a dict, not {type(given).__name__}")
        if isinstance(given, dict) and (unknown := sorted(given.keys() - _PARAMS)):
            raise OptionError(f"sampling_params cannot have {unknown[0]}")
        params = SamplingParams(**given) if isinstance(given, dict) else given
        if params.n != 1 or params.logprobs is not None:
            raise OptionError("a row has one reply and no logprobs; leave out n and logprobs")
        if "messages" not in request and "prompt" not in request:
            raise PromptError("the row has neither messages nor a prompt")
        settings = RowSettings(params, raw="messages" not in request)
        prompt = request["prompt" if settings.raw else "messages"]
        return Started(row_choices(self._session, settings, prompt, opens_paths=True), _row_of)


def _plain(value: Any, depth: int = 3) -> Any:
    """From Arrow, a list may be an array, and a dict has None for the keys that only other rows have."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth and isinstance(value, dict):
        return {
            key: one if key == "json_schema" else _plain(one, depth - 1)
            for key, one in value.items()
            if one is not None
        }
    return [_plain(one, depth) for one in value] if isinstance(value, list) else value


def _row_of(completions: list[Completion]) -> Row:
    [done] = completions
    return {
        "generated_text": done.text,
        "generated_tokens": done.token_ids,
        "num_generated_tokens": len(done.token_ids),
        "prompt_token_ids": done.prompt_token_ids,
        "num_input_tokens": len(done.prompt_token_ids),
        "finish_reason": done.finish_reason,
        _ERROR: "",
    }
