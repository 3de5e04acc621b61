//! The buckets' storage: a stack of slot indices for each bucket.
//!
//! A bucket stores its bottom entry inline, since sparse timers usually have a bucket each. Its
//! other entries are in a linked list of chunks, from a pool that all buckets share.

use std::mem;
use std::ops::Range;

use super::id_allocator::IdAllocator;
use super::levels::{BUCKET_COUNT, BucketId};
use super::paged_vec::PagedVec;
use crate::key::Slot;
use crate::sys::cpu::prefetch;
use crate::sys::sync::zeroable;
use crate::util::Tick;
use crate::util::page::{PAGE_SLOTS, page_of};

/// The entries in a chunk: two cache lines, or a whole page if that is smaller, as under loom.
pub(super) const CHUNK_LEN: u32 = if PAGE_SLOTS < 32 { PAGE_SLOTS as u32 } else { 32 };

/// The first pages are never released, since a steady load constantly empties and refills them.
const RETAINED_PAGES: usize = 4;

/// The location of an entry, in 28 bits: its [`BucketId`] if it is a bucket's bottom entry, and
/// otherwise [`FIRST_POOL_POSITION`] plus its index in the pool.
pub(crate) type Position = u32;

const FIRST_POOL_POSITION: Position = BUCKET_COUNT as Position;

/// One bucket's stack.
#[derive(Clone, Copy, Default)]
pub(super) struct Bucket {
    pub(super) len: u32,
    bottom: Slot,
    /// The pool index of the newest entry, if there are two or more.
    top: u32,
    /// The lowest tick registered since the bucket was last empty.
    pub(super) earliest: Tick,
}

impl Bucket {
    /// Returns the pool indices of the top chunk's entries. Requires `len >= 2`.
    pub(super) fn top_chunk(self) -> Range<u32> {
        self.top - self.top % CHUNK_LEN..self.top + 1
    }

    /// Whether the next push needs a new chunk. Requires `len >= 1`.
    fn is_top_chunk_full(self) -> bool {
        self.len % CHUNK_LEN == 1
    }
}

zeroable! {
    /// The metadata of a chunk.
    struct ChunkHeader {
        /// The last pool index of the bucket's previous chunk. In the free list, the next free
        /// chunk.
        previous: u32,
        bucket: u32,
    }
}

/// The chunks of all the buckets.
#[derive(Default)]
pub(super) struct ChunkPool {
    pub(super) entries: PagedVec<Slot>,
    headers: PagedVec<ChunkHeader>,
    /// The number of chunks that have ever been used.
    chunk_count: usize,
    /// The free chunks of the retained pages, linked through `ChunkHeader::previous`. It is
    /// meaningless while `free_list_len` is zero.
    free_list_head: u32,
    free_list_len: u32,
    /// All other free chunks.
    free_chunks: IdAllocator,
    chunks_in_page: Vec<u16>,
    /// The page that most recently became empty. It stays mapped, so that a load that oscillates
    /// around a page boundary does not map and unmap it repeatedly.
    idle_page: Option<usize>,
    /// The number of pages after the first `RETAINED_PAGES` that have a chunk in use.
    used_page_count: usize,
}

impl ChunkPool {
    #[inline]
    pub(super) fn push(&mut self, bucket: &mut Bucket, id: BucketId, slot: Slot) -> Position {
        if bucket.len == 0 {
            (bucket.len, bucket.bottom) = (1, slot);
            return id.0 as Position;
        }
        if bucket.is_top_chunk_full() {
            let chunk =
                if self.free_list_len > 0 { self.free_list_head } else { self.allocate_chunk() };
            let header = ChunkHeader { previous: bucket.top, bucket: id.0 as u32 };
            self.free_list_head = mem::replace(&mut self.headers[chunk], header).previous;
            self.free_list_len = self.free_list_len.saturating_sub(1);
            bucket.top = chunk * CHUNK_LEN;
        } else {
            bucket.top += 1;
        }
        bucket.len += 1;
        self.entries[bucket.top] = slot;
        FIRST_POOL_POSITION + bucket.top
    }

    /// Removes the top entry of `bucket`, which must not be empty.
    #[inline]
    pub(super) fn pop(&mut self, bucket: &mut Bucket) -> Slot {
        if bucket.len == 1 {
            bucket.len = 0;
            return bucket.bottom;
        }
        let slot = self.entries[bucket.top];
        self.discard_top(bucket, 1);
        slot
    }

