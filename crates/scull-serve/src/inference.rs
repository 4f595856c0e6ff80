//! What the Open Inference Protocol means, over HTTP and gRPC alike.

use bytes::Bytes;
use scull::{DType, Tensor, TensorInfo};

use crate::batcher::Array;
use crate::models::Served;
use crate::refusal::{Outcome, Refusal, refuse};

pub const EXTENSIONS: [&str; 3] = ["binary_tensor_data", "classification", "model_configuration"];

/// With the protocol's names, and their numbers in Triton's `DataType`.
const TYPES: [(DType, &str, i32); 13] = [
    (DType::Bool, "BOOL", 1),
    (DType::U8, "UINT8", 2),
    (DType::U16, "UINT16", 3),
    (DType::U32, "UINT32", 4),
    (DType::U64, "UINT64", 5),
    (DType::I8, "INT8", 6),
    (DType::I16, "INT16", 7),
    (DType::I32, "INT32", 8),
    (DType::I64, "INT64", 9),
    (DType::F16, "FP16", 10),
    (DType::F32, "FP32", 11),
    (DType::F64, "FP64", 12),
    (DType::BF16, "BF16", 14),
];

pub fn datatype(dtype: DType) -> (&'static str, i32) {
    TYPES.iter().find(|(own, ..)| *own == dtype).map_or(("", 0), |&(_, name, number)| (name, number))
}

/// With -1 for a size that varies.
pub fn declared_shape(info: &TensorInfo) -> Vec<i64> {
    info.shape.iter().map(|size| size.map_or(-1, |size| size as i64)).collect()
}

/// An input whose elements have not been looked at. Nothing is allocated on its word.
pub struct Announced {
    pub name: String,
    pub dtype: DType,
    shape: Vec<usize>,
    length: usize,
}

impl Announced {
    pub fn new(name: String, datatype: &str, shape: &[i64]) -> Outcome<Self> {
        let Some(&(dtype, ..)) = TYPES.iter().find(|(_, own, _)| *own == datatype) else {
            refuse!(BAD_REQUEST, "input '{name}' has the datatype '{datatype}', which no model takes");
        };
        let Ok(shape) = shape.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>() else {
            refuse!(BAD_REQUEST, "input '{name}' has a negative size");
        };
        let length =
            Tensor::byte_size(dtype, &shape).map_err(|error| Refusal::bad(format!("input '{name}': {error}")))?;
        Ok(Self { name, dtype, shape, length })
    }

    pub fn filled(self, bytes: Bytes) -> Outcome<Array> {
        let Self { name, dtype, shape, length } = self;
        if bytes.len() != length {
            let (found, needed) = (bytes.len() as f64 / dtype.size() as f64, length / dtype.size());
            refuse!(BAD_REQUEST, "input '{name}' has {found} elements, and its shape {shape:?} needs {needed}");
        }
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            refuse!(BAD_REQUEST, "input '{name}' has a boolean that is neither 0 nor 1");
        }
        Ok(Array { name, dtype, shape, bytes })
    }
}

/// Gathers elements that come one by one as numbers.
pub struct Numbers {
    dtype: DType,
    floats: Vec<f64>,
    bytes: Vec<u8>,
}

impl Numbers {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, floats: Vec::new(), bytes: Vec::new() }
    }

    pub fn push_integer(&mut self, value: i128) -> Result<(), String> {
        let bits = if self.dtype == DType::Bool { 1 } else { 8 * self.dtype.size() };
        let is_signed = matches!(self.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let least = if is_signed { -(1 << (bits - 1)) } else { 0 };
        if self.dtype.is_float() {
            self.floats.push(value as f64);
        } else if (least..least + (1 << bits)).contains(&value) {
            self.bytes.extend_from_slice(&value.to_le_bytes()[..self.dtype.size()]);
        } else {
            return Err(format!("{value} is no {}", datatype(self.dtype).0));
        }
        Ok(())
    }

    pub fn push_float(&mut self, value: f64) -> Result<(), String> {
        if self.dtype.is_float() {
            self.floats.push(value);
        } else if value.fract() == 0.0 && value.abs() <= 2f64.powi(53) {
            self.push_integer(value as i128)?;
        } else {
            return Err(format!("{value} is no {}", datatype(self.dtype).0));
        }
        Ok(())
    }

    pub fn finish(self) -> Outcome<Bytes> {
        if !self.dtype.is_float() {
            return Ok(self.bytes.into());
        }
        Ok(Bytes::copy_from_slice(Tensor::from_f64(self.dtype, &[self.floats.len()], &self.floats)?.as_bytes()))
    }
}

