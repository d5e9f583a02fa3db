"""What Forerun needs of a tokenizer, and one that runs on the `tokenizers` library alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

import tokenizers
from tokenizers import AddedToken

from forerun.loader.tokenizer.chat_template import choose_template, render

_FOR_TENSORS = ("return_tensors", "return_dict", "return_assistant_tokens_mask", "padding", "truncation", "max_length")


class Tokenizer(Protocol):
    """The names and their meanings are transformers', so its tokenizers fit too."""

    chat_template: Any  # Jinja's text, several of those by name, or None
    bos_token: Any
    eos_token: Any
    bos_token_id: Any
    eos_token_id: Any
    backend_tokenizer: Any

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]: ...

    def __len__(self) -> int: ...

    def get_vocab(self) -> dict[str, int]: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def convert_ids_to_tokens(self, ids: int) -> Any: ...

    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = True) -> list[int]: ...

    def decode(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str: ...

    def apply_chat_template(self, conversation: Sequence[Any], **arguments: Any) -> Any: ...


class NativeTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str], chat_template: Any) -> None:
        self.backend_tokenizer, self.special_tokens_map, self.chat_template = backend, special_tokens, chat_template
        self.bos_token, self.eos_token = ends = special_tokens.get("bos_token"), special_tokens.get("eos_token")
        self.bos_token_id, self.eos_token_id = (backend.token_to_id(token) if token else None for token in ends)

    def __call__(self, *texts: Any, **arguments: Any) -> NoReturn:
        raise TypeError("only transformers' tokenizers can be called; use encode, or install Forerun's torch extra")

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.added_tokens_decoder.items()}

    def convert_ids_to_tokens(self, ids: int) -> Any:
        return self.backend_tokenizer.id_to_token(ids)

    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = True) -> list[int]:
        """As a batch, since that lets other threads run. It never warns of a long text."""
        return list(self.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        if clean_up_tokenization_spaces:
            raise ValueError("only transformers' tokenizers clean up spaces")
        return str(self.backend_tokenizer.decode(token_ids, skip_special_tokens))

    def apply_chat_template(self, conversation: Sequence[Any], **arguments: Any) -> str:
        if arguments.pop("tokenize", False):
            raise ValueError("this tokenizer gives a conversation as text; encode that")
        if given := [name for name in _FOR_TENSORS if arguments.pop(name, None)]:
            raise ValueError(f"only transformers' tokenizers take {given[0]}")
        asked, continued = arguments.pop("chat_template", None), arguments.pop("continue_final_message", False)
        source = choose_template(self.chat_template, asked, arguments.get("tools") is not None)
        usual = {"tools": None, "documents": None, "add_generation_prompt": False, **self.special_tokens_map}
        return render(source, conversation, continued, **usual | arguments)
