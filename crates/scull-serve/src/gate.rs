//! What every request passes: the token, the limits on its body, the log and the counts.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use prometheus_client::metrics::gauge::Gauge;
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use crate::budget::Lease;
use crate::refusal::{Outcome, Refusal, refuse};
use crate::{Server, grpc, http, ocr};

/// These need no token, and answer under any load. They tell nothing of the models.
const OPEN: [&str; 8] = [
    "/",
    "/page.js",
    "/page.css",
    "/health",
    "/v2/health/live",
    "/v2/health/ready",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
];
/// A body this short is not counted.
const FREE_BYTES: usize = 256;
/// More than this is converted on a thread of its own, so that it holds up no other connection.
const LARGE_BYTES: usize = 1 << 16;

/// A request's whole body, as the gate hands it on.
#[derive(Clone)]
pub struct Received(pub Bytes);

pub fn guard(routes: Router<Arc<Server>>, server: &Arc<Server>, is_grpc: bool) -> Router {
    routes.layer(from_fn_with_state((server.clone(), is_grpc), pass)).with_state(server.clone())
}

/// For work whose time grows with `bytes`.
pub fn converting<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > LARGE_BYTES { tokio::task::block_in_place(work) } else { work() }
}

struct Counted(Gauge);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    given.is_some_and(|(scheme, own)| scheme.eq_ignore_ascii_case(b"bearer ") && own.ct_eq(token.as_bytes()).into())
}

async fn receive(body: &mut Body, most: usize, lease: &mut Lease) -> Outcome<Bytes> {
    let (mut parts, mut length) = (BytesMut::new(), 0);
    loop {
        if length as u64 + body.size_hint().lower() > most as u64 {
            refuse!(PAYLOAD_TOO_LARGE, "the request has more than {most} bytes");
        }
        let Some(frame) = body.frame().await else { return Ok(parts.freeze()) };
        let part = frame.map_err(|_| Refusal::bad("the request was cut off"))?.into_data().unwrap_or_default();
        length += part.len();
        if length > FREE_BYTES {
            lease.grow(part.len())?;
        }
        parts.extend_from_slice(&part);
    }
}

async fn admit(server: &Server, route: &str, request: &mut Request) -> Outcome<Lease> {
    let (mut lease, is_open) = (server.budget.lease(), OPEN.contains(&route));
    if !is_open && server.token.as_ref().is_some_and(|token| !has_token(request.headers(), token)) {
        refuse!(UNAUTHORIZED, "this server needs its token, as `Authorization: Bearer TOKEN`");
    }
    if route.to_ascii_lowercase().ends_with("infer") {
        lease.grow(0)?;
    }
    let (most, patience) = (if is_open { FREE_BYTES } else { server.limits.body_bytes }, server.limits.patience);
    let Ok(body) = timeout(patience, receive(request.body_mut(), most, &mut lease)).await else {
        refuse!(REQUEST_TIMEOUT, "the request did not arrive within {} seconds", patience.as_secs_f32());
    };
    request.extensions_mut().insert(Received(body?));
    Ok(lease)
}

async fn pass(State((server, is_grpc)): State<(Arc<Server>, bool)>, mut request: Request, next: Next) -> Response {
    let (start, matched) = (Instant::now(), request.extensions().get::<MatchedPath>().cloned());
    // The pattern, which has none of the client's words.
    let route = matched.as_ref().map_or("other", MatchedPath::as_str);
    server.metrics.in_flight.inc();
    let _counted = Counted(server.metrics.in_flight.clone());
    let response = match admit(&server, route, &mut request).await {
        Ok(_lease) => next.run(request).await,
        Err(refusal) => {
            // A client that is still sending would see a reset in place of the answer.
            let mut rest = request.into_body();
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            if refusal.status != axum::http::StatusCode::REQUEST_TIMEOUT {
                tokio::spawn(timeout(server.limits.patience, discard));
            }
            match route {
                _ if is_grpc => grpc::status(refusal).into_http(),
                ocr::ROUTE => ocr::refused(refusal, None),
                _ => http::refused(refusal),
            }
        }
    };
    let status = if is_grpc { grpc::code_name(response.headers()) } else { response.status().as_u16().to_string() };
    tracing::info!("{route} {status} in {:.2} ms", start.elapsed().as_secs_f64() * 1e3);
    server.metrics.answered(route, status, start.elapsed());
    let (budget, length) = (server.budget.clone(), response.body().size_hint().exact());
    let mut response =
        response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(|data| budget.counting(data)))));
    response.headers_mut().extend(length.filter(|_| !is_grpc).map(|length| (header::CONTENT_LENGTH, length.into())));
    response
}
