"""Measures `forerun batch`: its memory and pace on a long file, extraction beside a peer, and two Ray nodes."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chat_servers import Server, program_of
from ratios import spread

from forerun import system

sys.path.append(str(Path(__file__).parent.parent / "tests"))

_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_WATCHED = """
import atexit
from forerun import cli, system
atexit.register(lambda: print(system.peak_memory()))
cli.main()
"""
# The preamble and the parts of the messages are model-written.
PREAMBLE = """You read messages that customers send to an online shop, and fill in one record for each. Answer in JSON.
product: the name of the product, as the customer wrote it.
quantity: how many they ordered, as a number.
city: the city to which the order was sent.
problem: damaged if it arrived broken or stopped working, late if it has not come in time, wrong if they got something \
else, and none if they are content.
wants_refund: true only if they ask for their money back, and false if they want a replacement, an answer or nothing.
Use only what the message says. Do not explain your answer, and do not add other fields."""
SCHEMA = {
    "type": "object",
    "properties": {
        "product": {"type": "string", "maxLength": 40},
        "quantity": {"type": "integer"},
        "city": {"type": "string", "maxLength": 30},
        "problem": {"enum": ["damaged", "late", "wrong", "none"]},
        "wants_refund": {"type": "boolean"},
    },
    "required": ["product", "quantity", "city", "problem", "wants_refund"],
    "additionalProperties": False,
}
_ORDERS = (
    "I ordered {count} {product} to my flat in {city}.",
    "Last week you sent {count} {product} to our office in {city}.",
    "This is about the {product}, {count} of them, for an address in {city}.",
    "Hello from {city}. My order was for {count} {product}.",
)
_PRODUCTS = ("steel kettles", "desk lamps", "wool blankets", "bicycle pumps", "garden chairs", "coffee grinders")
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Leeds", "Denver", "Porto Alegre", "Tallinn", "Perth", "Lyon", "Pune")
_EVENTS = (
    "The box was crushed and one is cracked.",
    "Nothing has come, and it has been three weeks.",
    "What arrived is another model altogether.",
    "They came early and look very good.",
)
_WISHES = ("Please give me my money back.", "Could you send new ones?", "Let me know what happens next.", "Thanks.")


def messages(count: int) -> list[str]:
    pick = random.Random(0).choice
    orders = (
        pick(_ORDERS).format(count=pick(range(2, 40)), product=pick(_PRODUCTS), city=pick(_CITIES))
        for _ in range(count)
    )
    return [f"{order} {pick(_EVENTS)} {pick(_WISHES)}" for order in orders]


def run_batch(source: Path, model: str, *flags: object) -> tuple[float, int, Path]:
    """The seconds of the whole command, its peak memory, and its results."""
    (out := source.with_name("out.jsonl")).unlink(missing_ok=True)
    command, began = [sys.executable, "-c", _WATCHED, "batch", source, out, "-m", model, *flags], time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return time.perf_counter() - began, int(done.stdout.split()[-1]), out


def scale(folder: Path, options: argparse.Namespace) -> None:
    """The first count stands for the model and the start, which are taken off the others."""
    from support import tiny

    model, source = options.model or tiny.save(folder / "model", num_hidden_layers=1), folder / "in.jsonl"
    base = None
    for number, count in enumerate([1, 1, *options.counts]):
        with source.open("w") as file:
            for n in range(count):
                body = {"prompt": f"Item {n}:", "max_tokens": 2}
                print(json.dumps({"custom_id": f"r{n}", "url": "/v1/completions", "body": body}), file=file)
        seconds, peak, _ = run_batch(source, model, "--threads", 1)
        if number < 2:  # the first run measures the costs
            base = seconds, peak
        else:
            each = (seconds - base[0]) / count
            print(f"{count} requests: {each * 1e3:.3f} ms each, and {(peak - base[1]) / 1e6:.0f} MB more", flush=True)


def extraction_flags(folder: Path, count: int) -> tuple[Path, list[object]]:
    (source := folder / "in.txt").write_text("\n".join(messages(count)))
    return source, ["--system", PREAMBLE, "--json-schema", json.dumps(SCHEMA), "--temperature", 0, "--max-tokens", 128]


def ask_peer(name: str, options: argparse.Namespace) -> tuple[float, list[str]]:
    """With a client for each of its slots. Its start is not timed."""
    program = program_of(name)
    slots = int(program.command[program.command.index("--parallel") + 1])
    with Server(program, options.model, 512 * slots, options.threads) as server, ThreadPoolExecutor(slots) as pool:

        def ask(text: str) -> str:
            chat = [{"role": "system", "content": PREAMBLE}, {"role": "user", "content": text}]
            form = {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}}
            body = json.dumps({"messages": chat, "response_format": form, "temperature": 0, "max_tokens": 128})
            headers = {"Content-Type": "application/json"}
            with _LOOPBACK.open(
                urllib.request.Request(f"{server._address}/v1/chat/completions", body.encode(), headers)
            ) as reply:
                return json.load(reply)["choices"][0]["message"]["content"]

        began = time.perf_counter()
        answers = list(pool.map(ask, messages(options.count)))
        return time.perf_counter() - began, answers


def extraction(folder: Path, options: argparse.Namespace) -> None:
    """Our time is the whole command's, with its start."""
    source, flags = extraction_flags(folder, options.count)
    times: dict[str, list[float]] = {name: [] for name in ("forerun", *options.peers)}
    for number in range(options.rounds):
        for name in list(times)[:: -1 if number % 2 else 1]:
            if name == "forerun":
                seconds, _, out = run_batch(source, options.model, *flags, "--threads", options.threads)
                answers = [json.loads(line)["answer"] for line in out.read_text().splitlines()]
            else:
                seconds, answers = ask_peer(name, options)
            times[name].append(seconds)
            size = sum(map(len, answers)) / len(answers)
            print(f"{name}: {seconds:.1f} s, {size:.0f} characters a reply, such as {answers[0]!r}", flush=True)
    for name in options.peers:
        ratios = [theirs / ours for ours, theirs in zip(times["forerun"], times[name], strict=True)]
        print(f"over {name}: {spread(ratios)}")


