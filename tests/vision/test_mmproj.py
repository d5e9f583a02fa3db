"""Finding the mmproj file that goes with a GGUF model. `make test-llama-cpp` has the real converter's files."""

import shutil

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.loader.vision.tensor_names import tower_tensors

from support import gguf_files, heads, hub, stores, tiny, vision
from support.systems import HOME
from support.vision import asking, picture

CHAT, PARAMS = asking(picture(), "Why?"), SamplingParams(max_tokens=6, logprobs=0, temperature=0, repetition_penalty=1)
KEYS = {"image_size": 32, "patch_size": 4, "block_count": 2, "attention.head_count": 2, "projection_dim": 78}
KEYS |= {"projector.scale_factor": 4, "preproc_image_size": 80, "attention.layer_norm_epsilon": 1e-6}


@pytest.fixture(autouse=True)
def empty_stores(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))


def model_file(path, words=None):
    words, (_, tensors) = words or vision.tokenizer("idefics3"), heads.load(vision.saved("idefics3"))
    text = tiny.model(vocab_size=len(words))
    for name, own in text.state_dict().items():
        own[:] = tensors[name.replace("model.", "model.text_model.")][: len(own)]
    path.parent.mkdir(parents=True, exist_ok=True)
    tokens = words.convert_ids_to_tokens(range(len(words)))
    keys = {"general.name": "Tiny", "tokenizer.ggml.tokens": tokens}
    keys["tokenizer.ggml.token_type"] = [3 if id_ in words.added_tokens_decoder else 1 for id_ in range(len(words))]
    gguf_files.save(path, tiny.save(path.parent / "original", text, words=words), keys=keys)
    shutil.rmtree(path.parent / "original")
    return path


def mmproj_file(path, name="Tiny", edit=lambda tensors: tensors, **keys):
    _, stored = heads.load(vision.saved("idefics3"))
    tensors = {ours: stored[theirs].float().numpy() for ours, theirs in tower_tensors(stored).items()}
    own = {"general.architecture": "clip", "general.name": name, "clip.projector_type": "idefics3"}
    return gguf_files.write(path, gguf_files.with_prefix("clip.vision", KEYS | keys) | own, edit(tensors))


def assert_sees(model, **options):
    [ours] = LLM(model, **options).chat(CHAT, PARAMS)
    [theirs] = LLM(vision.saved("idefics3"), quantize="none").chat(CHAT, PARAMS)  # as its files are in F32
    assert (ours.prompt_token_ids, ours.token_ids) == (theirs.prompt_token_ids, theirs.token_ids)
    assert ours.token_logprobs == theirs.token_logprobs


def spoilt(tensors):
    return tensors | {"mm.model.fc.weight": -tensors["mm.model.fc.weight"]}


def test_the_file_beside_the_model_is_found_among_those_of_others(tmp_path):
    model = model_file(tmp_path / "tiny-F32.gguf")
    with pytest.raises(ForerunError, match="without an mmproj file"):
        LLM(model).chat(CHAT)
    mmproj_file(tmp_path / "mmproj-wider-F16.gguf", "Wider", projection_dim=80)
    with pytest.raises(ForerunError, match="width 80, and not 78"):
        LLM(model).chat(CHAT)
    (tmp_path / "mmproj-cut.gguf").write_bytes(b"GGUF")
    for name in ("One", "Two"):
        mmproj_file(tmp_path / f"mmproj-a-{name}.gguf", name, spoilt)
    with pytest.raises(ForerunError, match="set mmproj to one"):
        (llm := LLM(model)).chat(CHAT)
    assert llm.generate("a", PARAMS)[0].token_ids
    mmproj_file(tmp_path / "mmproj-model-F32.gguf")
    assert_sees(model)


def test_a_file_that_is_named_must_fit(tmp_path):
    model = model_file(tmp_path / "model/tiny.gguf")
    assert_sees(model, mmproj=mmproj_file(tmp_path / "eyes.gguf"))
    for name, cause in ((tmp_path / "nowhere", "there is no file"), (model, "no mmproj file")):
        with pytest.raises(ForerunError, match=cause):
            LLM(model, mmproj=name)
    with pytest.raises(ForerunError, match="is not GGUF"):
        LLM(vision.saved("idefics3"), mmproj=tmp_path / "eyes.gguf")


def test_a_text_model_of_the_same_width_takes_none(tmp_path):
    mmproj_file(tmp_path / "mmproj.gguf")
    with pytest.raises(ForerunError, match="reads only text"):
        LLM(model_file(tmp_path / "tiny.gguf", tiny.tokenizer())).chat(CHAT)


def test_an_old_file_has_up_and_down_the_other_way_round(tmp_path):
    def swapped(tensors):
        return {
            name.replace("_up", "?").replace("_down", "_up").replace("?", "_down"): one for name, one in tensors.items()
        }

    mmproj_file(tmp_path / "mmproj.gguf", edit=swapped)
    assert_sees(model_file(tmp_path / "tiny.gguf"))


def test_a_tensor_that_is_not_implemented_is_refused(tmp_path):
    mmproj_file(tmp_path / "mmproj.gguf", edit=lambda own: own | {"v.pre_ln.weight": own["v.post_ln.weight"]})
    with pytest.raises(ForerunError, match=r"v\.pre_ln\.weight"):
        LLM(model_file(tmp_path / "tiny.gguf")).chat(CHAT)


def test_it_is_downloaded_with_its_model_but_not_with_a_draft_model(tmp_path, forerun):
    model_file(tmp_path / "published/tiny-F32.gguf")
    for kind, edit in (("F16", lambda own: own), ("Q8_0", spoilt)):
        mmproj_file(tmp_path / f"published/mmproj-tiny-{kind}.gguf", edit=edit)

    def downloaded(cache):
        return sorted(path.name for path in (tmp_path / cache).rglob("*.gguf"))

    with hub.running(tmp_path / "first") as server:
        assert_sees(server.publish("owner/tiny", tmp_path / "published") + ":F32")
        assert downloaded("first") == ["mmproj-tiny-F16.gguf", "tiny-F32.gguf"]
    with hub.running(tmp_path / "second") as server:
        name = server.publish("owner/tiny", tmp_path / "published") + ":F32"
        LLM(vision.saved("idefics3"), f"model:{name}")
        assert downloaded("second") == ["tiny-F32.gguf"]
        server.publish("owner/tiny", tmp_path / "published")  # a later commit
        assert forerun("pull", name)[0] == 0
        server.status = 500
        assert_sees(name)


def test_ollama_lists_it_in_the_manifest(tmp_path):
    store, model = tmp_path / "ollama", model_file(tmp_path / "tiny.gguf")
    mmproj_file(tmp_path / "eyes")
    layers = stores.manifest(store, model, projector=(tmp_path / "eyes").read_bytes())
    stores.add(store, "manifests/registry.ollama.ai/library/tiny/latest", layers)
    assert_sees("ollama:tiny")