    /// Calls `visit` on the top chunk's entries, top first. Then prefetches the previous chunk, or
    /// if there is none, visits the bottom entry. Requires `bucket.len >= 2`.
    pub(super) fn prefetch_top_chunk(&self, bucket: Bucket, mut visit: impl FnMut(Slot)) {
        self.entries.slice(bucket.top_chunk()).iter().rev().for_each(|&slot| visit(slot));
        if bucket.len > CHUNK_LEN + 1 {
            let previous = self.headers[bucket.top / CHUNK_LEN].previous;
            prefetch(&self.entries[previous]);
            prefetch(&self.entries[previous + 1 - CHUNK_LEN]);
        } else {
            visit(bucket.bottom);
        }
    }

    /// Removes `count` entries, all from the top chunk, and frees that chunk if it becomes empty.
    #[inline]
    pub(super) fn discard_top(&mut self, bucket: &mut Bucket, count: u32) {
        bucket.len -= count;
        if !bucket.is_top_chunk_full() {
            bucket.top -= count;
            return;
        }
        let chunk = bucket.top / CHUNK_LEN;
        bucket.top = self.headers[chunk].previous;
        if page_of(chunk * CHUNK_LEN) < RETAINED_PAGES {
            self.headers[chunk].previous = mem::replace(&mut self.free_list_head, chunk);
            self.free_list_len += 1;
        } else {
            self.free_chunk(chunk);
        }
    }

    /// Replaces the entry at `position` with the top entry. Returns the slot that moved, if any.
    #[inline]
    pub(super) fn remove(&mut self, bucket: &mut Bucket, position: Position) -> Option<Slot> {
        let is_newest = bucket.len == 1 || position == FIRST_POOL_POSITION + bucket.top;
        let moved = self.pop(bucket);
        if is_newest {
            return None;
        }
        match position.checked_sub(FIRST_POOL_POSITION) {
            Some(index) => self.entries[index] = moved,
            None => bucket.bottom = moved,
        }
        Some(moved)
    }

    #[inline]
    pub(super) fn bucket_of(&self, position: Position) -> BucketId {
        let in_pool = position.checked_sub(FIRST_POOL_POSITION);
        BucketId(in_pool.map_or(position, |index| self.headers[index / CHUNK_LEN].bucket) as usize)
    }

    /// Reserves capacity for a total of `chunk_count` chunks. Returns `false` if allocation fails.
    pub(super) fn try_reserve(&mut self, chunk_count: usize) -> bool {
        let entry_count = chunk_count * CHUNK_LEN as usize;
        let additional_pages =
            entry_count.div_ceil(PAGE_SLOTS).saturating_sub(self.chunks_in_page.len());
        self.entries.try_reserve(entry_count)
            && self.headers.try_reserve(chunk_count)
            && self.chunks_in_page.try_reserve(additional_pages).is_ok()
            && self.free_chunks.try_reserve(chunk_count)
    }

    pub(super) fn bytes(&self) -> usize {
        let pages = RETAINED_PAGES + self.used_page_count + usize::from(self.idle_page.is_some());
        let entry_count = (pages * PAGE_SLOTS).min(self.chunk_count * CHUNK_LEN as usize);
        entry_count * size_of::<Slot>() + self.chunk_count * size_of::<ChunkHeader>()
    }

    /// Allocates the lowest chunk in `free_chunks`.
    #[inline(never)]
    fn allocate_chunk(&mut self) -> u32 {
        let chunk = self.free_chunks.allocate();
        let page = page_of(chunk * CHUNK_LEN);
        self.entries.ensure_allocated(chunk * CHUNK_LEN);
        if self.chunk_count <= chunk as usize {
            self.headers.ensure_allocated(chunk);
            self.chunk_count += 1;
            self.chunks_in_page.resize(page + 1, 0);
        }
        self.chunks_in_page[page] += 1;
        if page >= RETAINED_PAGES && self.chunks_in_page[page] == 1 {
            self.used_page_count += 1;
            self.idle_page.take_if(|idle| *idle == page);
        }
        chunk
    }

    #[inline(never)]
    fn free_chunk(&mut self, chunk: u32) {
        let page = page_of(chunk * CHUNK_LEN);
        self.free_chunks.free(chunk);
        self.chunks_in_page[page] -= 1;
        if self.chunks_in_page[page] == 0 {
            self.used_page_count -= 1;
            if let Some(older) = self.idle_page.replace(page) {
                self.entries.release(older);
            }
        }
    }
}
