//! `TimeoutLayer` in a real axum server.

#[path = "../../support/http.rs"]
mod http;

use std::future::pending;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use axum::error_handling::HandleErrorLayer;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{BoxError, Router};
use shardwheel::time::Elapsed;
use shardwheel::tokio::TimeoutLayer;
use tokio::net::TcpListener;
use tower::ServiceBuilder;

use crate::http::http_get;

const TIMEOUT: Duration = Duration::from_millis(100);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn timeout_layer_fails_only_slow_handlers() {
    let on_error = async |error: BoxError| {
        assert!(error.is::<Elapsed>());
        StatusCode::REQUEST_TIMEOUT
    };
    let busy = async || {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    };
    let layers = ServiceBuilder::new()
        .layer(HandleErrorLayer::new(on_error))
        .layer(TimeoutLayer::new(TIMEOUT));
    let app = Router::new()
        .route("/quick", get(tokio::task::yield_now))
        .route("/stuck", get(pending::<()>))
        .route("/busy", get(async move || -> () { busy().await }))
        .layer(layers);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());

    assert!(http_get(server, "/quick").starts_with("HTTP/1.1 200"));
    for path in ["/stuck", "/busy"] {
        let start_time = Instant::now();
        assert!(http_get(server, path).starts_with("HTTP/1.1 408"));
        assert!(start_time.elapsed() >= TIMEOUT);
    }
}
