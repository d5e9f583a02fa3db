"""Runs llama.cpp's converter on folders: convert.py LLAMA_CPP TYPE FOLDER... It writes TYPE.gguf in each.

A folder without the toy tokenizer is converted as it is. A model's MTP modules are also written, to mtp.gguf, and
the vision tower of one that has a processor to mmproj-TYPE.gguf.
"""

import sys
from pathlib import Path

llama_cpp, kind, *folders = sys.argv[1:]
sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py", f"{llama_cpp}/../converter"]

import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402

# It knows real tokenizers by a hash, and some families have only SentencePiece. Most models have a toy BPE.
prepare_metadata = TextModel.prepare_metadata


def prepare_with_bpe(model, vocab_only):
    if (model.dir_model / "tokenizer.json").stat().st_size < 100_000:
        model.get_vocab_base_pre, model.set_vocab = lambda _: "gpt-2", model._set_vocab_gpt2
    prepare_metadata(model, vocab_only)


TextModel.prepare_metadata = prepare_with_bpe
for folder in folders:
    sys.argv[1:] = [folder, "--outtype", kind.lower(), "--outfile", f"{folder}/{kind}.gguf"]
    convert_hf_to_gguf.main()
    if (
        Path(folder, "preprocessor_config.json").is_file()
        and "image_mean" in Path(folder, "preprocessor_config.json").read_text()
    ):
        sys.argv[1:] = [folder, "--outtype", kind.lower(), "--mmproj", "--outfile", f"{folder}/mmproj-{kind}.gguf"]
        convert_hf_to_gguf.main()
for folder in folders:  # last, since the converter remembers this flag
    config = Path(folder, "config.json").read_text()
    if "mtp_num_hidden_layers" in config or "module" in folder:
        sys.argv[1:] = [folder, "--outtype", kind.lower(), "--mtp", "--outfile", f"{folder}/mtp.gguf"]
        convert_hf_to_gguf.main()
