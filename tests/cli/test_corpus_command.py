import json

FLAGS = ["--temperature", 3, "--seed", 1, "--max-tokens", 60, "--tree", "chain:7", "--json"]
FLAGS += [part for token in range(64, 90) for part in ("--logit-bias", f"{token}=100")]


def test_a_corpus_filled_from_a_log_and_a_predicted_file_both_draft(forerun, target, tmp_path):
    def generate(*flags):
        return json.loads(forerun("generate", "Hi", "--model", target, *FLAGS, *flags)[1])

    text, path = generate()["text"], tmp_path / "corpus"
    (tmp_path / "log.jsonl").write_text(json.dumps({"prompt": "Hi", "response": text}))
    (tmp_path / "old.txt").write_text(text)
    status, out, _ = forerun("corpus", path, tmp_path / "log.jsonl", "--model", target, "--json")
    assert (status, json.loads(out)) == (0, {"texts": 1, "tokens": 60})
    assert generate("--corpus", path)["stats"]["accepted_by_source"]["suffix"] > 40
    assert generate("--prediction-file", tmp_path / "old.txt")["stats"]["accepted_by_source"]["prediction"] > 40
    generate("--corpus", path, "--seed", 2)
    assert "2 texts of 120 tokens" in forerun("corpus", path, "--model", target)[1]


def test_one_bad_file_adds_nothing(forerun, target, tmp_path):
    (tmp_path / "good.txt").write_text("text")
    status, _, err = forerun(
        "corpus", tmp_path / "corpus", tmp_path / "good.txt", tmp_path / "gone.txt", "--model", target
    )
    assert (status, len(err.splitlines())) == (1, 1)
    assert not (tmp_path / "corpus").exists()


def test_a_benchmark_keeps_cold_and_warm_apart_and_never_writes_the_corpus(forerun, target, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("same\nsame\n")
    forerun("corpus", path := tmp_path / "corpus", prompts, "--model", target)
    before = path.read_bytes()

    def repeated_run(*flags):
        command = ["bench", "--model", target, "--drafter", "suffix", "--prompts", prompts, "--no-memory"]
        _, out, err = forerun(*command, *FLAGS, *flags)
        return json.loads(out)["index"], json.loads(out)["runs"][-1], err

    index, run, _ = repeated_run()
    assert (index, run["cached_tokens"]) == ("cold", 0)
    assert run["tokens_per_pass"] < 1.5
    index, run, err = repeated_run("--warm", "--corpus", path)
    assert index == "warm"
    assert run["cached_tokens"] > 0
    assert run["tokens_per_pass"] > 5
    assert "1 prompts are repeats" in err
    assert path.read_bytes() == before
