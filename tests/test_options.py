"""Options are declared once. `LLM` spells its own out for editors, so it is held to the declaration."""

import dataclasses
import inspect

import forerun
from forerun import LLM, SamplingParams
from forerun.frontend.args import EngineArgs
from forerun.server.protocols.openai.requests import CompletionRequest

from support import releases


def test_llm_takes_the_declared_arguments():
    declared = {field.name: field.default for field in dataclasses.fields(EngineArgs)}
    spelt = {name: one.default for name, one in inspect.signature(LLM).parameters.items()}
    assert spelt == declared | {"model": inspect.Parameter.empty}


def test_each_option_is_a_flag_and_each_sampling_option_a_field():
    sampling = {field.name for field in dataclasses.fields(SamplingParams)}
    names = sampling | {field.name.replace("_options", "_option") for field in dataclasses.fields(EngineArgs)}
    assert {f"generate --{name.replace('_', '-')}" for name in names} - releases.flags().keys() == {
        "generate --tool-call-format"
    }
    assert sampling <= CompletionRequest.model_fields.keys()


def test_what_users_receive_is_exported(plain):
    *_, chunk = plain.stream("a", SamplingParams(max_tokens=1))
    assert (type(chunk), type(chunk.completion.stats)) == (forerun.Chunk, forerun.Stats)
