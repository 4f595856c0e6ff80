//! Paddle and ONNX models, mapped to the IR. Internal to Scull, with no stable API.
//!
//! `onnx` and `paddle` decode files and hold a table of operators each; `lower` spells operators in the IR for both.

mod files;
mod lower;
mod onnx;
mod paddle;
mod sniff;
mod source;
mod survey;
#[cfg(test)]
mod tests;
mod variant;

use bytes::Bytes;
use scull_ir::{Result, Tensor};

use sniff::Format;
pub use source::{DeclaredAxis, Header, Imported, Notes, Openings, OptionalInput, Source, companion_files};
pub use survey::Survey;
pub use variant::Variant;

/// Reads a serialised `TensorProto`, as in the `.pb` files of ONNX's test data.
pub fn read_onnx_tensor(bytes: impl Into<Bytes>) -> Result<Tensor> {
    onnx::read_tensor(bytes.into())
}

/// Each format's name, and the operators that it may use in alphabetical order.
pub fn supported_operators() -> [(&'static str, Vec<&'static str>); 3] {
    let lists = [
        (Format::Onnx, onnx::operator_names()),
        (Format::PaddleLegacy, paddle::legacy::operator_names()),
        (Format::PaddlePir, paddle::pir::operator_names()),
    ];
    lists.map(|(format, mut names)| {
        names.sort();
        (format.name(), names)
    })
}
