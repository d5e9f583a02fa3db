"""A tool round trip by each popular client, with its default settings: round_trips.py URL MODEL [CLIENT...].

It runs in the clients' own environment. Each must call the tool, and then put its result in the answer.
"""

import json
import os
import sys
import time
import traceback

URL, MODEL, *CHOSEN = sys.argv[1:]
os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": "unused", "OLLAMA_HOST": URL}
os.environ |= {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": "unused", "NO_PROXY": "127.0.0.1"}
# Or these two would reach for their makers' servers.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

QUESTION = "What is the temperature in Paris now? Use the tool."
ASKED = [{"role": "user", "content": QUESTION}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Gives the temperature in a city.", "parameters": SCHEMA}
MOST_CALLS = 5
cities = []


def get_temperature(city: str) -> str:
    """Gives the temperature in a city.

    Args:
        city: The city's name.
    """
    cities.append(city)
    assert len(cities) <= MOST_CALLS, "the model never stops calling"
    return f"The temperature in {city} is 17 degrees Celsius."


def chat_completions(create):
    messages, tools = list(ASKED), [{"type": "function", "function": FUNCTION}]
    while (message := create(messages=messages, tools=tools).choices[0].message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def by_openai_chat():
    import openai

    return chat_completions(lambda **fields: openai.OpenAI().chat.completions.create(model=MODEL, **fields))


def by_openai_responses():
    import openai

    responses, tools = openai.OpenAI().responses, [{"type": "function", **FUNCTION}]
    response = responses.create(model=MODEL, input=QUESTION, tools=tools)
    while calls := {
        item.call_id: json.loads(item.arguments) for item in response.output if item.type == "function_call"
    }:
        results = [
            {"type": "function_call_output", "call_id": id_, "output": get_temperature(**one)}
            for id_, one in calls.items()
        ]
        response = responses.create(model=MODEL, input=results, tools=tools, previous_response_id=response.id)
    return response.output_text


def by_anthropic():
    import anthropic

    tools = [anthropic.beta_tool(get_temperature)]
    runner = anthropic.Anthropic().beta.messages.tool_runner(model=MODEL, max_tokens=1024, messages=ASKED, tools=tools)
    return runner.until_done().content[0].text


def by_ollama():
    import ollama

    messages = list(ASKED)
    while (message := ollama.chat(MODEL, messages, tools=[get_temperature]).message).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = get_temperature(**call.function.arguments)
            messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
    return message.content


def by_pydantic_ai():
    from pydantic_ai import Agent

    return Agent(f"openai:{MODEL}", tools=[get_temperature]).run_sync(QUESTION).output


def by_openai_agents():
    from agents import Agent, Runner, function_tool

    return Runner.run_sync(
        Agent("Assistant", model=MODEL, tools=[function_tool(get_temperature)]), QUESTION
    ).final_output


def by_langchain():
    from langchain.agents import create_agent

    return create_agent(f"openai:{MODEL}", [get_temperature]).invoke({"messages": ASKED})["messages"][-1].text


def by_litellm():
    import litellm

    return chat_completions(lambda **fields: litellm.completion(f"openai/{MODEL}", **fields))


def works(name, client):
    """The model samples, so now and then it leaves the result out, or keeps calling. An error gets no second try."""
    for attempt in (1, 2, 3):
        cities.clear()
        began = time.monotonic()
        try:
            answer = client() or ""
        except Exception:
            if len(cities) <= MOST_CALLS:
                traceback.print_exc()
                break
            answer = ""
        print(
            f"{name}, try {attempt}, {time.monotonic() - began:.0f} s: asked for {cities}, {answer!r:.100}", flush=True
        )
        if any("Paris" in city for city in cities) and "17" in answer:
            return True
    return False


clients = {name.removeprefix("by_"): one for name, one in globals().items() if name.startswith("by_")}
failed = [name for name in CHOSEN or clients if not works(name, clients[name])]
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
