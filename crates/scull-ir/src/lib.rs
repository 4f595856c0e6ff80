//! Tensors, symbolic sizes, the operator set and the graph. Internal to Scull, with no stable API.

mod blocks;
mod build;
mod chain;
mod dims;
mod dtype;
mod error;
mod float8;
pub mod fork;
mod graph;
mod infer;
pub mod interrupt;
mod limits;
mod list;
mod op;
mod picture;
mod print;
mod quantized;
mod sizes;
mod storage;
mod tensor;

pub use blocks::Blocks;
pub use chain::{Chain, Term};
pub use dims::{Check, Dim, Dims, Equalities, ExprId, Guess, Relation, Shape};
pub use dtype::{DType, Element, Precision};
pub use error::{Error, ErrorKind, Result, printable};
pub use float8::Float8;
pub use graph::{Graph, Label, Node, Port, Value, ValueId};
pub use limits::Limit;
pub use list::List;
pub use op::*;
pub use picture::{Channel, CropResize};
pub use quantized::{QuantizedProduct, Store};
pub use sizes::{Doubt, Sizes};
pub use storage::{Buffer, DeviceMemory, Recycler};
pub use tensor::{Tensor, TensorId, dense_strides};
