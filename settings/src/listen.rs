//! Opens the socket that a `listen` setting names. `[::]` means every address of either family.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// The accept queue is long enough for a proxy to open all its connections at once.
const BACKLOG: i32 = 4096;

/// The address that [`listen`] binds: on a kernel without IPv6, `[::]` becomes `0.0.0.0`.
pub fn bound_address(address: SocketAddr) -> SocketAddr {
    let is_any_ipv6 = address.is_ipv6() && address.ip().is_unspecified();
    if is_any_ipv6 && Socket::new(Domain::IPV6, Type::STREAM, None).is_err() {
        return (Ipv4Addr::UNSPECIFIED, address.port()).into();
    }
    address
}

/// Opens a non-blocking listening socket.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let address = bound_address(address);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
