//! What a file tells its reader beside the graph.

use scull_ir::DType;

use super::{proto, tensor};
use crate::{DeclaredAxis, Header, Notes};

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn read(model: &proto::Model, graph: &proto::Graph) -> Notes {
    let axes = |port: &proto::ValueInfo| {
        let axis = |size: &proto::Size| DeclaredAxis {
            size: size.value.and_then(|size| size.try_into().ok()),
            name: (!size.name.is_empty()).then(|| text(&size.name)),
        };
        Some((port.name.clone(), port.tensor_type()?.shape.as_ref()?.sizes.iter().map(axis).collect()))
    };
    let elements = |dtype: &DType| {
        let own = graph.tensors().into_iter().filter(|own| tensor::dtype(own.data_type.into()).ok() == Some(*dtype));
        own.map(|own| own.dims.iter().fold(1i64, |count, &size| count.saturating_mul(size)))
            .fold(0, i64::saturating_add)
    };
    Notes {
        metadata: model.metadata.iter().map(|property| (text(&property.key), text(&property.value))).collect(),
        axes: graph.outputs.iter().chain(&graph.inputs).filter_map(axes).collect(),
        header: Header {
            producer_name: text(&model.producer_name),
            producer_version: text(&model.producer_version),
            domain: text(&model.domain),
            version: model.version,
            description: text(&model.description),
            graph_name: text(&graph.name),
            graph_description: text(&graph.description),
            stored_as: [DType::BF16, DType::F16, DType::F32].into_iter().max_by_key(elements),
        },
    }
}
