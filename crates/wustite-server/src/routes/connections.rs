//! Accepts connections, and ends those that idle or whose client has left.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::socket::{Socket, client_left};
use crate::Settings;

/// Connections beyond one for each place in the queue. Further ones wait in the system's backlog.
const SPARE_CONNECTIONS: usize = 4096;
/// The most that a connection buffers in each direction, and that a request's first line and headers may take.
/// Release 1 took nearly this much, so it cannot be lowered.
const BUFFER_BYTES: usize = 512 << 10;

/// Serves until `closing` ends, and then until the responses that have begun are out.
pub async fn accept(mut listener: TcpListener, router: Router, settings: Settings, closing: impl Future<Output = ()>) {
    let places = Arc::new(Semaphore::new(settings.max_queue + SPARE_CONNECTIONS));
    let (shutdown, mut closing) = (GracefulShutdown::new(), pin!(closing));
    loop {
        // axum's `accept` rides out errors such as a full file table.
        let next = async { (places.clone().acquire_owned().await, Listener::accept(&mut listener).await) };
        let (place, (stream, _)) = tokio::select! {
            next = next => next,
            () = &mut closing => break,
        };
        let connection = serve(stream, router.clone(), settings.client_timeout, shutdown.watcher());
        tokio::spawn(async move { (connection.await, drop(place)) });
    }
    drop(listener);
    shutdown.shutdown().await;
}

async fn serve(stream: TcpStream, router: Router, patience: Duration, shutdown: Watcher) {
    // Otherwise each token waits for the one before it to be acknowledged.
    _ = stream.set_nodelay(true);
    let stream = Arc::new(stream);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(patience)
        .max_buf_size(BUFFER_BYTES)
        .max_header_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(Socket::new(stream.clone(), patience)), TowerToHyperService::new(router));
    tokio::select! {
        _ = shutdown.watch(connection) => {}
        () = client_left(&stream) => {}
    }
}
