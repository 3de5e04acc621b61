//! A single-threaded event loop that makes a system call for each message.
//!
//! The system call simulates a socket read. Like a read, it prevents the CPU from overlapping the
//! cache misses of consecutive messages, as it would in a tight loop of timer calls.

use std::hint::black_box;
use std::os::unix::process::parent_id;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::contenders::server_trait::{ExpiryCounts, Server, ServerConfig, to_timestamp};

/// The number of events in one iteration of the loop.
pub const EVENT_BATCH_SIZE: usize = 64;
/// How many messages ahead the loop may prefetch a timer. It reads the connection twice as far
/// ahead, so that the prefetch does not have to wait for the handle.
const PREFETCH_DISTANCE: usize = 2;

/// The idle timeouts of an event loop. `now` is read once for each batch of events.
pub trait Timeouts: 'static {
    /// The per-connection timer state. It is pinned once it has been armed.
    type Handle;

    fn new(config: ServerConfig) -> Self;
    fn open(&mut self, id: u64, now: Instant) -> Self::Handle;
    /// Restarts the timeout. Returns whether it was still pending.
    fn touch(&mut self, id: u64, handle: Pin<&mut Self::Handle>, now: Instant) -> bool;
    /// Ends a batch of events, and closes the connections that have timed out.
    fn poll(&mut self, now: Instant, connections: &mut Connections<Self::Handle>);

    /// Called after a new handle is pinned. A handle that is a future is polled here.
    fn arm(&mut self, _id: u64, _handle: Pin<&mut Self::Handle>) {}

    /// Called [`PREFETCH_DISTANCE`] messages before `touch`.
    #[inline]
    fn prefetch(&self, _handle: &Self::Handle) {}
}

#[repr(C, align(64))]
struct ConnectionState<H> {
    /// A [`to_timestamp`].
    last_message: u64,
    handle: Option<H>,
}

pub struct Connections<H> {
    /// Filled once. A handle that is not `Unpin` is dropped in place and never moved out.
    table: Box<[ConnectionState<H>]>,
    timeout: Duration,
    expiry_counts: ExpiryCounts,
}

impl<H> Connections<H> {
    pub fn new(timeout: Duration) -> Self {
        Self { table: Box::default(), timeout, expiry_counts: ExpiryCounts::default() }
    }

    /// The [`to_timestamp`] of a connection's last message.
    pub fn last_message(&self, id: u64) -> u64 {
        self.table[id as usize].last_message
    }

    /// Records that connection `id` timed out. Its next message reopens it.
    pub fn close(&mut self, id: u64) {
        self.expiry_counts.record(self.last_message(id), self.timeout);
        self.table[id as usize].handle = None;
    }

    /// [Closes](Self::close) a connection whose handle must be given back to its timer.
    pub fn close_and_take(&mut self, id: u64) -> H
    where
        H: Unpin,
    {
        let handle = self.table[id as usize].handle.take();
        self.close(id);
        handle.expect("only an open connection times out")
    }
}

struct EventLoop<T: Timeouts, const SYSTEM_CALL: bool> {
    connections: Connections<T::Handle>,
    timeouts: T,
    connection_count: u32,
}

pub fn start<T: Timeouts>(config: ServerConfig) -> Box<dyn Server> {
    Box::new(EventLoop::<T, true>::new(config))
}

/// The loop without its system call, where a small cost in the timer is easier to see.
pub fn start_without_syscall<T: Timeouts>(config: ServerConfig) -> Box<dyn Server> {
    Box::new(EventLoop::<T, false>::new(config))
}

impl<T: Timeouts, const SYSTEM_CALL: bool> EventLoop<T, SYSTEM_CALL> {
    fn new(config: ServerConfig) -> Self {
        let connections = Connections::new(config.timeout);
        Self { connections, timeouts: T::new(config), connection_count: config.connections }
    }

    /// Not inlined, so that a profile shows it by name.
    #[inline(never)]
    fn handle_events(&mut self, events: &[u32]) {
        let Self { connections, timeouts, .. } = self;
        let now = Instant::now();
        let message = to_timestamp(now);
        for (position, &id) in events.iter().enumerate() {
            let ahead = |by| events.get(position + by).map(|&id| &connections.table[id as usize]);
            // Every contender loads the connection at this distance, so that the cost is equal for
            // all.
            black_box(ahead(2 * PREFETCH_DISTANCE).map(|connection| connection.last_message));
            if let Some(ConnectionState { handle: Some(handle), .. }) = ahead(PREFETCH_DISTANCE) {
                timeouts.prefetch(handle);
            }
            if SYSTEM_CALL {
                black_box(parent_id());
            }
            let ConnectionState { last_message, handle } = &mut connections.table[id as usize];
            // SAFETY: a handle stays in the table until it is dropped there.
            let mut handle = unsafe { Pin::new_unchecked(handle) };
            let id = u64::from(id);
            if let Some(handle) = handle.as_mut().as_pin_mut() {
                if !timeouts.touch(id, handle, now) {
                    connections.close(id);
                    continue;
                }
            } else {
                handle.set(Some(timeouts.open(id, now)));
                timeouts.arm(id, handle.as_pin_mut().expect("the handle was set to Some above"));
            }
            *last_message = message;
        }
        timeouts.poll(now, connections);
    }
}

impl<T: Timeouts, const SYSTEM_CALL: bool> Server for EventLoop<T, SYSTEM_CALL> {
    fn connect(&mut self) {
        let unopened = |_| ConnectionState { last_message: 0, handle: None };
        self.connections.table = (0..self.connection_count).map(unopened).collect();
    }

    fn serve(&mut self, ids: &Arc<[u32]>) {
        self.handle_events(&[]);
        ids.chunks(EVENT_BATCH_SIZE).for_each(|events| self.handle_events(events));
    }

    fn expiry_counts(&self) -> &ExpiryCounts {
        &self.connections.expiry_counts
    }
}
