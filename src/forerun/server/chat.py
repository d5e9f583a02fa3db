"""A chat job within the server's limits."""

from dataclasses import replace
from functools import partial
from typing import Any

from forerun.frontend.chat import ChatJob
from forerun.frontend.request import SharedWork
from forerun.sequence import Prompt
from forerun.server.errors import ApiError
from forerun.server.idle import expect
from forerun.server.next_turn import next_prompt
from forerun.server.reply import Reply
from forerun.server.served_model import ServedModel
from forerun.server.sizes import check_conversation

# Arguments of `apply_chat_template` that a request may not set. One of them would let it bring a template to run.
_RESERVED_ARGUMENTS = {
    *("self", "conversation", "messages", "tools", "chat_template", "tokenize", "tokenizer_kwargs", "kwargs"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def chat_prompt(served: ServedModel, job: ChatJob) -> Prompt:
    _check(job)
    return served.session.chats.prompt(job, served)


def prepare_chat(served: ServedModel, job: ChatJob) -> list[Reply]:
    _check(job)
    request = served.session.chats.request(job, SharedWork(), served)
    served.check_total([request.prompt.tokens], request.params)
    choices = served.session.choices([request])
    if job.may_go_on and len(choices) == 1:  # of several, nobody knows which the client will keep
        expect(choices[0], partial(next_prompt, served, job.messages, partial(_encode_next, served, job)))
    return [Reply(served, choice) for choice in choices]


def _check(job: ChatJob) -> None:
    if refused := sorted(job.template_kwargs.keys() & _RESERVED_ARGUMENTS):
        raise ApiError(f"chat_template_kwargs may not set {refused[0]}", param="chat_template_kwargs")
    check_conversation(job.messages, job.tools, job.template_kwargs)


def _encode_next(served: ServedModel, job: ChatJob, messages: list[dict[str, Any]]) -> Prompt:
    ending = ("continue_final_message", "add_generation_prompt")
    kwargs = {name: value for name, value in job.template_kwargs.items() if name not in ending}
    return chat_prompt(served, replace(job, messages=messages, template_kwargs=kwargs))
