//! Lets two nodes that keep calling each other do so over one connection. A node's requests then share packets with
//! its answers to the other's, and a packet costs far more than what it carries.
//!
//! The node with the lower id offers the connection that it made, by allowing streams on it. The other takes it in place
//! of its own if both lead to the same socket. Where they do not, as behind a NAT, each keeps its own.

use std::net::SocketAddr;

use foldhash::HashMap;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};

/// The offers that one socket has had and not yet taken, by where they came from.
#[derive(Default)]
pub(crate) struct Offers(Mutex<HashMap<SocketAddr, Offer>>);

struct Offer {
    opened: Opened,
    /// It counts only once more packets than this have come on it.
    doubted_at: u64,
}

/// A connection, and the stream that its calls will share.
pub(crate) struct Opened {
    pub connection: Connection,
    pub stream: (SendStream, RecvStream),
}

impl Opened {
    /// Waits until the other end allows a stream. None if the connection ends first.
    pub async fn on(connection: Connection) -> Option<Self> {
        Some(Self { stream: connection.open_bi().await.ok()?, connection })
    }
}

impl Offers {
    /// Holds a node's connection on offer, if the node ever makes one, until the connection ends.
    pub async fn hold(&self, connection: &Connection) {
        let Some(opened) = Opened::on(connection.clone()).await else { return };
        let from = connection.remote_address();
        self.0.lock().insert(from, Offer { opened, doubted_at: 0 });
        connection.closed().await;
        let mut offers = self.0.lock();
        if offers.get(&from).is_some_and(|offer| offer.opened.connection.stable_id() == connection.stable_id()) {
            offers.remove(&from);
        }
    }

    /// Holds an offer back until it is next heard from, as it may be from before its node started again.
    pub fn doubt(&self, from: SocketAddr) {
        if let Some(offer) = self.0.lock().get_mut(&from) {
            offer.doubted_at = offer.packets();
        }
    }

    pub fn take(&self, from: SocketAddr) -> Option<Opened> {
        let mut offers = self.0.lock();
        offers.get(&from).filter(|offer| offer.packets() > offer.doubted_at)?;
        offers.remove(&from).map(|offer| offer.opened)
    }
}

impl Offer {
    fn packets(&self) -> u64 {
        self.opened.connection.stats().udp_rx.datagrams
    }
}
