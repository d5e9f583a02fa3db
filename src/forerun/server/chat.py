"""`/v1/chat/completions`: from a request to choices."""

from typing import Any

from forerun.frontend.request import RequestOptions, answer_rule
from forerun.server.answer import PreparedRequest
from forerun.server.chat_writer import ChatWriter
from forerun.server.errors import ApiError
from forerun.server.protocol import ChatRequest, NamedTool
from forerun.server.replies.arguments import arguments_rule
from forerun.server.replies.dialect import thinking_after
from forerun.server.replies.reply_format import ReplyFormat, lark_of
from forerun.server.served_model import ServedModel
from forerun.structured.checks import check_schema
from forerun.structured.sandbox import Sandbox
from forerun.text.conversations import render_conversation
from forerun.text.prompts import encode_rendered
from forerun.text.templates import template_source

# Arguments of `apply_chat_template` that a request may not set. One of them would let it bring a template to run.
_RESERVED_ARGUMENTS = {
    *("self", "conversation", "messages", "tools", "chat_template", "tokenize", "tokenizer_kwargs", "kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def prepare_chat(served: ServedModel, request: ChatRequest) -> PreparedRequest:
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    lengths = {request.max_completion_tokens, request.max_tokens} - {None}
    if len(lengths) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    params = served.params(request, max_tokens=next(iter(lengths), None), logprobs=logprobs)

    tools = [{"type": "function", **tool.model_dump(exclude_unset=True)} for tool in request.tools]
    sandbox = Sandbox(params.cache_salt)
    reply_format = ReplyFormat(
        answer=answer_rule(params, sandbox, request.is_strict), functions=_functions(request, sandbox)
    )
    chat = render_conversation(served.checkpoint, _messages(served, request), _template_kwargs(served, request), tools)
    text = served.check_length(chat.text)
    prompt = encode_rendered(served.checkpoint, chat)
    continues = request.chat_template_kwargs.get("continue_final_message") and request.messages[-1].content
    reply_format.thinking = thinking_after(text, str(continues) if continues else None) if served.thinks else "done"
    _allow_calls(served, request, reply_format)

    lark = lark_of(reply_format, served.vocabulary) if reply_format.needs_grammar else None
    choices = served.choices([prompt], params, RequestOptions(lark, _hidden_tokens(served, reply_format.markers)))
    shows_drafts = bool(request.stream_options and request.stream_options.include_drafts)
    return PreparedRequest(
        [ChatWriter(served, choice, reply_format, shows_drafts) for choice in choices],
        choices_per_prompt=request.n,
        id_prefix="chatcmpl",
        whole_object="chat.completion",
        event_object="chat.completion.chunk",
    )


def _hidden_tokens(served: ServedModel, markers: list[str]) -> frozenset[int] | None:
    if not markers:
        return None
    added = served.checkpoint.tokenizer.added_tokens_decoder
    return frozenset(id_ for id_, token in added.items() if token.special and token.content not in markers)


def _functions(request: ChatRequest, sandbox: Sandbox) -> dict[str, str]:
    functions = {}
    for number, function in enumerate(tool.function for tool in request.tools):
        param = f"tools.{number}.function.parameters"
        schema = check_schema(param, function.parameters or {})
        if schema.get("type", "object") != "object":
            raise ApiError(f"{param} must describe an object", param=param)
        if function.name in functions:
            raise ApiError(f"two tools have the name {function.name}", param="tools")
        functions[function.name] = arguments_rule(function.name, schema, function.strict, sandbox)
    return functions


def _allow_calls(served: ServedModel, request: ChatRequest, reply_format: ReplyFormat) -> None:
    choice = request.tool_choice
    if not request.tools:
        if choice not in ("none", "auto"):
            raise ApiError("tool_choice asks for a call, and there are no tools", param="tool_choice")
        return
    if served.call_form is None:
        remedy = "set --tool-call-format to hermes or llama3, or give a --chat-template that writes one of them"
        raise ApiError(f"the chat template shows no known form of function call; {remedy}", param="tools")
    reply_format.form, reply_format.parallel = (
        served.call_form,
        request.parallel_tool_calls and served.takes_several_calls,
    )
    if not isinstance(choice, NamedTool):
        reply_format.calls = choice
    elif (name := choice.function.name) in reply_format.functions:
        reply_format.functions, reply_format.calls, reply_format.parallel = (
            {name: reply_format.functions[name]},
            "required",
            False,
        )
    else:
        raise ApiError(f"tool_choice names {name}, which is not among the tools", param="tool_choice")


def _messages(served: ServedModel, request: ChatRequest) -> list[dict[str, Any]]:
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    if (form := served.call_form) and "tool_calls" not in template_source(served.checkpoint):
        # SmolLM3's template, for one, expects earlier calls within the content.
        for message in messages:
            if calls := [form.write(**call["function"]) for call in message.pop("tool_calls", [])]:
                content = message.get("content") or []
                parts = [{"text": content}] if isinstance(content, str) else content
                message["content"] = [*parts, {"text": form.separator.join(calls)}]
    return messages


def _template_kwargs(served: ServedModel, request: ChatRequest) -> dict[str, Any]:
    kwargs, source = dict(request.chat_template_kwargs), template_source(served.checkpoint)
    if refused := sorted(kwargs.keys() & _RESERVED_ARGUMENTS):
        raise ApiError(f"chat_template_kwargs may not set {refused[0]}", param="chat_template_kwargs")
    if effort := request.reasoning_effort:
        if "reasoning_effort" in source:
            kwargs["reasoning_effort"] = effort
        elif effort == "none" and ("enable_thinking" in source or not served.thinks):
            kwargs["enable_thinking"] = False
        else:
            raise ApiError(f"this chat template cannot honour reasoning_effort {effort!r}", param="reasoning_effort")
    return kwargs
