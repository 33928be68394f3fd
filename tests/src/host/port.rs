//! Loopback ports that nobody else will take, even while their server is down.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;

use tokio::net::TcpSocket;

/// With their cluster bus ports, these lie below the range that kernels give to outgoing
/// connections.
const CANDIDATES: Range<u16> = 12_000..22_000;
pub(crate) const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// A TCP port on 127.0.0.1, reserved against every other test process until it is dropped.
///
/// The reservation is the UDP port of the same number, which the kernel hands to one process
/// at a time and takes back when that process dies.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claims: [UdpSocket; 2],
}

impl Port {
    /// Reserves a port on which nothing listens.
    pub fn reserve() -> Self {
        (0..1_000)
            .find_map(|_| {
                let number = fastrand::u16(CANDIDATES);
                let _claims = [claim(number)?, claim(number + CLUSTER_BUS_OFFSET)?];
                Some(Self { number, _claims })
            })
            .expect("no free loopback port")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }
}

fn claim(number: u16) -> Option<UdpSocket> {
    let address = (Ipv4Addr::LOCALHOST, number);
    let claim = UdpSocket::bind(address).ok()?;
    // Bound but never listening, so a copy held by a child between fork and exec blocks nobody.
    let trial = TcpSocket::new_v4().ok()?;
    trial.set_reuseaddr(true).ok()?;
    trial.bind(address.into()).ok()?;
    Some(claim)
}
