//! Sockets, connections, and the end of the process.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use scull::hosting::error;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

use crate::{Server, gate, grpc, http};

const MAX_HEADER_BYTES: usize = 16 << 10;
const MAX_STREAMS: u32 = 256;

pub fn bind(host: IpAddr, port: u16) -> scull::Result<TcpSocket> {
    let address = SocketAddr::new(host, port);
    let bound = || {
        let socket = if host.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this would let two servers share the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address).map(|()| socket)
    };
    bound().map_err(|cause: io::Error| error!(Option, "cannot listen on {address}: {cause}"))
}

/// Signals are caught from this call on.
#[cfg(unix)]
fn told_to_stop() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

#[cfg(windows)]
fn told_to_stop() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::windows::{ctrl_c, ctrl_shutdown};
    let (mut terminate, mut interrupt) = (ctrl_shutdown()?, ctrl_c()?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

async fn converse(stream: TcpStream, routes: Router, is_grpc: bool, patience: Duration, watcher: Watcher) {
    _ = stream.set_nodelay(true);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(patience));
    // A gRPC client that is alive answers the pings.
    stream.set_read_timeout(is_grpc.then_some(2 * patience));
    let (stream, service) = (TokioIo::new(Box::pin(stream)), TowerToHyperService::new(routes));
    if is_grpc {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(patience).keep_alive_timeout(patience);
        builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES as u32);
        builder.initial_stream_window_size(1 << 20).initial_connection_window_size(4 << 20).max_frame_size(1 << 18);
        _ = watcher.watch(builder.serve_connection(stream, service)).await;
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(patience);
        _ = watcher.watch(builder.serve_connection(stream, service)).await;
    }
}

pub async fn run(
    server: Arc<Server>,
    [http, grpc]: [TcpSocket; 2],
    announce: impl FnOnce([SocketAddr; 2]),
) -> io::Result<()> {
    let listeners: [TcpListener; 2] = [http.listen(4096)?, grpc.listen(4096)?];
    let routes = [gate::guard(http::routes(), &server, false), gate::guard(grpc::routes(), &server, true)];
    let (connections, shutdown) = (Arc::new(Semaphore::new(server.limits.connections)), GracefulShutdown::new());
    let (mut stop, patience) = (Box::pin(told_to_stop()?), server.limits.patience);
    announce([listeners[0].local_addr()?, listeners[1].local_addr()?]);
    loop {
        let (accepted, is_grpc) = tokio::select! {
            accepted = listeners[0].accept() => (accepted, false),
            accepted = listeners[1].accept() => (accepted, true),
            () = &mut stop => break,
        };
        match (accepted, connections.clone().try_acquire_owned()) {
            (Ok((stream, _)), Ok(permit)) => {
                let routes = routes[usize::from(is_grpc)].clone();
                let conversation = converse(stream, routes, is_grpc, patience, shutdown.watcher());
                tokio::spawn(async move { (conversation.await, drop(permit)) });
            }
            (Ok(_), Err(_)) => _ = server.metrics.dropped_connections.inc(),
            // Such as when the process has no descriptor left.
            (Err(_), _) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
    drop(listeners);
    tracing::info!("stopping once {} requests are answered", server.metrics.in_flight.get());
    let abandoned = async {
        while server.metrics.in_flight.get() > 0 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        tokio::time::sleep(patience).await;
    };
    tokio::select! { () = shutdown.shutdown() => {}, () = abandoned => {}, () = told_to_stop()? => {} }
    Ok(())
}
