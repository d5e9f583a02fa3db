from collections.abc import Sequence

from forerun.cache.block_table import BlockTable
from forerun.cache.prefix_tree import SharedPage
from forerun.cache.prompt_cache import Bytes


class LayerManager:
    """Keeps what a kind of layer needs beside the pages. Full attention needs nothing, so this is its manager."""

    def sequence_bytes(self, pages: int) -> int:
        """For a running sequence that has this many pages of its own."""
        return 0

    @property
    def spare_bytes(self) -> int:
        """Of what is kept only for reuse."""
        return 0

    def drop_spare(self, most_bytes: int) -> None:
        """Until no more than this is left."""

    def reusable(self, pages: Sequence[SharedPage], more: SharedPage | None) -> int:
        """After how many of these a sequence can go on. One more than all means that it can start within `more`."""
        return len(pages) + bool(more)

    def attach(self, slots: BlockTable, original: BlockTable | None = None) -> None:
        """It goes on from its shared pages, or is a fork of the original. Nothing happens if it is attached."""

    def lacks(self, page: SharedPage) -> bool:
        """Whether some of its keys have been dropped."""
        return False

    def share(self, slots: BlockTable) -> None:
        """The last of its shared pages is new to it."""

    def state_bytes(self) -> int:
        """Of what `state_of` gives."""
        return 0

    def needed_for(self, count: int) -> range:
        """The pages whose states a sequence needs, to go on after this many."""
        return range(0)

    def state_of(self, page: SharedPage) -> list[Bytes] | None:
        """What it keeps for this page, if it still has that."""
        return None

    def restore(self, page: SharedPage, count: int, data: Bytes) -> None:
        """From what `state_of` once gave. The page is the last of `count`."""

    def release(self, slots: BlockTable) -> None: ...

    def evict(self, page: SharedPage) -> None: ...

    def clear(self) -> None:
        """Every table and every page is void."""
