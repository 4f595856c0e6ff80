//! Writes the answer to a request for inference. Binary tensors are sent from where the run left them.

use std::convert::Infallible;
use std::fmt::Write;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use scull::DType;
use serde_json::{Value, json};

use super::JSON_LENGTH;
use super::request::Asked;
use crate::batcher::Array;
use crate::gate::converting;
use crate::inference::{Output, floats};
use crate::models::Served;
use crate::refusal::Outcome;

/// Shorter tensors are copied behind the JSON, so that a small answer is one packet.
const COPIED_BYTES: usize = 1 << 14;

/// JSON has no word for an infinity or a NaN. They are written as Python and `tritonclient` read them.
fn write_numbers(array: &Array, text: &mut String) -> Outcome<()> {
    text.push('[');
    if array.dtype.is_float() {
        for value in floats(array)? {
            _ = match value {
                f64::INFINITY => write!(text, "Infinity,"),
                f64::NEG_INFINITY => write!(text, "-Infinity,"),
                _ if array.dtype == DType::F64 => write!(text, "{value:?},"),
                _ => write!(text, "{:?},", value as f32),
            };
        }
    } else {
        let is_signed = matches!(array.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        for element in array.bytes.chunks(array.dtype.size()) {
            let mut wide = [if is_signed && element[element.len() - 1] > 127 { 255 } else { 0 }; 16];
            wide[..element.len()].copy_from_slice(element);
            _ = match array.dtype {
                DType::Bool => write!(text, "{},", wide[0] != 0),
                _ => write!(text, "{},", i128::from_le_bytes(wide)),
            };
        }
    }
    close(text, "]");
    Ok(())
}

fn close(text: &mut String, mark: &str) {
    text.truncate(text.trim_end_matches(',').len());
    text.push_str(mark);
}

/// Writes an object, and leaves it open for one more field.
fn open(text: &mut String, object: &Value, field: &str) {
    _ = write!(text, "{object}");
    text.pop();
    _ = write!(text, ",\"{field}\":");
}

pub fn write(served: &Served, asked: &Asked, outputs: &[Output]) -> Outcome<Response> {
    let (mut text, mut parts) = (String::new(), Vec::new());
    let mut head = json!({"model_name": served.name, "model_version": served.found.version.to_string()});
    asked.id.iter().for_each(|id| head["id"] = json!(id));
    open(&mut text, &head, "outputs");
    text.push('[');
    for (index, output) in outputs.iter().enumerate() {
        let (name, datatype, shape) = output.description();
        let description = json!({"name": name, "datatype": datatype, "shape": shape});
        let is_binary = asked.binary.get(index).copied().unwrap_or(asked.all_binary);
        open(&mut text, &description, if is_binary { "parameters" } else { "data" });
        match output {
            _ if is_binary => {
                let bytes = output.raw();
                _ = write!(text, "{}", json!({"binary_data_size": bytes.len()}));
                parts.push(bytes);
            }
            Output::Plain(array) => converting(4 * array.bytes.len(), || write_numbers(array, &mut text))?,
            Output::Classes { texts, .. } => _ = write!(text, "{}", json!(texts)),
        }
        text.push_str("},");
    }
    close(&mut text, "]}");
    if parts.is_empty() {
        return Ok(([(header::CONTENT_TYPE, "application/json")], text).into_response());
    }
    let (json_length, length) = (text.len(), text.len() + parts.iter().map(Bytes::len).sum::<usize>());
    parts.insert(0, text.into());
    let body = match length {
        ..COPIED_BYTES => Body::from(parts.concat()),
        _ => Body::from_stream(futures_util::stream::iter(parts.into_iter().map(Ok::<_, Infallible>))),
    };
    let lengths = [(JSON_LENGTH, json_length), ("content-length", length)];
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], lengths, body).into_response())
}
