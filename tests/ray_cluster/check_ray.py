"""Forerun on a Ray cluster of two nodes. `make test-ray` runs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.batch.input_file import opened
from forerun.batch.job import TableFlags, job_of
from forerun.batch.prompts import RowSettings

from support import tiny
from support.cluster import add_node, cluster_of, keep_ray_at_home
from support.servers import wait_until

HOME = keep_ray_at_home()

import ray  # noqa: E402
from ray import serve  # noqa: E402

from forerun.ray import Processor  # noqa: E402
from forerun.ray.fleet import Fleet, Node  # noqa: E402
from forerun.ray.storage import open_remote_output  # noqa: E402

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def cluster():
    with cluster_of(2) as cluster:
        ray.init(cluster.address)
        yield cluster
        ray.shutdown()
    shutil.rmtree(HOME, ignore_errors=True)


def command(source, out, target, *flags):
    return list(map(str, [sys.executable, "-m", "forerun", "batch", source, out, "-m", target, *flags]))


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_the_stage_takes_and_gives_the_rows_of_ray_data_llm(cluster, target, plain):
    def request(row):
        if row["id"] == 1:
            return {"prompt": "once", "sampling_params": {"max_tokens": 5}}
        own = {2: {"json_schema": SCHEMA}, 3: {"temprature": 1}}.get(row["id"], {"temperature": 0.9, "seed": 1})
        return {"messages": [{"role": "user", "content": f"{row['id']}?"}], "sampling_params": own | {"max_tokens": 30}}

    processor = Processor(target, preprocess=request, postprocess=lambda row: row | {"seen": True}, batch_size=8)
    rows = sorted(processor(ray.data.range(40)).take_all(), key=lambda row: row["id"])
    assert "temprature" in rows.pop(3)["__inference_error__"]
    assert len(rows) == 39
    for row in rows:
        params = SamplingParams(**(asked := request(row))["sampling_params"])
        [done] = plain.generate("once", params) if row["id"] == 1 else plain.chat(asked["messages"], params)
        assert (row["generated_text"], list(row["generated_tokens"])) == (done.text, done.token_ids)
        assert (row["num_input_tokens"], row["__inference_error__"], row["seen"]) == (
            len(done.prompt_token_ids),
            "",
            True,
        )


def test_the_manuals_example(cluster, target, capsys):
    [code] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/scaling.md").read_text(), re.DOTALL)
    exec(code.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", target), {})
    assert capsys.readouterr().out.count("'answer': ") == 4


def test_nodes_that_differ_are_refused_before_the_start(cluster, target, sibling, tmp_path):
    """The two nodes share a disk and a processor, so each is told to find something else."""
    first = min(node.node_id for node in cluster.worker_nodes)

    def on_one(change):
        return lambda session: ray.get_runtime_context().get_node_id() == first and change(session)

    def other_model(session):
        session.checkpoint.tokenizer.chat_template = "{{ messages[0].content }}"

    def other_processor(session):
        session.target.backend.name = "cpu:other"

    with pytest.raises(ForerunError, match="the model differs between nodes, in its chat template"):
        Fleet({"model": target}, on_one(other_model))
    with pytest.raises(ForerunError, match=r"whose bits differ; set device=cpu:\w+$"):
        Fleet({"model": target}, on_one(other_processor))
    with pytest.raises(ForerunError, match=r"^on the node 127\.0\.0\.1, there is no folder"):
        Fleet({"model": str(tmp_path / "gone")})
    own, other = (Node.of(LLM(one, "none").session) for one in (target, sibling))
    assert "in its weights" in own.difference(other)
    assert "same version" in own.difference(own._replace(logprobs=other.logprobs))
    assert "max_model_len=9" in own.difference(own._replace(max_length=9))


def test_a_table_in_other_storage_resumes_after_the_driver_is_killed(cluster, target, tmp_path):
    (source := tmp_path / "in.csv").write_text("n,text\n" + "".join(f"{n},row {n}\n" for n in range(600)))
    flags = "--temperature", 0.9, "--seed", 3, "--max-tokens", 60, "--ignore-eos"
    subprocess.run(command(source, tmp_path / "alone.csv", target, *flags), check=True)
    on_ray = command(source.as_uri(), (tmp_path / "ray.csv").as_uri(), target, *flags, "--ray", cluster.address)
    with subprocess.Popen(on_ray) as driver:
        wait_until(lambda: list(tmp_path.glob("ray.csv.unfinished/*.jsonl")) or driver.poll() is not None, 120)
        driver.kill()
    assert driver.returncode == -signal.SIGKILL
    again = subprocess.run(on_ray, check=True, stderr=subprocess.PIPE, text=True, timeout=200)
    print(again.stderr)
    assert "of 600 requests have their results already" in again.stderr
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "alone.csv").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone.csv", "in.csv", "ray.csv"]


def test_a_table_in_other_storage_that_was_edited_is_left_alone(tmp_path):
    (tmp_path / "in.txt").write_text("a")
    with opened(str(tmp_path / "in.txt"), None) as file:
        job = job_of(file, TableFlags(None, None, RowSettings(SamplingParams())), "", ".csv")

        def fail_once():
            with open_remote_output((tmp_path / "out.csv").as_uri(), job) as output:
                output.start({})
                output.add(0, next(job.source.lines()).failed("server_error", "No luck"))
                output.finish()

        fail_once(), fail_once()
        assert "No luck" in (tmp_path / "out.csv").read_text()
        os.utime(tmp_path / "out.csv", (2**33, 2**33))
        with pytest.raises(ForerunError, match="was saved after the last run"):
            fail_once()


def test_a_conversation_returns_to_its_replica(cluster, target, plain):
    arguments = f"model={target}", "aliases=tiny", "full_stats=true", "api_key=1234"
    start = Path(sys.executable).with_name("serve"), "run", "--non-blocking", "forerun.ray:build_app", *arguments
    subprocess.run(start, check=True, env=os.environ | {"RAY_ADDRESS": cluster.address})
    try:
        client = httpx.Client(base_url="http://127.0.0.1:8000", headers={"x-api-key": "1234"}, timeout=60)

        def ask(path, **body):
            return client.post(path, json={"model": "tiny"} | body).raise_for_status().json()

        for number in range(12):
            chat = [{"role": "user", "content": f"{number} " * 60}]
            first = ask("/v1/chat/completions", messages=chat, max_tokens=8)
            assert first["choices"][0]["message"]["content"] == plain.chat(chat, SamplingParams(max_tokens=8))[0].text
            chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
            usage = ask("/v1/chat/completions", messages=chat, max_tokens=1)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] - 1
            stored = ask("/v1/responses", input=f"{number}", max_output_tokens=16)
            assert ask("/v1/responses", input="More", previous_response_id=stored["id"], max_output_tokens=16)["output"]
        metrics = {client.get("/metrics", headers={"x-session-id": str(n)}).text for n in range(20)}
        counts = {
            line for text in metrics for line in text.splitlines() if line.startswith("forerun_prompt_tokens_total")
        }
        assert len(counts) == 2
        assert all(float(line.split()[1]) > 0 for line in counts)
        body = {"prompt": "a", "max_tokens": 5, "stream": True}
        assert client.post("/v1/completions", json=body).text.endswith("data: [DONE]\n\n")
        assert client.post("/v1/completions", json=body, headers={"x-api-key": "wrong"}).status_code == 401
        assert (
            client.post("/v1/completions", content=b"{", headers={"content-type": "application/json"}).status_code
            == 400
        )
    finally:
        serve.shutdown()


def test_a_job_survives_the_loss_of_a_node_with_the_bits_of_one_process(cluster, tmp_path):
    target = tiny.save(tmp_path / "model")
    body = {"max_tokens": 60, "temperature": 0.9, "logprobs": 2, "ignore_eos": True}
    lines = [
        {"custom_id": n, "url": "/v1/completions", "body": body | {"prompt": f"{n}", "seed": n}} for n in range(600)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    subprocess.run(command(source, alone := tmp_path / "alone.jsonl", target), check=True)
    with subprocess.Popen(command(source, out := tmp_path / "ray.jsonl", target, "--ray", cluster.address)) as driver:
        try:
            wait_until(lambda: count_lines(out) >= 150 or driver.poll() is not None, 120)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            assert count_lines(out) < 500
            assert driver.wait(200) == 0
        finally:
            driver.kill()
    add_node(cluster)

    def bits(path):
        results = map(json.loads, path.read_text().splitlines())
        return [(one["id"], one["custom_id"], one["response"]["body"]["choices"]) for one in results]

    assert len(bits(out)) == 600
    assert bits(out) == bits(alone)
