//! Element types and stored tensors.

use scull_ir::{DType, Result, Tensor, bail, ensure, error};

use super::proto;
use crate::files::{self, Files};

pub fn dtype(code: i64) -> Result<DType> {
    Ok(match code {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        8 => bail!(Unsupported, "strings are not supported"),
        14 | 15 => bail!(Unsupported, "complex numbers are not supported"),
        17 | 19 => bail!(Unsupported, "8-bit floats are supported only in constants, casts and quantisation"),
        17.. => bail!(Unsupported, "element type {code}, of 8 bits or fewer, is not supported"),
        _ => bail!(Model, "{code} is not an element type"),
    })
}

const UINT4: i32 = 21;
const INT4: i32 = 22;

/// The numbers of so many bits in some bytes, the least significant first.
pub fn levels(bytes: &[u8], bits: u32) -> impl Iterator<Item = u8> {
    bytes
        .iter()
        .flat_map(move |byte| (0..8 / bits).map(move |place| (byte >> (place * bits)) & (u8::MAX >> (8 - bits))))
}

impl proto::Tensor {
    pub fn is_4_bit(&self) -> bool {
        matches!(self.data_type, UINT4 | INT4)
    }

    /// As [`Self::load`], with a byte for each 4-bit element.
    pub fn load_initializer(&self, files: &Files) -> Result<Tensor> {
        if !self.is_4_bit() {
            return self.load(files);
        }
        let shape = files::stored_shape(&self.dims)?;
        let count = files::stored_size(DType::U8, &shape)?;
        let packed = Self { dims: vec![count.div_ceil(2) as i64], data_type: 2, ..self.clone() }.load(files)?;
        let levels = levels(packed.bytes(), 4).take(count);
        match self.data_type {
            UINT4 => Tensor::from_slice(&shape, &levels.collect::<Vec<u8>>()),
            _ => Tensor::from_slice(&shape, &levels.map(|level| (level << 4) as i8 >> 4).collect::<Vec<i8>>()),
        }
    }

    fn external(&self, key: &str) -> Option<&str> {
        self.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    /// The file that holds the elements, if the model does not.
    pub fn location(&self) -> Option<&str> {
        (self.data_location == 1).then(|| self.external("location").unwrap_or_default())
    }

    /// 8-bit floats become f32.
    pub fn load(&self, files: &Files) -> Result<Tensor> {
        if let Some(format) = super::float8::format(self.data_type.into()) {
            let codes = Self { data_type: 2, ..self.clone() }.load(files)?;
            return Tensor::from_slice(
                codes.shape(),
                &Vec::from_iter(codes.bytes().iter().map(|&code| format.decode(code))),
            );
        }
        let (dtype, shape) = (dtype(self.data_type.into())?, files::stored_shape(&self.dims)?);
        let needed = files::stored_size(dtype, &shape)?;
        if let Some(location) = self.location() {
            let number = |key, default| match self.external(key) {
                Some(text) => text.parse().map_err(|_| error!(Model, "'{text}' is not a valid {key}")),
                None => Ok(default),
            };
            let (offset, length): (usize, usize) = (number("offset", 0)?, number("length", needed)?);
            let file = files.open(location)?;
            let end = offset.saturating_add(length);
            ensure!(end <= file.len(), Model, "'{location}' is truncated: it has {} bytes of {end}", file.len());
            return files.tensor(&file, offset..end, dtype, &shape);
        }
        if let [start, end] = self.left_in_file[..] {
            ensure!(start <= end && end <= files.graph.len() as u64, Model, "its data lies outside the file");
            return files.tensor(&files.graph, start as usize..end as usize, dtype, &shape);
        }
        if !self.raw_data.is_empty() {
            return files::stored_tensor(dtype, &shape, self.raw_data.clone());
        }
        let widened = || self.int32_data.iter().map(|&x| x.into()).collect::<Vec<i64>>();
        match dtype {
            DType::F32 => Tensor::from_slice(&shape, &self.float_data),
            DType::F64 => Tensor::from_slice(&shape, &self.double_data),
            DType::I64 => Tensor::from_slice(&shape, &self.int64_data),
            DType::U32 | DType::U64 => {
                Tensor::from_i64(dtype, &shape, &self.uint64_data.iter().map(|&x| x as i64).collect::<Vec<_>>())
            }
            // The integers hold these floats' bits.
            DType::F16 | DType::BF16 => {
                Tensor::copy_from_bytes(dtype, &shape, Tensor::from_i64(DType::U16, &shape, &widened())?.bytes())
            }
            _ => Tensor::from_i64(dtype, &shape, &widened()),
        }
    }
}
