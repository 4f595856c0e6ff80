//! The protocol over HTTP: its routes, and all but inference itself.

mod request;
mod response;

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use scull::TensorInfo;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gate::Received;
use crate::inference::{self, EXTENSIONS, datatype, declared_shape};
use crate::refusal::{Outcome, Refusal};
use crate::{Server, ocr};

/// The length of the JSON that comes before binary tensors.
const JSON_LENGTH: &str = "inference-header-content-length";

type Shared = State<Arc<Server>>;

#[derive(Deserialize)]
struct Named {
    name: String,
    #[serde(default)]
    version: String,
}

pub fn routes() -> Router<Arc<Server>> {
    let of_model = Router::new()
        .route("/", get(metadata))
        .route("/ready", get(ready))
        .route("/config", get(configuration))
        .route("/infer", post(infer));
    let about = json!({"name": "scull", "version": env!("CARGO_PKG_VERSION"), "extensions": EXTENSIONS});
    ocr::routes()
        .route("/v2", get(async move || reply(&about)))
        .route("/v2/health/live", get(async || reply(&json!({"live": true}))))
        .route("/v2/health/ready", get(async || reply(&json!({"ready": true}))))
        .route("/v2/repository/index", post(index))
        .route("/metrics", get(metrics))
        .nest("/v2/models/{name}", of_model.clone())
        .nest("/v2/models/{name}/versions/{version}", of_model)
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "there is no such route"))
}

pub fn reply(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// With the headers that its status asks for.
pub fn with_status(status: StatusCode, mut response: Response) -> Response {
    *response.status_mut() = status;
    let extra = match status {
        StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::REQUEST_TIMEOUT => Some((header::CONNECTION, "close")),
        _ => None,
    };
    response.headers_mut().extend(extra.map(|(name, value)| (name, header::HeaderValue::from_static(value))));
    response
}

pub fn refused(refusal: Refusal) -> Response {
    with_status(refusal.status, reply(&json!({"error": refusal.message})))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        refused(self)
    }
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    server.metrics.held_bytes.set(server.budget.held() as i64);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], server.metrics.text())
}

async fn index(State(server): Shared) -> Response {
    let all = server.models.all();
    let rows = all.values().flatten();
    reply(
        &rows
            .map(|own| json!({"name": own.name, "version": own.found.version.to_string(), "state": "READY"}))
            .collect(),
    )
}

async fn ready(State(server): Shared, Path(named): Path<Named>) -> Outcome<Response> {
    server.models.get(&named.name, &named.version).map(|_| reply(&json!({"name": named.name, "ready": true})))
}

async fn metadata(State(server): Shared, Path(Named { name, version }): Path<Named>) -> Outcome<Response> {
    let model = &server.models.get(&name, &version)?.model;
    let port =
        |own: &TensorInfo| json!({"name": own.name, "datatype": datatype(own.dtype).0, "shape": declared_shape(own)});
    let [inputs, outputs] = [model.inputs(), model.outputs()].map(|ports| Value::from_iter(ports.iter().map(port)));
    let versions = server.models.versions(&name);
    Ok(reply(&json!({"name": name, "versions": versions, "platform": "scull", "inputs": inputs, "outputs": outputs})))
}

async fn configuration(State(server): Shared, Path(Named { name, version }): Path<Named>) -> Outcome<Response> {
    let served = server.models.get(&name, &version)?;
    let (batch, model) = (served.max_batch_size(), &served.model);
    let port = |own: &TensorInfo| {
        let dims = Vec::from_iter(declared_shape(own).into_iter().skip(usize::from(batch > 0)));
        let format = served.found.config.formats.get(&own.name).map_or("FORMAT_NONE", String::as_str);
        json!({"name": own.name, "data_type": format!("TYPE_{}", datatype(own.dtype).0), "dims": dims, "format": format})
    };
    let [input, output] = [model.inputs(), model.outputs()].map(|ports| Value::from_iter(ports.iter().map(port)));
    Ok(reply(&json!({"name": name, "platform": "scull", "max_batch_size": batch, "input": input, "output": output})))
}

async fn infer(
    State(server): Shared,
    Path(named): Path<Named>,
    headers: HeaderMap,
    Extension(Received(body)): Extension<Received>,
) -> Outcome<Response> {
    let served = server.models.get(&named.name, &named.version)?;
    let mut lease = server.budget.lease();
    let (inputs, asked) = request::read(&headers, body, server.limits.body_bytes, &mut lease)?;
    let outputs = inference::infer(&served, inputs, &asked.wanted).await?;
    response::write(&served, &asked, &outputs)
}
