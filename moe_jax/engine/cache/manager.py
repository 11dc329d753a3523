"""One DP rank's KV cache block manager: page allocation and prefix caching. It runs on the host only."""

import array
import collections
import hashlib
import itertools
import sys
from collections.abc import Collection, Iterator, Sequence

from moe_jax.engine.cache.plan import CachePlan
from moe_jax.engine.cache.snapshots import Snapshots
from moe_jax.engine.cache.tiers import Tiers, TokenRoutes

_serials = itertools.count()


class PagedSequence:
    """A request's state in the KV cache. Only a `CacheManager` changes it.

    A block is a run of `page_size` tokens, and a page is the memory that holds a block for one group of layers.

    Attributes:
        salt: Only sequences with the same salt share pages.
        routes: Each token's routed experts, if the request asked for them. Pages that it publishes refer to this list.
        cached_routes: The `routes` of the sequence that computed the prefix which this one reuses.
        cached: How many tokens `pages` held at the last `advance`, counting those that launched steps will write.
        published: How many leading blocks have been offered to the prefix cache.
        pages: The block table: for each group, each block's page, or -1 if it was freed behind a sliding window.
        windows_from: Sliding-window layers hold no data before this position, so those pages are not published.
        images: Each image's start and digest. Block keys need them, since all images have the same placeholder token.
        slot: The sequence's row in the buffers of linear-attention states.
        snapshots_due: The lengths, in order, at which to take a snapshot of those states. A step must end at each.
        reply_from: Its length when it was admitted. Beyond that, its state is saved at the end of each page.
        saved_at: The length at its latest snapshot. If that is beyond `reply_from`, the sequence holds the row.
        anchor: The key of the snapshot at the prompt that began a run of tool calls. Chat templates drop the run's
            reasoning at the user's next message, so that request goes on from there, and the snapshot is kept fresh.
    """

    def __init__(
        self, tokens: list[int], salt: bytes = b"", routes: TokenRoutes = None, images: Sequence[tuple[int, bytes]] = ()
    ) -> None:
        self.tokens, self.salt, self.routes, self.images = tokens, salt, routes, images
        self.slot, self.snapshots_due = 0, list[int]()
        self.reply_from = self.saved_at = 0
        self.anchor: bytes | None = None
        self.cached = self.published = self.windows_from = self.suspended_at = 0
        self.pages: list[list[int]] = []
        self.cached_routes: TokenRoutes = None
        self._keys: list[bytes] = []
        self._serial = next(_serials)

    def key(self, block: int, plan: CachePlan) -> bytes:
        """Return a full block's prefix cache key: a hash of the salt and every token and image it depends on."""
        for i in range(len(self._keys), block + 1):
            before = self._keys[-1] if i else hashlib.sha256(self.salt).digest()
            start, stop = i * plan.page_size, (i + 1) * plan.page_size + plan.lookahead
            images = b"".join(digest for first, digest in self.images if start <= first < stop)
            self._keys.append(hashlib.sha256(before + array.array("i", self.tokens[start:stop]) + images).digest())
        return self._keys[block]

    def tail_key(self) -> bytes:
        """Return a key, unique to this sequence, for the partial last block that it had when it was suspended."""
        return b"%d:%d" % (self._serial, self.suspended_at)


