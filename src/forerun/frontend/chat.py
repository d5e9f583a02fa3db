"""The one way from a conversation to a request, for the library and for every protocol of the server."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from forerun.errors import ToolError, one_line
from forerun.frontend.checked_images import CheckedImages
from forerun.frontend.defaults import ModelDefaults
from forerun.frontend.request import (
    Request,
    RequestOptions,
    SharedWork,
    answer_rule,
    format_after,
    without_unasked_thought,
)
from forerun.loader import Checkpoint
from forerun.loader.tokenizer.chat_template import tool_schema
from forerun.replies.arguments import Arguments, arguments_of
from forerun.replies.dialect import call_form_of, reasoning_form_of, takes_several_calls
from forerun.replies.effort import apply_effort
from forerun.replies.forms import CALL_FORMS, CallForm
from forerun.replies.history import for_template
from forerun.replies.reply_format import Calls
from forerun.sampling import SamplingParams
from forerun.sequence import Prompt
from forerun.structured.checks import check_schema
from forerun.structured.sandbox import Sandbox
from forerun.text import encode_chat, render_conversation
from forerun.text.image_parts import MARKER, ImageParts
from forerun.text.image_tokens import count_tokens, why_blind
from forerun.text.probes import ChatTemplate
from forerun.text.truncation import truncated
from forerun.utils.log import notice_once

_FUNCTION_KEYS = {"type", "name", "description", "parameters", "input_schema", "strict", "return"}
_REASONING_VARIABLES = {"enable_thinking", "thinking", "reasoning_effort"}


class Function(NamedTuple):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    given: dict[str, Any] | None = None  # what the template gets, if not OpenAI's description of the above

    @staticmethod
    def of(tool: object) -> "Function":
        """From OpenAI's description, its `function` alone, or a documented Python function."""
        try:
            given = tool_schema(tool)
        except ImportError:
            raise
        except Exception as error:  # transformers has errors of its own for a function that is not documented
            raise ToolError(f"a tool cannot be used: {one_line(error)}") from error
        own = given.get("function", given)
        if not (isinstance(own, Mapping) and isinstance(own.get("name"), str)):
            raise ToolError(f"each tool needs a name, and this has none: {given!r:.100}")
        parameters = own.get("parameters") or own.get("input_schema")
        if not parameters and (others := own.keys() - _FUNCTION_KEYS):  # a template may have a key of its own for them
            notice_once(f"the tool {own['name']} has {min(map(str, others))} and no parameters, so any are allowed")
            parameters = {"type": "object"}
        return Function(own["name"], own.get("description"), parameters, own.get("strict"), given)

    def for_template(self) -> dict[str, Any]:
        described = {name: value for name, value in self._asdict().items() if value is not None}
        return self.given or {"type": "function", "function": described}


@dataclass
class ChatJob:
    messages: Any  # as chat templates take them. Rendering checks them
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
    truncates: bool = False  # its oldest turns are dropped, if it does not fit in the context
    may_go_on: bool = True  # with these messages and the reply, in the client's next request
    # The caller gets the reply's whole text, as the library's does. So calls in an unknown form can be left in that
    # text, and a reply to a schema alone has a thought only if one is asked for.
    gets_text: bool = False
    opens_paths: bool = False  # a picture may be a file of this machine


