"""Races servers on a photo, and prints each one's speed over the first's.

Each run starts its server anew, asks about the photo, and then asks something else about it in a new chat. All times
are the client's. Forerun's first includes loading the vision tower, which llama-server does as it starts.
"""

import argparse
import base64
from pathlib import Path

from chat_servers import Program, Reply, Server, ServerError, program_of
from ratios import spread

from forerun import system

QUESTIONS = (
    "Describe this picture in detail.",
    "Write a short story that this picture could illustrate.",
    "Describe the background, and then the foreground.",
    "Write a caption for someone who cannot see this, with every detail.",
    "What do the light and the colours tell you? Explain.",
)


def run_once(program: Program, number: int, options: argparse.Namespace) -> list[Reply]:
    url = f"data:image/jpeg;base64,{base64.b64encode(options.image.read_bytes()).decode()}"
    with_tower = program._replace(command=[*program.command, *(["--mmproj", options.mmproj] if options.mmproj else [])])
    replies = []
    with Server(with_tower, options.model, options.context, options.threads) as server:
        for at in (number, number + 1):
            parts = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": QUESTIONS[at % len(QUESTIONS)]},
            ]
            replies.append(server.ask([{"role": "user", "content": parts}], options.max_tokens))
    first, second = replies
    print(
        f"{program.label}: {first.prompt_tokens} tokens, first token after {first.first_seconds:.2f} s and then "
        f"{second.first_seconds:.2f} s, replies of {first.tokens} and {second.tokens}\n  {first.text[:100]!r}",
        flush=True,
    )
    return replies


def seconds_a_token(replies: list[Reply]) -> float:
    return sum(one.later_seconds for one in replies) / max(sum(one.tokens - 1 for one in replies), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="+", help="as for long_context.py")
    parser.add_argument("--model", required=True, help="what all contenders run; a peer needs a GGUF file")
    parser.add_argument("--mmproj", help="the file with its vision tower")
    parser.add_argument("--image", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=128, help="with 1, decoding is not timed")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    options = parser.parse_args()
    programs = list(map(program_of, options.contenders))
    print(f"{system.processor()}, {options.threads} threads", flush=True)
    try:
        rounds = [
            {one.label: run_once(one, number, options) for one in programs[:: -1 if number % 2 else 1]}
            for number in range(options.rounds)
        ]
    except ServerError as error:
        raise SystemExit(str(error)) from None
    first = programs[0].label
    for label in (one.label for one in programs):
        own, theirs = ([one[name] for one in rounds] for name in (label, first))
        pairs = list(zip(own, theirs, strict=True))
        print(f"\n{label}, and its speed over that of {first}:")
        ratios = [other[0].first_seconds / one[0].first_seconds for one, other in pairs]
        print(f"  first token: {spread([one[0].first_seconds for one in own])} s; {spread(ratios)}")
        shares = [100 * second.first_seconds / one.first_seconds for one, second in own]
        print(f"  the second question's first token: {spread(shares)} % of that time")
        if options.max_tokens > 1:
            ratios = [seconds_a_token(other) / seconds_a_token(one) for one, other in pairs]
            print(f"  decoding: {spread([1 / seconds_a_token(one) for one in own])} tokens a second; {spread(ratios)}")


if __name__ == "__main__":
    main()
