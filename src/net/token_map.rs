//! A map from any token to a slot, whose memory use is proportional to the number of tokens.
//!
//! Tokens that are low relative to that number, as slab indices and descriptors are, index an array.
//! The rest are hashed. A token stays where it was inserted, so nothing moves between the two.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;
use mio::Token;

use crate::key::Slot;
use crate::util::CompactTable;
use crate::util::page::page_of;
use crate::wheel::paged_vec::PagedVec;

/// The array has at most this many entries for each token, so it is never larger than a hash table.
const MAX_ENTRIES_PER_TOKEN: usize = 2;
/// Tokens below this always use the array.
const MIN_DENSE_LIMIT: usize = 1024;
/// The average number of tokens in a hash table stays between `TOKENS_PER_TABLE / 2` and
/// `TOKENS_PER_TABLE`.
const TOKENS_PER_TABLE: usize = 4096;

pub(super) struct TokenMap {
    /// Each token's slot plus one, or zero if the token is not in this array.
    dense: PagedVec<u32>,
    /// The number of tokens in each page of `dense`.
    page_counts: Vec<u16>,
    /// The last page to become empty. It is kept, so that one token that is repeatedly inserted and
    /// removed does not map and unmap a page each time.
    spare_page: Option<usize>,
    sparse: SparseTokens,
    len: usize,
}

impl TokenMap {
    pub(super) fn new() -> Self {
        Self {
            dense: PagedVec::new(),
            page_counts: Vec::new(),
            spare_page: None,
            sparse: SparseTokens::default(),
            len: 0,
        }
    }

    #[inline]
    pub(super) fn get(&self, token: Token) -> Option<Slot> {
        self.get_dense(token).or_else(|| self.sparse.get(token))
    }

    /// Adds a token that is absent.
    pub(super) fn insert(&mut self, token: Token, slot: Slot) {
        self.len += 1;
        if token.0 >= MIN_DENSE_LIMIT + MAX_ENTRIES_PER_TOKEN * self.len {
            return self.sparse.insert(token, slot);
        }
        let (index, page) = (token.0 as u32, page_of(token.0 as u32));
        self.dense.ensure_allocated(index);
        self.dense[index] = slot + 1;
        self.page_counts.resize(self.page_counts.len().max(page + 1), 0);
        self.page_counts[page] += 1;
    }

    pub(super) fn remove(&mut self, token: Token) -> Option<Slot> {
        let slot = match self.get_dense(token) {
            Some(slot) => {
                self.remove_dense(token.0 as u32);
                slot
            }
            None => self.sparse.remove(token)?,
        };
        self.len -= 1;
        Some(slot)
    }

    #[inline]
    fn get_dense(&self, token: Token) -> Option<Slot> {
        self.dense.get(token.0.try_into().ok()?)?.checked_sub(1)
    }

    fn remove_dense(&mut self, index: u32) {
        let page = page_of(index);
        self.dense[index] = 0;
        self.page_counts[page] -= 1;
        if page > 0
            && self.page_counts[page] == 0
            && let Some(older) = self.spare_page.replace(page)
            && older != page
            && self.page_counts[older] == 0
        {
            self.dense.release(older);
        }
    }
}

/// Packed into 12 bytes.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct SparseEntry {
    token: usize,
    slot: Slot,
}

/// Many small hash tables, so that no call rehashes more than a few thousand tokens. Their number
/// follows `len` by *linear hashing*: they split one at a time in order, and merge in reverse order.
#[derive(Default)]
struct SparseTokens {
    tables: Vec<CompactTable<SparseEntry>>,
    /// The number of tables rounded up to a power of two, minus one.
    mask: usize,
    /// Seeded, so that no pattern of tokens collides more than another.
    hasher: RandomState,
    len: usize,
}

impl SparseTokens {
    #[inline]
    fn get(&self, token: Token) -> Option<Slot> {
        self.find(token).map(|(table, index)| self.tables[table][index].slot)
    }

    fn insert(&mut self, Token(token): Token, slot: Slot) {
        self.len += 1;
        if self.len > TOKENS_PER_TABLE * self.tables.len() {
            self.tables.push(CompactTable::default());
            self.mask = self.tables.len().next_power_of_two() - 1;
            // The new table takes half the tokens of the table whose index lacks its highest bit.
            let parent = (self.tables.len() - 1) & self.mask >> 1;
            let entries = self.tables[parent].take_all();
            // Sized in advance, or each table would rehash its tokens several times as it grew.
            for index in [parent, self.tables.len() - 1] {
                self.tables[index] = CompactTable::with_capacity(entries.len() / 2);
            }
            entries.for_each(|entry| self.insert_entry(entry));
        }
        self.insert_entry(SparseEntry { token, slot });
    }

    fn remove(&mut self, token: Token) -> Option<Slot> {
        let (table, index) = self.find(token)?;
        let entry = self.tables[table].remove(index, |entry| hash_token(&self.hasher, entry.token));
        self.len -= 1;
        if self.len < TOKENS_PER_TABLE / 2 * (self.tables.len() - 1) {
            let entries = self.tables.pop()?.take_all();
            self.mask = self.tables.len().next_power_of_two() - 1;
            entries.for_each(|entry| self.insert_entry(entry));
        }
        Some(entry.slot)
    }

    /// The index of `token`'s table, and its index in that table.
    #[inline]
    fn find(&self, Token(token): Token) -> Option<(usize, usize)> {
        let hash = hash_token(&self.hasher, token);
        let table = self.table_of(hash);
        let is_match = |entry: &SparseEntry| {
            count_step();
            token == { entry.token }
        };
        Some((table, self.tables.get(table)?.find(hash, is_match)?))
    }

    /// hashbrown uses the lowest and the highest bits of a hash, so this uses those in between.
    #[inline]
    fn table_of(&self, hash: u64) -> usize {
        let index = (hash >> 32) as usize & self.mask;
        // `index` is out of range if its table has not split yet, which the CPU cannot predict.
        std::hint::select_unpredictable(index < self.tables.len(), index, index & self.mask >> 1)
    }

    fn insert_entry(&mut self, entry: SparseEntry) {
        let table = self.table_of(self.hasher.hash_one(entry.token));
        self.tables[table].insert(entry, |entry| hash_token(&self.hasher, entry.token));
    }
}

#[inline]
fn hash_token(hasher: &RandomState, token: usize) -> u64 {
    count_step();
    hasher.hash_one(token)
}

#[cfg(test)]
thread_local!(pub(super) static STEP_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// Lets the tests count how many tokens and timers a call visits.
pub(super) fn count_step() {
    #[cfg(test)]
    STEP_COUNT.update(|count| count + 1);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn insert_and_remove_agree_with_a_hash_map_as_tables_split_and_merge() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (TokenMap::new(), std::collections::HashMap::new());
        for step in 0..600_000 {
            let token = Token(rng.usize(..20_000) << [0, 16, 17][rng.usize(..3)]);
            assert_eq!(map.get(token), model.get(&token).copied());
            // Alternates between phases of mostly inserting and mostly removing.
            if rng.u32(..20) < [1, 19][step as usize / 150_000 % 2] {
                assert_eq!(map.remove(token), model.remove(&token));
            } else if let std::collections::hash_map::Entry::Vacant(entry) = model.entry(token) {
                map.insert(token, *entry.insert(step));
            }
        }
    }
}