class CacheManager:
    """Allocates one rank's pages, and keeps its prefix cache.

    A page is free, in use, or idle. An idle page stays in the prefix cache until it is evicted, least recently used
    first. Pages are looked up by "entry": the group's number and the block's key. Moves to and from `tiers` are only
    queued, in `outgoing` and `incoming`. The caller must carry them out, in that order, before the next step.
    """

    def __init__(self, plan: CachePlan, tiers: Tiers | None = None, *, reuse: bool = True) -> None:
        self.plan, self.tiers, self._reuse = plan, tiers, reuse
        self.free = list(reversed(range(plan.num_pages)))
        self.users = collections.Counter[int]()
        self.idle = collections.OrderedDict[int, None]()
        self._page: dict[bytes, int] = {}
        self._entry: dict[int, tuple[bytes, TokenRoutes]] = {}
        self.outgoing: dict[bytes, tuple[int, TokenRoutes]] = {}
        self.incoming: dict[bytes, int] = {}
        self.snapshots = Snapshots(plan)

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def match(self, sequence: PagedSequence, limit: int) -> int:
        """Return the length of the sequence's prefix cache hit, in tokens, up to `limit`."""
        paused = sequence.suspended_at
        own_pages = (self._has(entry) for *_, entry in self._entries(sequence, paused, paused))
        if 0 < paused <= limit and all(own_pages) and self._has_states(sequence, paused):
            return paused
        return next((n for n in reversed(self._paged_lengths(sequence, limit)) if self._has_states(sequence, n)), 0)

    def match_pages(self, sequence: PagedSequence, limit: int) -> int:
        """Like `match`, but counting only full pages, and ignoring whether a state snapshot exists at that length."""
        return max(self._paged_lengths(sequence, limit), default=0)

    def _paged_lengths(self, sequence: PagedSequence, limit: int) -> list[int]:
        """List the prefix lengths, in full pages up to `limit`, at which every page needed to continue is cached."""
        plan, size = self.plan, self.plan.page_size
        lengths, runs = [], [0] * len(plan.groups)  # For each group, its unbroken run of pages up to this block.
        for block in range(limit // size):
            key = sequence.key(block, plan)
            runs = [run + 1 if self._has(b"%d:" % g + key) else 0 for g, run in enumerate(runs)]
            if all(
                run > block - plan.first_page(group, (block + 1) * size)
                for run, group in zip(runs, plan.groups, strict=True)
            ):
                lengths.append((block + 1) * size)
            elif any(not run and group.window is None for run, group in zip(runs, plan.groups, strict=True)):
                break
        return lengths

    def cost(self, sequence: PagedSequence, hit: int, start: int) -> int:
        """Return how many of the `available` pages `admit` would use up."""
        shared = sum(self._page.get(entry) in self.users for *_, entry in self._entries(sequence, hit, start))
        ends = self._ends(start, len(sequence.tokens))
        return sum(end - self.plan.first_page(g, start) for g, end in zip(self.plan.groups, ends, strict=True)) - shared

    def admit(self, sequence: PagedSequence, hit: int, start: int, windows_from: int = 0, slot: int = 0) -> None:
        """Give a sequence its `hit` cached tokens' pages, and new ones. The caller fills from `hit` to `start`."""
        plan, entries = self.plan, list(self._entries(sequence, hit, start))
        sequence.slot = slot
        if plan.num_snapshots:
            self._start_states(sequence, hit, start)
        on_device = [self._page[entry] for *_, entry in entries if entry in self._page]
        for page in on_device:  # Pin these first, or `_take_page` below could evict them.
            self.idle.pop(page, None)
            self.users[page] += 1
        sequence.pages = [[-1] * plan.first_page(group, start) for group in plan.groups]
        for group, block, entry in entries:
            if entry not in self._page:
                spilled = self.tiers.routes if self.tiers else {}
                routes = self.outgoing[entry][1] if entry in self.outgoing else spilled[entry]
                self.incoming[entry] = self._take_page()
                self._register(self.incoming[entry], entry, routes)
            sequence.pages[group].append(page := self._page[entry])
            if block == plan.pages(hit) - 1:
                sequence.cached_routes = self._entry[page][1]
            if block == hit // plan.page_size:
                self._unregister(page)  # A partial block, which is about to grow.
        sequence.cached, sequence.published, sequence.suspended_at = start, hit // plan.page_size, 0
        sequence.windows_from = windows_from
        self.grow(sequence, len(sequence.tokens))

    def shortfall(self, sequence: PagedSequence, length: int) -> int:
        ends = self._ends(sequence.cached, length)
        return sum(max(0, end - len(pages)) for end, pages in zip(ends, sequence.pages, strict=True))

    def grow(self, sequence: PagedSequence, length: int) -> None:
        for end, pages in zip(self._ends(sequence.cached, length), sequence.pages, strict=True):
            pages += [self._take_page() for _ in range(end - len(pages))]

    def advance(self, sequence: PagedSequence, cached: int) -> None:
        """Note that launched steps write `cached` tokens: publish full pages, and free those behind a window."""
        plan, before, sequence.cached = self.plan, sequence.cached, cached
        whole = min(cached, len(sequence.tokens) - plan.lookahead) // plan.page_size
        for block in range(sequence.published, whole):
            self._publish(sequence, block, sequence.key(block, plan))
        sequence.published = whole
        if plan.num_snapshots:
            self._save_states(sequence, before)
        for group, pages in zip(plan.groups, sequence.pages, strict=True):
            for block in range(plan.first_page(group, before), plan.first_page(group, sequence.cached)):
                self._let_go(pages[block], keep=self._reuse)
                pages[block] = -1

    def next_advance(self, sequence: PagedSequence) -> int:
        """Return the smallest `cached` at which `advance` can publish or free a page."""
        plan = self.plan
        behind_windows = (
            (plan.first_page(group, sequence.cached) + 1) * plan.page_size + group.window - 1
            for group in plan.groups
            if group.window
        )
        return min((sequence.published + 1) * plan.page_size, *behind_windows, sys.maxsize)

    def release(self, sequence: PagedSequence, *, suspend: bool = False) -> None:
        """Release a sequence's pages. With `suspend`, `match` can find all its tokens until they leave the tiers."""
        if suspend and sequence.cached % self.plan.page_size:
            sequence.suspended_at = sequence.cached
            self._publish(sequence, sequence.published, sequence.tail_key())
        if self.plan.num_snapshots:
            self._end_states(sequence, suspend=suspend)
        for pages in reversed(list(itertools.zip_longest(*sequence.pages, fillvalue=-1))):  # The end is evicted first.
            for page in pages:
                self._let_go(page, keep=self._reuse or suspend)
        sequence.cached, sequence.published, sequence.pages = 0, 0, []

    def discard(self, pages: Collection[int]) -> None:
        """Forget pages that were not read back intact. The caller must release every sequence that holds one."""
        for page in pages:
            self._unregister(page)

    def _state_key(self, sequence: PagedSequence, length: int) -> bytes:
        blocks, rest = divmod(length, self.plan.page_size)
        return sequence.tail_key() if rest else sequence.key(blocks - 1, self.plan)

    def _has_states(self, sequence: PagedSequence, length: int) -> bool:
        return not self.plan.sequence_states or self._state_key(sequence, length) in self.snapshots

    def _start_states(self, sequence: PagedSequence, hit: int, start: int) -> None:
        """Restore the linear-attention state for a cache hit, and schedule snapshots for later requests to reuse.

        One snapshot is due where this prompt leaves the cached prefix. Another is at least a page before its end, since
        a chat's next turn may lack its last tokens, such as an opening `<think>`.
        """
        size, inherited = self.plan.page_size, None
        if hit:
            inherited = self.snapshots.restore(self._state_key(sequence, hit), sequence.slot)
        last = max(0, len(sequence.tokens) // size - 1) * size
        sequence.snapshots_due = sorted(n for n in {self.match_pages(sequence, last), last} if n > start)
        sequence.reply_from, sequence.saved_at = len(sequence.tokens), hit
        sequence.anchor = inherited or (self._state_key(sequence, last) if last else None)

    def _save_states(self, sequence: PagedSequence, before: int) -> None:
        """Take any snapshot that is due, now that the sequence has grown from `before` tokens.

        Accepted drafts may have carried it past the end of a page. Its state can be wound back over those.
        """
        page_end = min(sequence.cached, len(sequence.tokens)) // self.plan.page_size * self.plan.page_size
        if sequence.snapshots_due[:1] == [sequence.cached]:
            sequence.saved_at = sequence.snapshots_due.pop(0)
            self.snapshots.save(self._state_key(sequence, sequence.saved_at), sequence.slot)
        elif page_end > max(before, sequence.reply_from) and self.snapshots.hold(sequence.slot):
            sequence.saved_at = page_end

    def _end_states(self, sequence: PagedSequence, *, suspend: bool) -> None:
        length = sequence.saved_at
        # The key of a suspended sequence's partial page is of no use to another request.
        has_key = 0 < length <= len(sequence.tokens) - self.plan.lookahead and not length % self.plan.page_size
        key = self._state_key(sequence, length) if has_key else None
        if length > sequence.reply_from:
            self.snapshots.let_go(sequence.slot, key)
        if key and sequence.anchor:
            self.snapshots.anchor(key, sequence.anchor)
        if suspend and sequence.cached:
            self.snapshots.save(self._state_key(sequence, sequence.cached), sequence.slot)

    def _entries(self, sequence: PagedSequence, hit: int, start: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield (group, block, entry) for each page of the first `hit` tokens that queries from `start` on read."""
        size = self.plan.page_size
        for g, group in enumerate(self.plan.groups):
            for block in range(self.plan.first_page(group, start), self.plan.pages(hit)):
                key = sequence.key(block, self.plan) if block < hit // size else sequence.tail_key()
                yield g, block, b"%d:" % g + key

    def _ends(self, cached: int, length: int) -> list[int]:
        """Return how many blocks each group needs for `length` tokens. A windowed group allocates one step ahead."""
        plan = self.plan
        return [plan.pages(min(length, cached + plan.chunk) if g.window else length) for g in plan.groups]

    def _has(self, entry: bytes) -> bool:
        return entry in self._page or entry in self.outgoing or (self.tiers is not None and entry in self.tiers.routes)

    def _publish(self, sequence: PagedSequence, block: int, key: bytes) -> None:
        if self.plan.sequence_states and not self.plan.num_snapshots:
            return  # Without a snapshot of the linear-attention state, no other sequence could use these pages.
        complete = block * self.plan.page_size >= sequence.windows_from
        for g, (group, pages) in enumerate(zip(self.plan.groups, sequence.pages, strict=True)):
            entry = b"%d:" % g + key
            if pages[block] >= 0 and entry not in self._page and (complete or not group.has_windowed_layer):
                self._register(pages[block], entry, sequence.routes)

    def _register(self, page: int, entry: bytes, routes: TokenRoutes) -> None:
        self._page[entry], self._entry[page] = page, (entry, routes)

    def _unregister(self, page: int) -> None:
        if page in self._entry:
            del self._page[self._entry.pop(page)[0]]

    def _take_page(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            if self.tiers is not None:
                entry, routes = self._entry[page]
                self.outgoing[entry] = page, routes
            self._unregister(page)
        self.users[page] = 1
        return page

    def _let_go(self, page: int, *, keep: bool) -> None:
        if page < 0:
            return
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            if keep and page in self._entry:
                self.idle[page] = None
            else:
                self._unregister(page)
                self.free.append(page)
