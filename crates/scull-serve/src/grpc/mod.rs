//! The protocol over gRPC.

mod codec;
mod messages;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{MethodRouter, post};
use prost::Message;
use scull::TensorInfo;
use tonic::codec::CompressionEncoding::{Deflate, Gzip};
use tonic::server::Grpc;
use tonic::{Code, Status};

use crate::Server;
use crate::batcher::Array;
use crate::gate::{Received, converting};
use crate::inference::{self, Announced, EXTENSIONS, Numbers, datatype, declared_shape, refuse_extension};
use crate::refusal::{Outcome, Refusal, refuse};
use codec::Protobuf;
use messages::*;

pub fn status(refusal: Refusal) -> Status {
    let code = match refusal.status {
        StatusCode::BAD_REQUEST => Code::InvalidArgument,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
        StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
        StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
        _ => Code::Internal,
    };
    Status::new(code, refusal.message)
}

/// A failure's status is among the headers, and success comes after the answer.
pub fn code_name(headers: &HeaderMap) -> String {
    format!("{:?}", headers.get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes())))
}

fn unary<In, Out, Answer>(answer: fn(Arc<Server>, In) -> Answer) -> MethodRouter<Arc<Server>>
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Answer: Future<Output = Outcome<Out>> + Send + 'static,
{
    post(move |State(server): State<Arc<Server>>, mut request: Request| async move {
        let body = request.extensions_mut().remove::<Received>().map(|own| own.0).unwrap_or_default();
        let grpc = Grpc::new(Protobuf::NEW).accept_compressed(Gzip).accept_compressed(Deflate);
        let mut grpc = grpc.max_decoding_message_size(server.limits.body_bytes);
        let service = tower::service_fn(move |request: tonic::Request<In>| {
            let answer = answer(server.clone(), request.into_inner());
            async move { answer.await.map(tonic::Response::new).map_err(status) }
        });
        grpc.unary(service, request.map(|_| Body::from(body))).await
    })
}

pub fn routes() -> Router<Arc<Server>> {
    let is_up = |_, ()| async { Ok(Flag { value: true }) };
    let methods = Router::new()
        .route("/ServerLive", unary(is_up))
        .route("/ServerReady", unary(is_up))
        .route("/ServerMetadata", unary(about))
        .route("/ModelReady", unary(ready))
        .route("/ModelMetadata", unary(metadata))
        .route("/ModelConfig", unary(configuration))
        .route("/RepositoryIndex", unary(index))
        .route("/ModelInfer", unary(infer));
    let unknown = async || Status::unimplemented("Scull lacks this method").into_http::<Body>();
    Router::new().nest("/inference.GRPCInferenceService", methods).fallback(unknown)
}

async fn about(_: Arc<Server>, (): ()) -> Outcome<ServerMetadata> {
    let extensions = EXTENSIONS.map(String::from).into();
    Ok(ServerMetadata { name: "scull".into(), version: env!("CARGO_PKG_VERSION").into(), extensions })
}

async fn ready(server: Arc<Server>, named: Named) -> Outcome<Flag> {
    Ok(Flag { value: server.models.get(&named.name, &named.version).is_ok() })
}

async fn index(server: Arc<Server>, (): ()) -> Outcome<Index> {
    let all = server.models.all();
    let rows = all.values().flatten().map(|own| (own.name.clone(), own.found.version.to_string()));
    Ok(Index { models: rows.map(|(name, version)| IndexRow { name, version, state: "READY".into() }).collect() })
}

fn described(name: &str, datatype: &str, shape: Vec<i64>) -> Tensor {
    Tensor { name: name.into(), datatype: datatype.into(), shape, ..Tensor::default() }
}

async fn metadata(server: Arc<Server>, Named { name, version }: Named) -> Outcome<ModelMetadata> {
    let model = &server.models.get(&name, &version)?.model;
    let port = |own: &TensorInfo| described(&own.name, datatype(own.dtype).0, declared_shape(own));
    let [inputs, outputs] = [model.inputs(), model.outputs()].map(|ports| ports.iter().map(port).collect());
    Ok(ModelMetadata { versions: server.models.versions(&name), name, platform: "scull".into(), inputs, outputs })
}

