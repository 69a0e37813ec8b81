//! Several sockets on one port, and how each packet finds its own.
//!
//! Socket 0 is for Raft and leases, and each I/O thread has one of the others. A connection id starts with [`MARK`] and
//! a socket's number, by which Linux steers the packet. The caller picks the first id, and so the thread; the later ones
//! name the socket that gave them out. Every other packet goes to socket 0.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use quinn_proto::{ConnectionId, ConnectionIdGenerator, HashedConnectionIdGenerator, InvalidCid};
use ring::rand::{SecureRandom, SystemRandom};

use crate::socket;

const MARK: u8 = 0x77;
const PREFIX_BYTES: usize = 2;
/// Callers name this many threads in turn, as they cannot know how many a node has. Most counts divide it.
const THREADS_NAMED: usize = 240;

/// The socket of another node that a connection goes to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Aim {
    Control,
    /// This I/O thread, modulo their number.
    Thread(usize),
}

/// Makes the connection ids of one socket, and knows those of all, also after a restart.
pub(crate) struct Ids {
    pub socket: u8,
    pub signed: HashedConnectionIdGenerator,
}

impl Aim {
    pub fn first_id(self) -> ConnectionId {
        let socket = match self {
            Self::Control => 0,
            Self::Thread(thread) => 1 + thread % THREADS_NAMED,
        };
        prefixed(socket as u8, &random::<16>())
    }
}

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        prefixed(self.socket, &self.signed.generate_cid())
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        let rest = id.get(PREFIX_BYTES..).filter(|_| id.len() == self.cid_len()).ok_or(InvalidCid)?;
        self.signed.validate(&ConnectionId::new(rest))
    }

    fn cid_len(&self) -> usize {
        PREFIX_BYTES + self.signed.cid_len()
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

pub(crate) fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    SystemRandom::new().fill(&mut bytes).expect("TLS needs the same random source");
    bytes
}

fn prefixed(socket: u8, rest: &[u8]) -> ConnectionId {
    ConnectionId::new(&[&[MARK, socket], rest].concat())
}

/// Takes a port for this process alone, as its first socket.
pub(crate) fn take(address: SocketAddr) -> io::Result<socket2::Socket> {
    let first = socket::open(address)?;
    first.bind(&address.into())?;
    Ok(first)
}

/// Adds a socket for each I/O thread. `first` allows sharing only now, so a second node's [`take`] still fails.
#[cfg(target_os = "linux")]
pub(crate) fn share(first: &socket2::Socket, threads: usize) -> io::Result<Vec<socket2::Socket>> {
    let address = first.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
    first.set_reuse_port(true)?;
    let another = |_| {
        let socket = socket::open(address)?;
        socket.set_reuse_port(true)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    let others = (0..threads).map(another).collect::<io::Result<_>>()?;
    let mut code = steering(threads as u32);
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // SAFETY: the option takes a `sock_fprog`, whose instructions outlive the call, in which the kernel copies them.
    unsafe { set_option(first, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program) }.map(|()| others)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn share(_: &socket2::Socket, _: usize) -> io::Result<Vec<socket2::Socket>> {
    Err(io::Error::other("only Linux can steer packets"))
}

/// Stops the system from merging a sender's packets, which may be for several sockets and would all go to the first.
pub(crate) fn keep_packets_apart(_socket: &socket2::Socket) {
    // SAFETY: the option takes an int. It fails only on a kernel that merges none.
    #[cfg(target_os = "linux")]
    let _ = unsafe { set_option(_socket, libc::SOL_UDP, libc::UDP_GRO, &0i32) };
}

/// A classic BPF program that is given a QUIC packet, and returns its socket. Reading past the end returns 0.
#[cfg(target_os = "linux")]
fn steering(threads: u32) -> [libc::sock_filter; 14] {
    use libc::{BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET};
    use libc::{BPF_LD, BPF_LDX, BPF_MOD, BPF_RET, BPF_SUB};
    const LONG_HEADER: u32 = 0x80;
    let skip = |test: u32, k, jt, jf| libc::sock_filter { code: (BPF_JMP | test) as u16, jt, jf, k };
    let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    [
        // The id starts at byte 1 of a short header, and byte 6 of a long one.
        step(BPF_LDX | BPF_IMM, 1),
        step(BPF_LD | BPF_B | BPF_ABS, 0),
        skip(BPF_JSET, LONG_HEADER, 0, 1),
        step(BPF_LDX | BPF_IMM, 6),
        step(BPF_LD | BPF_B | BPF_IND, 0),
        skip(BPF_JEQ, MARK.into(), 1, 0),
        step(BPF_RET, 0),
        step(BPF_LD | BPF_B | BPF_IND, 1),
        skip(BPF_JEQ, 0, 0, 1),
        step(BPF_RET, 0),
        step(BPF_ALU | BPF_SUB, 1),
        step(BPF_ALU | BPF_MOD, threads),
        step(BPF_ALU | BPF_ADD, 1),
        step(BPF_RET | BPF_A, 0),
    ]
}

/// # Safety
///
/// `value` must be what the option takes, and any pointer in it must be valid.
#[cfg(target_os = "linux")]
unsafe fn set_option<T>(socket: &socket2::Socket, level: i32, name: i32, value: &T) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let (pointer, bytes) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the descriptor is open, and the pointer is good for that many bytes.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, bytes) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