pub struct Wanted {
    pub name: String,
    /// Asks for the best so many classes in its place, if it is not 0.
    pub classes: usize,
}

pub enum Output {
    Plain(Array),
    /// Of the datatype `BYTES`, each as `SCORE:INDEX` or `SCORE:INDEX:LABEL`.
    Classes {
        name: String,
        shape: Vec<usize>,
        texts: Vec<String>,
    },
}

impl Output {
    /// The name, the datatype and the shape.
    pub fn description(&self) -> (&str, &'static str, &[usize]) {
        match self {
            Self::Plain(array) => (&array.name, datatype(array.dtype).0, &array.shape),
            Self::Classes { name, shape, .. } => (name, "BYTES", shape),
        }
    }

    pub fn raw(&self) -> Bytes {
        let texts = match self {
            Self::Plain(array) => return array.bytes.clone(),
            Self::Classes { texts, .. } => texts,
        };
        let mut bytes = Vec::new();
        for text in texts {
            bytes.extend((text.len() as u32).to_le_bytes());
            bytes.extend(text.as_bytes());
        }
        bytes.into()
    }
}

pub fn floats(array: &Array) -> Outcome<Vec<f64>> {
    Ok(Tensor::from_owner(array.dtype, &array.shape, array.bytes.clone())?.to_f64())
}

/// Triton's classification extension.
fn classify(served: &Served, array: &Array, count: usize) -> Outcome<Output> {
    let items = array.shape.first().copied().filter(|_| served.max_batch_size() > 0);
    let (scores, labels) = (floats(array)?, served.labels.get(&array.name));
    let (width, mut texts) = (scores.len() / items.unwrap_or(1).max(1), Vec::new());
    for row in scores.chunks(width.max(1)) {
        let mut order = Vec::from_iter(0..row.len());
        order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        texts.extend(order.into_iter().take(count).map(|index| {
            let label = labels.and_then(|labels| labels.get(index)).map_or(String::new(), |own| format!(":{own}"));
            format!("{:.6}:{index}{label}", row[index])
        }));
    }
    Ok(Output::Classes {
        name: array.name.clone(),
        shape: items.into_iter().chain([count.min(width)]).collect(),
        texts,
    })
}

/// With nothing wanted, all the outputs.
pub async fn infer(served: &Served, inputs: Vec<Array>, wanted: &[Wanted]) -> Outcome<Vec<Output>> {
    let mut places = Vec::new();
    for Wanted { name, .. } in wanted {
        match served.model.outputs().iter().position(|output| output.name == *name) {
            Some(place) if places.contains(&place) => refuse!(BAD_REQUEST, "output '{name}' is asked for twice"),
            Some(place) => places.push(place),
            None => refuse!(BAD_REQUEST, "the model has no output '{name}'"),
        }
    }
    let outputs = served.batcher.run(inputs).await?;
    if wanted.is_empty() {
        return Ok(outputs.into_iter().map(Output::Plain).collect());
    }
    let output = |(place, wanted): (usize, &Wanted)| match (&outputs[place], wanted.classes) {
        (array, 0) => Ok(Output::Plain(array.clone())),
        (array, count) => crate::gate::converting(array.bytes.len(), || classify(served, array, count)),
    };
    places.into_iter().zip(wanted).map(output).collect()
}

pub fn refuse_extension(is_used: bool, name: &str) -> Outcome<()> {
    if is_used {
        refuse!(BAD_REQUEST, "the parameter {name} is not supported");
    }
    Ok(())
}
