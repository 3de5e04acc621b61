//! The layers of a mio loop behind one interface.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use shardwheel::map::{MapShard, TimerMap};
use shardwheel::{
    Builder, HeartbeatShard, Heartbeats, IdleReaper, Key, Liveness, Policy, Shard, Timers, Watch,
};

use crate::TIMEOUT;
use crate::event_log::PeerId;
use crate::server::Layer;

pub trait IdleTimeouts {
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Duration) -> io::Result<()>;
    fn watch(&mut self, id: PeerId) -> io::Result<()>;
    /// Restarts the timeout. Returns `false` if the peer has expired.
    fn touch(&mut self, id: PeerId) -> bool;
    fn pop_expired(&mut self) -> Option<PeerId>;
}

pub fn build_timeouts(layer: Layer) -> io::Result<Box<dyn IdleTimeouts>> {
    let builder = Builder::new().shards(1);
    Ok(match layer {
        Layer::Heartbeats => {
            let (beats, mut shards) = Heartbeats::build(builder, Policy::dead_after(TIMEOUT))?;
            Box::new(HeartbeatTimeouts { beats, shard: shards.remove(0), watches: HashMap::new() })
        }
        Layer::TimerMap => {
            let (map, mut shards) = TimerMap::build(builder)?;
            Box::new(MapTimeouts { map, shard: shards.remove(0) })
        }
        Layer::ShardPoll => {
            let (timers, mut shards) = builder.build()?;
            Box::new(ShardTimeouts { timers, shard: shards.remove(0), keys: HashMap::new() })
        }
        Layer::IdleReaper => Box::new(IdleReaper::new(TIMEOUT)),
        Layer::Keepalive | Layer::IdleStream => unreachable!("{layer} does not run on mio"),
    })
}

struct HeartbeatTimeouts {
    beats: Heartbeats,
    shard: HeartbeatShard,
    watches: HashMap<PeerId, Watch>,
}

impl IdleTimeouts for HeartbeatTimeouts {
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Duration) -> io::Result<()> {
        self.shard.poll(poll, events, Some(bound))
    }

    fn watch(&mut self, id: PeerId) -> io::Result<()> {
        self.watches.insert(id, self.beats.watch(id as u64)?);
        Ok(())
    }

    fn touch(&mut self, id: PeerId) -> bool {
        self.beats.beat(self.watches[&id])
    }

    fn pop_expired(&mut self) -> Option<PeerId> {
        match self.shard.pop_event(self.beats.now())? {
            Liveness::Dead { id, .. } => Some(id as PeerId),
            Liveness::Ping { .. } => unreachable!("the policy has no ping_after"),
        }
    }
}

struct MapTimeouts {
    map: TimerMap<PeerId, ()>,
    shard: MapShard<PeerId, ()>,
}

impl IdleTimeouts for MapTimeouts {
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Duration) -> io::Result<()> {
        self.shard.poll(poll, events, Some(bound))
    }

    fn watch(&mut self, id: PeerId) -> io::Result<()> {
        self.map.insert(id, TIMEOUT, ())?;
        Ok(())
    }

    fn touch(&mut self, id: PeerId) -> bool {
        self.map.touch(&id)
    }

    fn pop_expired(&mut self) -> Option<PeerId> {
        self.shard.pop_expired(self.map.now()).map(|(id, ())| id)
    }
}

struct ShardTimeouts {
    timers: Timers<PeerId>,
    shard: Shard<PeerId>,
    keys: HashMap<PeerId, Key>,
}

impl IdleTimeouts for ShardTimeouts {
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Duration) -> io::Result<()> {
        self.shard.poll(poll, events, Some(bound))
    }

    fn watch(&mut self, id: PeerId) -> io::Result<()> {
        self.keys.insert(id, self.timers.schedule(self.shard.id(), TIMEOUT, id)?);
        Ok(())
    }

    fn touch(&mut self, id: PeerId) -> bool {
        self.timers.reset(self.keys[&id], TIMEOUT)
    }

    fn pop_expired(&mut self) -> Option<PeerId> {
        self.shard.pop_expired(self.timers.now()).map(|timer| timer.value)
    }
}

impl IdleTimeouts for IdleReaper {
    fn poll(&mut self, poll: &mut Poll, events: &mut Events, bound: Duration) -> io::Result<()> {
        IdleReaper::poll(self, poll, events, Some(bound))
    }

    fn watch(&mut self, id: PeerId) -> io::Result<()> {
        IdleReaper::watch(self, Token(id), Instant::now());
        Ok(())
    }

    fn touch(&mut self, id: PeerId) -> bool {
        IdleReaper::touch(self, Token(id), Instant::now())
    }

    fn pop_expired(&mut self) -> Option<PeerId> {
        self.pop_idle(Instant::now()).map(|token| token.0)
    }
}
