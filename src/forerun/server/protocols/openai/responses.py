"""`/v1/responses`."""

import itertools
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from forerun.frontend.chat import ChatJob
from forerun.frontend.reply import Block, Delta, End, Start
from forerun.server import limits
from forerun.server.answer import Writer
from forerun.server.chat import prepare_chat
from forerun.server.errors import ApiError, encode
from forerun.server.parts import image_bytes
from forerun.server.protocols.openai.responses_items import ITEMS, FoundTools, Item, Reference, messages_of
from forerun.server.protocols.openai.responses_request import ResponseRequest
from forerun.server.protocols.openai.responses_tools import (
    FREE_INPUT,
    SEARCH,
    AllowedReferences,
    ToolReference,
    callable_tools,
    qualified,
)
from forerun.server.protocols.openai.store import ResponseStore
from forerun.server.reply import Fields, Reply
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel
from forerun.server.tool_search import ToolSet

_ECHOED = {"instructions", "previous_response_id", "store", "max_output_tokens", "parallel_tool_calls", "metadata"}
_ECHOED |= {"tool_choice", "text", "reasoning", "truncation"}
# For each type of item: the start of its id, the name of its events, and the field that they fill.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


def prepare_response(served: ServedModel, request: ResponseRequest) -> "ResponseWriter":
    items = _conversation(store := ResponseStore(served.responses), request)
    given = [
        (tool.function(qualified(space, tool.name)), tool.defer_loading)
        for space, tool in callable_tools(request.tools)
    ]
    tools = ToolSet(given, any(tool.type == SEARCH and tool.execution == "client" for tool in request.tools))
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    form, scores = request.text.format, request.top_logprobs or "message.output_text.logprobs" in request.include
    params = request.params(
        {"type": "object"} if form.type == "json_object" else form.definition,
        max_tokens=request.max_output_tokens,
        logprobs=(request.top_logprobs or 0) if scores else None,
    )
    job = ChatJob(
        [*system, *messages_of(items, tools)],
        params,
        parallel=request.parallel_tool_calls,
        is_strict=form.strict or form.type != "json_schema",
        template_kwargs=request.chat_template_kwargs,
        reasoning_effort=request.reasoning.effort,
        truncates=request.truncation == "auto",
    )
    if isinstance(choice := request.tool_choice, ToolReference):
        job.calls, job.allowed, job.parallel = "required", [qualified(choice.namespace, choice.name)], False
    elif isinstance(choice, AllowedReferences):
        job.calls, job.allowed = choice.mode, [qualified(one.namespace, one.name) for one in choice.tools]
    else:
        job.calls = choice
    [reply] = prepare_chat(served, tools.give_to(job))
    return ResponseWriter(reply, served.name_for(request.model), request, store, items)


def _conversation(store: ResponseStore, request: ResponseRequest) -> list[Item]:
    """With what it refers to, which may be no more than a request could hold."""
    given = (
        ITEMS.validate_python([{"role": "user", "content": request.input}])
        if isinstance(request.input, str)
        else request.input
    )
    earlier = store.items_as_json(name) if (name := request.previous_response_id) else b"[]"
    counts = Counter(item.id for item in given if isinstance(item, Reference))
    found = dict(zip(counts, ITEMS.validate_python([*map(store.item, counts)]), strict=True))
    size = sum(count * len(encode(found[name].model_dump())) for name, count in counts.items())
    size, length = size + len(earlier), len(given) + len(stored := json.loads(earlier))
    before = ITEMS.validate_python(stored) if length <= limits.MAX_MESSAGES else []
    if (
        size - image_bytes(before) > limits.MAX_TEXT_BYTES
        or size > limits.MAX_BODY_BYTES
        or length > limits.MAX_MESSAGES
    ):
        message = f"the conversation has {length} items, and refers to {size} stored bytes"
        most = f"the limits are {limits.MAX_MESSAGES} and {limits.MAX_TEXT_BYTES}"
        most += f", or {limits.MAX_BODY_BYTES} with pictures"
        raise ApiError(f"{message}; {most}", param="input", code="context_length_exceeded")
    return [*before, *(found[item.id] if isinstance(item, Reference) else item for item in given)]


