"""Which small model drafts for which large one."""

from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

from forerun.models import Checkpoint


class Sibling(NamedTuple):
    name: str
    size: str

    @property
    def is_downloaded(self) -> bool:
        return isinstance(try_to_load_from_cache(self.name, "model.safetensors"), str)


_SMOLLM2 = Sibling("HuggingFaceTB/SmolLM2-135M", "0.27 GB")
_LLAMA3 = Sibling("meta-llama/Llama-3.2-1B", "2.5 GB")

# By (family, vocabulary, layers, hidden size), so that folders and fine-tunes are recognised too.
_SIBLINGS = {
    ("llama", 49152, 32, 960): _SMOLLM2,  # 360M
    ("llama", 49152, 24, 2048): _SMOLLM2,  # 1.7B
    ("llama", 128256, 28, 3072): _LLAMA3,  # 3B
    ("llama", 128256, 32, 4096): _LLAMA3,  # 8B
    ("llama", 128256, 80, 8192): _LLAMA3,  # 70B
}


def sibling_of(target: Checkpoint) -> Sibling | None:
    spec = target.spec
    sibling = _SIBLINGS.get((spec.family, spec.vocabulary, spec.layers, spec.hidden))
    if sibling and target.tokenizer.chat_template:
        return sibling._replace(name=f"{sibling.name}-Instruct")
    return sibling