def call_message(call_id: str | None, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Limits(Protocol):
    """Each raises if a prompt is too long, before the next step spends time on it."""

    def check_length(self, text: str) -> object: ...

    def check_fit(self, prompts: Sequence[list[int]]) -> None: ...


class CallSupport(NamedTuple):
    """How a model calls tools."""

    form: CallForm
    takes_several: bool
    end_token: int | None  # that follows its calls, if that is not the end of its turn


class ChatPreparer:
    def __init__(
        self,
        model: Checkpoint,
        defaults: ModelDefaults,
        tool_call_format: str,
        max_length: int,
        no_images: str | None = None,
    ) -> None:
        """`no_images` says why pictures are refused, if the model itself could see them."""
        self._model, self._defaults, self._format_name = model, defaults, tool_call_format
        self._max_length, self._no_images, self._sound_images = max_length, no_images, CheckedImages()

    @cached_property
    def no_images(self) -> str | None:
        return self._no_images or why_blind(self._model)

    def call_support(self) -> CallSupport | None:
        """Under the chat template as it now is. None if that shows no known form."""
        model = self._model

        def find() -> CallSupport | None:
            if (form := call_form_of(model, self._format_name)) is None:
                return None
            return CallSupport(form, takes_several_calls(model), model.tokenizer.get_added_vocab().get(form.end_token))

        found: CallSupport | None = ChatTemplate(model).remembered(("calls", self._format_name), find)
        return found

    def prompt(self, job: ChatJob, limits: Limits | None = None) -> Prompt:
        model, support, messages = self._model, self._support_for(job), job.messages
        kwargs, _ = self._thinking(job)
        may_think = kwargs.get("enable_thinking") is not False
        tools = [tool.for_template() for tool in job.tools if tool.name not in job.deferred]
        parts = ImageParts(lambda: self.no_images, job.opens_paths)

        def image_tokens(text: str) -> int:
            return sum(count_tokens(model, parts.images[digest]) for digest in MARKER.findall(text))

        def encode(messages: Any) -> Prompt:
            written = for_template(model, messages, support.form if support else None, may_think)
            chat = render_conversation(model, written, kwargs, tools)
            if limits:
                limits.check_length(chat.text)
            return encode_chat(model, chat, job.context, parts.images)

        def fitted(messages: list[Any]) -> Prompt:
            if not job.truncates:
                return encode(messages)
            sizes = self._max_length, job.params.max_tokens
            prompt, dropped = truncated(model.tokenizer, image_tokens, messages, str(tools), *sizes, encode)
            own = max(dropped - len(self._defaults.examples), 0)  # those are the first to go
            return replace(prompt, chat=prompt.chat and prompt.chat._replace(dropped=own))

        if not (messages and isinstance(messages, list | tuple) and all(isinstance(one, Mapping) for one in messages)):
            return encode(messages)  # which says what is wrong
        messages = parts.extracted(messages, job.truncates)
        prompt = fitted(messages := self._defaults.conversation(messages, is_whole=not job.context))
        # Files are decoded last, and only for a prompt that fits.
        shown = [one.image for one in prompt.images if len(prompt.tokens) < self._max_length]
        if damaged := self._sound_images.damaged_among(shown, job.params.cache_salt):
            return fitted([parts.without(damaged, message) for message in messages])
        return prompt

    def request(self, job: ChatJob, shared: SharedWork, limits: Limits | None = None) -> Request:
        """The jobs that share work differ only in their messages and their parameters."""
        model, given = self._model, job.params
        schemas = shared.once("schemas", lambda: _callable_schemas(job))
        prompt, sandbox = self.prompt(job, limits), Sandbox(given.cache_salt)
        if limits:
            limits.check_fit([prompt.tokens])
        reply_format, support = format_after(model, prompt), self._support_for(job) if job.tools else None
        reply_format.answer = shared.once(("rule", id(given)), lambda: answer_rule(given, sandbox, job.is_strict))
        if support:
            reply_format.form, reply_format.parallel = support.form, job.parallel and support.takes_several
            reply_format.calls = job.calls if schemas else "none"
            reply_format.functions = shared.once("functions", lambda: self._functions(job, schemas, support, sandbox))
        elif job.tools:
            _check_can_do_without_form(job)
        _, budget = self._thinking(job)
        if (
            job.calls == "required"
            and given.max_tokens
            and given.max_tokens < self._max_length
            and reply_format.thought
        ):
            half = given.max_tokens // 2  # or the thought could leave no room for the call
            budget = half if budget is None or budget < 0 else min(budget, half)
        params = shared.once(("params", id(given), budget), lambda: _completed(given, budget, support))
        request = Request(prompt, params, reply_format, RequestOptions(job.is_strict, job.shows_special))
        return without_unasked_thought(model, request) if job.gets_text and not reply_format.functions else request

    def _thinking(self, job: ChatJob) -> tuple[Mapping[str, Any], int | None]:
        """The template's variables, and the budget. A job that says anything about reasoning gets neither default."""
        has_own = job.reasoning_effort or job.params.thinking_token_budget is not None
        if has_own or job.template_kwargs.keys() & _REASONING_VARIABLES or not reasoning_form_of(self._model):
            return apply_effort(self._model, job.reasoning_effort, job.template_kwargs)
        kwargs, budget = apply_effort(self._model, self._defaults.reasoning_effort, job.template_kwargs)
        return kwargs, budget if (own := self._defaults.thinking_token_budget) is None else own

    def _support_for(self, job: ChatJob) -> CallSupport | None:
        """Finding it takes probes, which a chat with no tools is spared. A template that a job brings is not probed."""
        asked, own = job.template_kwargs.get("chat_template"), self._model.tokenizer.chat_template
        if asked and self._format_name == "auto" and not (isinstance(own, Mapping) and asked in own):
            return None
        messages = job.messages if isinstance(job.messages, list | tuple) else ()
        calls = (one.get("tool_calls") or one.get("role") == "tool" for one in messages if isinstance(one, Mapping))
        return self.call_support() if job.tools or any(calls) else None

    def _functions(
        self, job: ChatJob, schemas: dict[str, Any], support: CallSupport, sandbox: Sandbox
    ) -> dict[str, Arguments]:
        notation, vocabulary = support.form.arguments, self._defaults.vocabulary
        return {
            tool.name: arguments_of(tool.name, schemas[tool.name], bool(tool.strict), sandbox, notation, vocabulary)
            for tool in job.tools
            if tool.name in schemas
        }


def _callable_schemas(job: ChatJob) -> dict[str, Any]:
    """The parameters of each tool that the reply may call."""
    schemas = {}
    for tool in job.tools:
        if tool.name in schemas:
            raise ToolError(f"two tools have the name {tool.name}")
        schemas[tool.name] = schema = check_schema(f"the parameters of the tool {tool.name}", tool.parameters or {})
        if schema.get("type", "object") != "object":
            raise ToolError(f"the parameters of the tool {tool.name} must describe an object")
    if unknown := [name for name in job.allowed or () if name not in schemas]:
        raise ToolError(f"tool_choice names {unknown[0]}, which is not among the tools", "tool_choice")
    if job.allowed is not None:
        schemas = {name: schemas[name] for name in job.allowed}
    if job.calls == "required" and not schemas:
        raise ToolError("tool_choice asks for a call, and there are no tools", "tool_choice")
    return schemas


def _check_can_do_without_form(job: ChatJob) -> None:
    problem = "the chat template shows no known form of function call"
    form, template = (
        ("tool_call_format", "chat_template") if job.gets_text else ("--tool-call-format", "--chat-template")
    )
    remedy = f"set {form} to one of {', '.join(CALL_FORMS)}, or give a {template} that writes one"
    if not (job.gets_text and job.calls == "auto" and job.parallel):
        raise ToolError(f"{problem}; {remedy}")
    notice_once(f"{problem}, so calls are not enforced and stay in the text; {remedy}")


def _completed(params: SamplingParams, budget: int | None, support: CallSupport | None) -> SamplingParams:
    """A budget that the parameters have themselves stands."""
    if budget is not None and params.thinking_token_budget is None:
        params = replace(params, thinking_token_budget=budget)
    if support and support.end_token is not None:
        params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), support.end_token])
    return params