async fn configuration(server: Arc<Server>, Named { name, version }: Named) -> Outcome<ConfigResponse> {
    let served = server.models.get(&name, &version)?;
    let batch = served.max_batch_size();
    let output = |own: &TensorInfo| {
        let dims = declared_shape(own).into_iter().skip(usize::from(batch > 0)).collect();
        ConfigOutput { name: own.name.clone(), data_type: datatype(own.dtype).1, dims }
    };
    let input = |ConfigOutput { name, data_type, dims }| {
        let given = served.found.config.formats.get(&name).map(String::as_str);
        let format = ["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"].into_iter().position(|own| Some(own) == given);
        ConfigInput { name, data_type, format: format.unwrap_or(0) as i32, dims }
    };
    let config = Config {
        name,
        platform: "scull".into(),
        max_batch_size: batch.try_into().unwrap_or(i32::MAX),
        inputs: served.model.inputs().iter().map(output).map(input).collect(),
        outputs: served.model.outputs().iter().map(output).collect(),
    };
    Ok(ConfigResponse { config: Some(config) })
}

fn check(parameters: &BTreeMap<String, Parameter>) -> Outcome<()> {
    let is_set = |name| parameters.get(name).is_some_and(|own| *own != Parameter::default());
    ["shared_memory_region", "sequence_id"].into_iter().try_for_each(|name| refuse_extension(is_set(name), name))
}

fn from_contents(input: Announced, own: Contents) -> Outcome<Array> {
    let mut numbers = Numbers::new(input.dtype);
    let mut integers = (own.bools.into_iter().map(i128::from))
        .chain(own.ints.into_iter().map(i128::from))
        .chain(own.int64s.into_iter().map(i128::from))
        .chain(own.uints.into_iter().map(i128::from))
        .chain(own.uint64s.into_iter().map(i128::from));
    let mut floats = own.fp32s.into_iter().map(f64::from).chain(own.fp64s);
    let read = integers.try_for_each(|value| numbers.push_integer(value));
    let read = read.and_then(|()| floats.try_for_each(|value| numbers.push_float(value)));
    read.map_err(|cause| Refusal::bad(format!("input '{}': {cause}", input.name)))?;
    input.filled(numbers.finish()?)
}

async fn infer(server: Arc<Server>, request: InferRequest) -> Outcome<InferResponse> {
    let InferRequest { model_name, model_version, id, parameters, inputs, outputs, raw_inputs } = request;
    let served = server.models.get(&model_name, &model_version)?;
    check(&parameters)?;
    if !raw_inputs.is_empty() && raw_inputs.len() != inputs.len() {
        refuse!(BAD_REQUEST, "there are {} raw_input_contents for {} inputs", raw_inputs.len(), inputs.len());
    }
    let (mut raw, mut arrays, mut wanted) = (raw_inputs.into_iter(), Vec::new(), Vec::new());
    for Tensor { name, datatype, shape, parameters, contents } in inputs {
        let input = check(&parameters).and_then(|()| Announced::new(name, &datatype, &shape))?;
        arrays.push(match (raw.next(), contents.unwrap_or_default()) {
            (Some(bytes), _) => input.filled(bytes),
            (None, own) => converting(own.encoded_len(), || from_contents(input, own)),
        }?);
    }
    // They may be far larger than the body, which was compressed or held short numbers.
    let mut lease = server.budget.lease();
    lease.grow(arrays.iter().map(|array: &Array| array.bytes.len()).sum())?;
    for Wanted { name, parameters } in outputs {
        check(&parameters)?;
        let classes = parameters.get("classification").map_or(0, |own| own.uint64.max(own.int64.max(0) as u64));
        wanted.push(inference::Wanted { name, classes: classes as usize });
    }
    let outputs = inference::infer(&served, arrays, &wanted).await?;
    let tensor = |(name, datatype, shape): (_, _, &[usize])| {
        described(name, datatype, shape.iter().map(|&size| size as i64).collect())
    };
    Ok(InferResponse {
        model_name,
        model_version: served.found.version.to_string(),
        id,
        outputs: outputs.iter().map(|output| tensor(output.description())).collect(),
        raw_outputs: outputs.iter().map(inference::Output::raw).collect(),
    })
}