class ResponseWriter(Writer):
    def __init__(
        self, reply: Reply, model: str, request: ResponseRequest, store: ResponseStore, items: list[Item]
    ) -> None:
        super().__init__([reply.choice], request.stream)
        self._reply, self._store = reply, store if request.store else None
        self._items = _as_stored(items) if request.store else []
        self._key, self._numbers = secrets.token_hex(16), itertools.count()
        tools = [*request.tools, *(tool for item in items if isinstance(item, FoundTools) for tool in item.tools)]
        self._tools = {qualified(space, tool.name): (space, tool) for space, tool in callable_tools(tools)}
        self._output: list[Fields] = []
        self._logprobs: dict[int, list[Fields]] = {}  # of each block; the tokens of a pass go to its last
        self._head = request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": reply.seq.params.temperature,
            "top_p": reply.seq.params.top_p,
            "tools": [tool.model_dump(exclude_unset=True) for tool in request.tools],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def opening(self) -> list[Fields]:
        return [self._event("created", response=self._response("in_progress")), self._in_progress()]

    def heartbeat(self) -> bytes:
        return self.frame(self._in_progress())

    def write(self, update: Update) -> Iterator[Fields]:
        reply = self._reply
        events = reply.read(update)
        logprobs = reply.logprobs[reply.tokens - len(update.chunk.token_ids) :]
        if reply.blocks:
            self._logprobs.setdefault(reply.blocks[-1].index, []).extend(logprobs)
        for event in events:
            block, kind = event.block, self._type_of(event.block)
            _, name, field = _ITEMS[kind]
            place = {"output_index": block.index, "item_id": self._id_of(block)}
            place |= {} if block.kind == "call" else {"content_index": 0}
            scores = {"logprobs": logprobs if block is reply.blocks[-1] else []} if kind == "message" else {}
            if isinstance(event, Start):
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
                if block.kind != "call":
                    yield self._event("content_part.added", **place, part=self._part(block, ""))
            elif isinstance(event, Delta) and name and kind != "custom_tool_call":
                yield self._event(f"{name}.delta", **place, delta=event.text, **scores)
            elif isinstance(event, End):
                is_cut = block is reply.blocks[-1] and reply.finish_reason == "length"
                self._output.append(item := self._item(block, "incomplete" if is_cut else "completed"))
                if kind == "custom_tool_call":
                    yield self._event(f"{name}.delta", **place, delta=item[field])
                if name:
                    yield self._event(f"{name}.done", **place, **{field: item.get(field, block.text)}, **scores)
                if block.kind != "call":
                    yield self._event("content_part.done", **place, part=item["content"][0])
                yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> list[Fields]:
        response = self.whole()
        if self._store:
            self._store.add([*self._items, *_as_stored(ITEMS.validate_python(self._output))], response)
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Fields:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def whole(self) -> Fields:
        reply, seq = self._reply, self._reply.seq
        usage = {
            "input_tokens": seq.prompt_length,
            "input_tokens_details": {"cached_tokens": self.cached_tokens(), "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": seq.prompt_length + reply.tokens,
        }
        response = self._response("completed") | {"usage": usage, "stats": self.stats[0]}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | cut if reply.finish_reason == "length" else response

    def _in_progress(self) -> Fields:
        return self._event("in_progress", response=self._response("in_progress"))

    def _response(self, status: str) -> Fields:
        return self._head | {"status": status, "output": list(self._output)}

    def _event(self, name: str, /, **fields: Any) -> Fields:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _type_of(self, block: Block) -> str:
        if block.kind == "call":
            return _CALL_TYPES[self._tools[block.name][1].type]
        return "message" if block.kind == "content" else "reasoning"

    def _id_of(self, block: Block) -> str:
        return f"{_ITEMS[self._type_of(block)][0]}_{self._key}_{block.index}"

    def _item(self, block: Block, status: str) -> Fields:
        kind, is_new = self._type_of(block), status == "in_progress"
        item: Fields = {"type": kind, "id": self._id_of(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if is_new else [self._part(block, block.text)]
            return {**item, "role": "assistant"} if kind == "message" else {**item, "summary": []}
        if kind == "tool_search_call":
            arguments = {} if is_new else block.arguments or {}
            return item | {"call_id": block.call_id, "execution": "client", "arguments": arguments}
        namespace, tool = self._tools[block.name]
        text = block.text if kind == "function_call" else (block.arguments or {}).get(FREE_INPUT, "")
        item |= {"call_id": block.call_id, "name": tool.name, _ITEMS[kind][2]: "" if is_new else text}
        return item | {"namespace": namespace} if namespace else item

    def _part(self, block: Block, text: str) -> Fields:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = self._logprobs.get(block.index, []) if text else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _as_stored(items: Sequence[Item]) -> list[Fields]:
    return [item.model_dump(exclude_unset=True) for item in items]
