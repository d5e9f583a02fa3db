"""A chat request in no protocol's shape, and how it becomes replies."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from forerun.frontend.request import RequestOptions, answer_rule, format_after
from forerun.replies.arguments import arguments_of
from forerun.replies.effort import apply_effort, with_budget
from forerun.replies.forms import CALL_FORMS
from forerun.replies.history import for_template
from forerun.replies.reply_format import Calls, ReplyFormat
from forerun.sampling import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.idle import expect
from forerun.server.next_turn import next_prompt
from forerun.server.reply import Reply
from forerun.server.served_model import ServedModel
from forerun.server.sizes import check_conversation, check_tools
from forerun.structured.checks import check_schema
from forerun.structured.sandbox import Sandbox
from forerun.text.conversations import render_conversation
from forerun.text.prompts import ChatPrompt, encode_rendered

# Arguments of `apply_chat_template` that a request may not set. One of them would let it bring a template to run.
_RESERVED_ARGUMENTS = {
    *("self", "conversation", "messages", "tools", "chat_template", "tokenize", "tokenizer_kwargs", "kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


class Function(NamedTuple):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, Any]:
        return {"type": "function", "function": {name: one for name, one in self._asdict().items() if one is not None}}


@dataclass
class ChatJob:
    messages: list[dict[str, Any]]  # as chat templates take them
    params: SamplingParams
    tools: Sequence[Function] = ()
    calls: Calls = "auto"
    allowed: Collection[str] | None = None  # the names of the tools that it may call, if not all
    deferred: Collection[str] = ()  # the names of those that a message defines, and the template does not
    parallel: bool = True
    is_strict: bool = True  # about the answer's schema
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    shows_special: bool = False
    context: Sequence[int] = ()  # tokens that come before the conversation
    may_go_on: bool = True  # with these messages and the reply, in the client's next request


def call_message(call_id: str | None, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def encode_chat(served: ServedModel, job: ChatJob) -> ChatPrompt:
    if refused := sorted(job.template_kwargs.keys() & _RESERVED_ARGUMENTS):
        raise ApiError(f"chat_template_kwargs may not set {refused[0]}", param="chat_template_kwargs")
    check_conversation(job.messages, job.tools, job.template_kwargs)
    model = served.checkpoint
    kwargs, _ = apply_effort(model, job.reasoning_effort, job.template_kwargs)
    messages = for_template(model, job.messages, served.call_form, may_think=kwargs.get("enable_thinking") is not False)
    tools = [tool.for_template() for tool in job.tools if tool.name not in job.deferred]
    rendered = render_conversation(model, messages, kwargs, tools)
    served.check_length(rendered.text)
    return encode_rendered(model, rendered, job.context)


def prepare_chat(served: ServedModel, job: ChatJob) -> list[Reply]:
    check_tools(job.tools)
    schemas = {}
    for tool in job.tools:
        if tool.name in schemas:
            raise ApiError(f"two tools have the name {tool.name}", param="tools")
        schemas[tool.name] = schema = check_schema(f"the parameters of the tool {tool.name}", tool.parameters or {})
        if schema.get("type", "object") != "object":
            raise ApiError(f"the parameters of the tool {tool.name} must describe an object", param="tools")
    if unknown := [name for name in job.allowed or () if name not in schemas]:
        raise ApiError(f"tool_choice names {unknown[0]}, which is not among the tools", param="tool_choice")
    if job.allowed is not None:
        schemas = {name: schemas[name] for name in job.allowed}
    if job.calls == "required" and not schemas:
        raise ApiError("tool_choice asks for a call, and there are no tools", param="tool_choice")

    prompt, sandbox = encode_chat(served, job), Sandbox(job.params.cache_salt)
    served.check_fit([prompt])  # before any grammar is made for it
    reply_format = format_after(served.checkpoint, prompt)
    _, budget = apply_effort(served.checkpoint, job.reasoning_effort, job.template_kwargs)
    if job.calls == "required" and job.params.max_tokens and reply_format.thought:
        half = job.params.max_tokens // 2  # or the thought could leave no room for the call
        budget = half if budget is None or budget < 0 else min(budget, half)
    params = with_budget(job.params, budget)
    reply_format.answer = answer_rule(params, sandbox, job.is_strict)
    if job.tools:
        _allow_calls(served, job, schemas, sandbox, reply_format)
        if (end := served.end_of_calls) is not None:
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), end])
    choices = served.choices([prompt], params, RequestOptions(reply_format, shows_special=job.shows_special))
    if job.may_go_on and len(choices) == 1:  # of several, nobody knows which the client will keep
        expect(
            choices[0],
            functools.partial(next_prompt, served, job.messages, functools.partial(_encode_next, served, job)),
        )
    return [Reply(served, choice) for choice in choices]


def _encode_next(served: ServedModel, job: ChatJob, messages: list[dict[str, Any]]) -> ChatPrompt:
    ending = ("continue_final_message", "add_generation_prompt")
    kwargs = {name: value for name, value in job.template_kwargs.items() if name not in ending}
    return encode_chat(served, replace(job, messages=messages, template_kwargs=kwargs))


def _allow_calls(
    served: ServedModel, job: ChatJob, schemas: dict[str, Any], sandbox: Sandbox, reply_format: ReplyFormat
) -> None:
    if (form := served.call_form) is None:
        remedy = f"set --tool-call-format to one of {', '.join(CALL_FORMS)}, or give a --chat-template that writes one"
        raise ApiError(f"the chat template shows no known form of function call; {remedy}", param="tools")
    reply_format.form, reply_format.parallel = form, job.parallel and served.takes_several_calls
    reply_format.calls = job.calls if schemas else "none"
    reply_format.functions = {
        name: arguments_of(name, schemas[name], bool(strict), sandbox, form.arguments, served.vocabulary)
        for name, _, _, strict in job.tools
        if name in schemas
    }
