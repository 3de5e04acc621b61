//! Which shard a timer goes to.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::key::ShardId;

/// Picks a timer's shard: by the hash of a `u64` connection id, a string or a mio `Token`; by a
/// [`ShardId`]; or by [`Route::hash`].
///
/// Equal routes always pick the same shard of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route(Target);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Target {
    Id(u64),
    Shard(ShardId),
}

impl Route {
    /// Routes by any hashable id, such as a socket address or a client's name.
    ///
    /// ```
    /// use shardwheel::Route;
    ///
    /// assert_eq!(Route::hash("sensor-7"), Route::hash("sensor-7"));
    /// ```
    #[must_use]
    pub fn hash(id: &(impl Hash + ?Sized)) -> Self {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        hasher.finish().into()
    }

    #[inline]
    pub(crate) fn shard(self, shards: usize) -> ShardId {
        match self.0 {
            Target::Id(id) => ShardId::new(hash_to_range(id, shards as u64) as usize),
            Target::Shard(shard) => shard,
        }
    }
}

impl From<u64> for Route {
    #[inline]
    fn from(id: u64) -> Self {
        Self(Target::Id(id))
    }
}

impl From<&str> for Route {
    fn from(name: &str) -> Self {
        Self::hash(name)
    }
}

impl From<&String> for Route {
    fn from(name: &String) -> Self {
        Self::hash(name)
    }
}

impl From<String> for Route {
    fn from(name: String) -> Self {
        Self::hash(&name)
    }
}

impl From<ShardId> for Route {
    #[inline]
    fn from(shard: ShardId) -> Self {
        Self(Target::Shard(shard))
    }
}

/// Hashes `id` into `0..range`. One multiplication would leave some strides clustered; the second
/// one, after folding the halves together, spreads them all.
#[inline]
pub(crate) fn hash_to_range(id: u64, range: u64) -> u64 {
    const ODD_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
    let product = u128::from(id) * u128::from(ODD_MULTIPLIER);
    let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(ODD_MULTIPLIER);
    ((u128::from(hash) * u128::from(range)) >> 64) as u64
}
