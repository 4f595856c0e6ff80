//! Reads a request for inference: JSON, and perhaps binary tensors behind it.

use std::io::Read;

use axum::http::{HeaderMap, header};
use bytes::Bytes;
use flate2::read::{GzDecoder, ZlibDecoder};
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::JSON_LENGTH;
use crate::batcher::Array;
use crate::budget::Lease;
use crate::gate::converting;
use crate::inference::{Announced, Numbers, Wanted, refuse_extension};
use crate::refusal::{Outcome, Refusal, refuse};

#[derive(Deserialize)]
struct Header<'a> {
    id: Option<String>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    inputs: Vec<Input<'a>>,
    outputs: Option<Vec<Output>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Vec<i64>,
    parameters: Option<Parameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<Parameters>,
}

/// Of the request, an input or an output. The protocol lets a server pass over those that it does not know.
#[derive(Default, Deserialize)]
struct Parameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    binary_data_output: Option<bool>,
    classification: Option<usize>,
    shared_memory_region: Option<IgnoredAny>,
    sequence_id: Option<IgnoredAny>,
}

/// What the answer is to be like.
pub struct Asked {
    pub id: Option<String>,
    pub wanted: Vec<Wanted>,
    /// For each of those.
    pub binary: Vec<bool>,
    pub all_binary: bool,
}

fn checked(parameters: Option<Parameters>) -> Outcome<Parameters> {
    let own = parameters.unwrap_or_default();
    refuse_extension(own.shared_memory_region.is_some(), "shared_memory_region")?;
    refuse_extension(own.sequence_id.is_some(), "sequence_id").map(|()| own)
}

/// `data` may be flat or nested.
impl<'de> Visitor<'de> for &mut Numbers {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a list of numbers")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.visit_u64(value.into())
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.push_integer(value.into()).map_err(E::custom)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.push_integer(value.into()).map_err(E::custom)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.push_float(value).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Numbers {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

fn decompressed(headers: &HeaderMap, body: Bytes, most: usize, lease: &mut Lease) -> Outcome<Bytes> {
    let decoder: Box<dyn Read> = match headers.get(header::CONTENT_ENCODING).map(|own| own.as_bytes()) {
        None | Some(b"identity") => return Ok(body),
        Some(b"gzip") => Box::new(GzDecoder::new(&*body)),
        Some(b"deflate") => Box::new(ZlibDecoder::new(&*body)),
        Some(_) => refuse!(UNSUPPORTED_MEDIA_TYPE, "a request may be compressed with gzip or deflate"),
    };
    let (mut decoder, mut plain) = (decoder.take(0), Vec::new());
    converting(usize::MAX, || {
        loop {
            decoder.set_limit(1 << 20);
            match decoder.read_to_end(&mut plain) {
                Err(cause) => refuse!(BAD_REQUEST, "the request cannot be decompressed: {cause}"),
                Ok(_) if plain.len() > most => refuse!(PAYLOAD_TOO_LARGE, "the request has more than {most} bytes"),
                Ok(0) => return Ok(plain.into()),
                Ok(count) => lease.grow(count)?,
            }
        }
    })
}

pub fn read(headers: &HeaderMap, body: Bytes, most: usize, lease: &mut Lease) -> Outcome<(Vec<Array>, Asked)> {
    let mut rest = decompressed(headers, body, most, lease)?;
    let length = headers.get(JSON_LENGTH).map_or(Some(rest.len()), |own| own.to_str().ok()?.parse().ok());
    let Some(length) = length.filter(|length| (1..=rest.len()).contains(length)) else {
        refuse!(BAD_REQUEST, "the request has no JSON, or Inference-Header-Content-Length does not fit its body");
    };
    let json = rest.split_to(length);
    converting(length, || parse(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json), rest, lease))
}

fn parse(json: &[u8], mut rest: Bytes, lease: &mut Lease) -> Outcome<(Vec<Array>, Asked)> {
    let header: Header = serde_json::from_slice(json).map_err(|cause| Refusal::bad(format!("bad request: {cause}")))?;
    let mut inputs = Vec::new();
    for Input { name, datatype, shape, parameters, data } in header.inputs {
        let input = Announced::new(name, &datatype, &shape)?;
        let name = &input.name;
        let bytes = match (checked(parameters)?.binary_data_size, data) {
            (Some(size), None) if size <= rest.len() => rest.split_to(size),
            (Some(size), None) => refuse!(BAD_REQUEST, "the body ends within the {size} bytes of input '{name}'"),
            (None, Some(data)) => {
                let mut numbers = Numbers::new(input.dtype);
                let read = numbers.deserialize(&mut serde_json::Deserializer::from_str(data.get()));
                read.map_err(|cause| Refusal::bad(format!("the data of input '{name}': {cause}")))?;
                numbers.finish().and_then(|bytes| lease.grow(bytes.len()).map(|()| bytes))?
            }
            _ => refuse!(BAD_REQUEST, "input '{name}' needs either data or a binary_data_size"),
        };
        inputs.push(input.filled(bytes)?);
    }
    if !rest.is_empty() {
        refuse!(BAD_REQUEST, "the body has {} bytes that belong to no input", rest.len());
    }
    let all_binary = checked(header.parameters)?.binary_data_output.unwrap_or(false);
    let mut asked = Asked { id: header.id, wanted: Vec::new(), binary: Vec::new(), all_binary };
    for Output { name, parameters } in header.outputs.into_iter().flatten() {
        let own = checked(parameters)?;
        asked.wanted.push(Wanted { name, classes: own.classification.unwrap_or(0) });
        asked.binary.push(own.binary_data.unwrap_or(all_binary));
    }
    Ok((inputs, asked))
}
