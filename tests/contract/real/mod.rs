mod affinity;
mod races;
mod threads;
mod timing;

use shardwheel::Builder;

fn unpinned_builder(shards: usize) -> Builder {
    Builder::new().shards(shards).pin_threads(false)
}