def nodes(folder: Path, options: argparse.Namespace) -> None:
    """Each time is the whole command's. Run it with only loopback."""
    from support.cluster import cluster_of, keep_ray_at_home

    keep_ray_at_home()
    source, flags = extraction_flags(folder, options.count)
    times, results = {1: [], 2: []}, set()
    for number in range(options.rounds):
        for count in (1, 2)[:: -1 if number % 2 else 1]:
            with cluster_of(count) as cluster:
                seconds, _, out = run_batch(source, options.model, *flags, "--ray", cluster.address)
            times[count].append(seconds)
            results.add(out.read_bytes())
            print(f"{count} nodes: {seconds:.1f} s", flush=True)
    ratios = [one / two for one, two in zip(times[1], times[2], strict=True)]
    print(f"two over one: {spread(ratios)}; the results are {'identical' if len(results) == 1 else 'DIFFERENT'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["scale", "extraction", "nodes"])
    parser.add_argument("peers", nargs="*", help='such as "ik=PATH/llama-server -rtr --parallel 8"')
    parser.add_argument("--model", help="for scale, a tiny random one by default")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help="for scale")
    parser.add_argument("--count", type=int, default=200, help="of extractions")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=system.usable_cores())
    options = parser.parse_intermixed_args()
    if options.measure != "scale" and not options.model:
        parser.error("give --model")
    with tempfile.TemporaryDirectory() as folder:
        {"scale": scale, "extraction": extraction, "nodes": nodes}[options.measure](Path(folder), options)


if __name__ == "__main__":
    main()
