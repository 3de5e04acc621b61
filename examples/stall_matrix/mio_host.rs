//! A server with one mio loop for each layer, since each layer wraps `Poll::poll` itself.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token, Waker};

use crate::event_log::{PeerId, Recorder};
use crate::load::Load;
use crate::mio_timeouts::{IdleTimeouts, build_timeouts};
use crate::server::{Host, Layer, Server, Stall};

const WAKER: Token = Token(usize::MAX);
/// Small, so that the backlog after a stall takes many polls.
const EVENT_BATCH_SIZE: usize = 8;

enum Command {
    AddPeer(PeerId, TcpStream),
    Block(Stall),
    Stop,
}

struct LoopHandle {
    layer: Layer,
    commands: Sender<Command>,
    waker: Waker,
    thread: JoinHandle<io::Result<()>>,
}

impl LoopHandle {
    fn send_command(&self, command: Command) -> io::Result<()> {
        if self.commands.send(command).is_err() {
            return Err(io::Error::other(format!("the loop for {} has exited", self.layer)));
        }
        self.waker.wake()
    }
}

pub struct MioServer(Vec<LoopHandle>);

impl MioServer {
    pub fn start(load: Load, recorder: Recorder) -> io::Result<Self> {
        let spawn_loop = |layer| {
            let poll = Poll::new()?;
            let waker = Waker::new(poll.registry(), WAKER)?;
            let (commands, receiver) = mpsc::channel();
            let recorder = recorder.clone();
            let thread = thread::spawn(move || {
                let timeouts = build_timeouts(layer)?;
                EventLoop { poll, timeouts, sockets: HashMap::new(), recorder }.run(load, receiver)
            });
            Ok(LoopHandle { layer, commands, waker, thread })
        };
        Host::Mio.layers().into_iter().map(spawn_loop).collect::<io::Result<_>>().map(Self)
    }
}

impl Server for MioServer {
    fn add_peer(&self, layer: Layer, id: PeerId, socket: std::net::TcpStream) -> io::Result<()> {
        let handle = self.0.iter().find(|handle| handle.layer == layer);
        let handle = handle.expect("each layer of the host has a loop");
        handle.send_command(Command::AddPeer(id, TcpStream::from_std(socket)))
    }

    fn thread_count(&self) -> usize {
        self.0.len()
    }

    fn send_stall(&self, stall: &Stall) -> io::Result<()> {
        self.0.iter().try_for_each(|handle| handle.send_command(Command::Block(stall.clone())))
    }

    fn stop(self: Box<Self>) -> io::Result<()> {
        self.0.into_iter().try_for_each(|handle| {
            let result = handle.send_command(Command::Stop);
            handle.thread.join().expect("an event loop panicked").and(result)
        })
    }
}

struct EventLoop {
    poll: Poll,
    timeouts: Box<dyn IdleTimeouts>,
    sockets: HashMap<PeerId, TcpStream>,
    recorder: Recorder,
}

impl EventLoop {
    fn run(mut self, load: Load, commands: Receiver<Command>) -> io::Result<()> {
        let mut events = Events::with_capacity(EVENT_BATCH_SIZE);
        let mut idle_time = Duration::ZERO;
        loop {
            self.timeouts.poll(&mut self.poll, &mut events, idle_time)?;
            for event in &events {
                self.read_socket(event.token().0);
            }
            idle_time = load.run_slice();
            for command in commands.try_iter() {
                match command {
                    Command::AddPeer(id, socket) => self.add_peer(id, socket)?,
                    Command::Block(stall) => stall.block_thread(),
                    Command::Stop => return Ok(()),
                }
            }
            while let Some(id) = self.timeouts.pop_expired() {
                self.recorder.record_expiry(id);
                self.sockets.remove(&id);
            }
        }
    }

    fn add_peer(&mut self, id: PeerId, mut socket: TcpStream) -> io::Result<()> {
        self.poll.registry().register(&mut socket, Token(id), Interest::READABLE)?;
        self.sockets.insert(id, socket);
        self.recorder.record_read(id, 0, Instant::now());
        self.timeouts.watch(id)
    }

    fn read_socket(&mut self, id: PeerId) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        while let Ok(len @ 1..) = socket.read(&mut [0; 64]) {
            let now = Instant::now();
            if self.timeouts.touch(id) {
                self.recorder.record_read(id, len, now);
            }
        }
    }
}
