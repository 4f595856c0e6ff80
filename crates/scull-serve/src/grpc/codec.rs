//! Protobuf for tonic, with a bound on a request's fields.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

/// An empty input takes two bytes to send and hundreds to hold.
const MAX_FIELDS: usize = 30_000;

pub struct Protobuf<In, Out>(PhantomData<fn(In) -> Out>);

impl<In, Out> Protobuf<In, Out> {
    pub const NEW: Self = Self(PhantomData);
}

impl<In: Message + Default + 'static, Out: Message + 'static> Codec for Protobuf<In, Out> {
    type Encode = Out;
    type Decode = In;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::NEW
    }

    fn decoder(&mut self) -> Self {
        Self::NEW
    }
}

impl<In, Out: Message> Encoder for Protobuf<In, Out> {
    type Item = Out;
    type Error = Status;

    fn encode(&mut self, message: Out, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        message.encode(buffer).map_err(|cause| Status::internal(cause.to_string()))
    }
}

impl<In: Message + Default, Out> Decoder for Protobuf<In, Out> {
    type Item = In;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<In>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        let mut rest = &bytes[..];
        let skip = |()| {
            let (tag, kind) = decode_key(&mut rest).ok()?;
            skip_field(kind, tag, &mut rest, DecodeContext::default()).ok()
        };
        if std::iter::repeat(()).map_while(skip).nth(MAX_FIELDS).is_some() {
            return Err(Status::invalid_argument(format!("the request has more than {MAX_FIELDS} fields")));
        }
        In::decode(bytes).map(Some).map_err(|cause| Status::invalid_argument(cause.to_string()))
    }
}
