//! The ONNX importer.

mod attention;
mod blocks;
mod boxes;
mod call;
mod control;
mod early;
mod float8;
mod function;
mod fused;
mod fused_attention;
mod index;
mod inputs;
mod loss;
mod math;
mod network;
mod notes;
mod order;
mod outline;
mod packing;
pub mod proto;
mod quantized;
mod random;
mod recurrent;
mod resize;
mod sequence;
mod shape;
mod signal;
mod sparse;
mod spatial;
mod tensor;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use prost::Message;
use scull_ir::fork::Lazy;
use scull_ir::{Graph, Result, Tensor, ValueId, bail, ensure, error};

use crate::files::{Content, Files};
use crate::lower::{Builder, refuse_operators};
use crate::{Notes, Openings, Survey, Variant};
use call::Call;
use function::Functions;
use inputs::{declaration, fed_inputs};

/// Stands for the opset of a model that uses only other domains.
const NO_OPSET: i64 = 0;
/// The domains of the operators that ONNX Runtime writes for the processor that it runs on.
const LAYOUT_DOMAINS: [&str; 2] = ["com.microsoft.nchwc", "com.ms.internal.nhwc"];

#[derive(Clone, Copy)]
enum Lowering {
    One(fn(&mut Builder, &Call) -> Result<ValueId>),
    Many(fn(&mut Builder, &Call) -> Result<Vec<ValueId>>),
}

/// Operators outside the standard domain are named `domain.Operator`.
type Table = &'static [(&'static str, Lowering)];

static OPERATORS: Lazy<HashMap<&str, Lowering>> = Lazy::new(|| {
    let tables = [
        attention::OPERATORS,
        blocks::OPERATORS,
        boxes::OPERATORS,
        control::OPERATORS,
        early::OPERATORS,
        fused::OPERATORS,
        fused_attention::OPERATORS,
        index::OPERATORS,
        loss::OPERATORS,
        math::OPERATORS,
        network::OPERATORS,
        packing::OPERATORS,
        quantized::OPERATORS,
        random::OPERATORS,
        recurrent::OPERATORS,
        resize::OPERATORS,
        sequence::OPERATORS,
        shape::OPERATORS,
        signal::OPERATORS,
        spatial::OPERATORS,
    ];
    tables.into_iter().flatten().copied().collect()
});

/// Values by name. An optional result that was not computed holds the error for reading it.
type Scope<'a> = HashMap<&'a str, Result<ValueId>>;

/// What the main graph, or a function's body, shares with the graphs nested in it.
struct Importer<'a> {
    opset: i64,
    files: &'a Files,
    functions: &'a Functions<'a>,
    /// The functions that are being inlined, outermost first.
    callers: Vec<&'a proto::Function>,
    sparse: HashMap<&'a str, &'a proto::SparseTensor>,
    four_bit: &'a HashSet<&'a str>,
    float8: &'a HashMap<&'a str, scull_ir::Float8>,
}

pub fn operator_names() -> Vec<&'static str> {
    OPERATORS.keys().copied().collect()
}

fn decode(files: &Files) -> Result<proto::Model> {
    let bytes = outline::read(&files.graph)?;
    files.record(&bytes);
    proto::Model::decode(bytes).map_err(|cause| crate::sniff::damaged("ONNX model", cause))
}

fn main_graph(model: &proto::Model) -> Result<&proto::Graph> {
    model.graph.as_ref().ok_or_else(|| error!(Model, "the ONNX model is truncated or damaged: it has no graph"))
}

pub fn survey(files: &Files) -> Result<Survey> {
    let (model, mut survey) = (decode(files)?, Survey::default());
    let (graph, functions) = (main_graph(&model)?, Functions::new(&model));
    for node in functions.reachable_nodes(graph).into_iter().rev() {
        survey.add_node(&full_name(node), node.outputs.first().map_or("", String::as_str), lowering(node).is_some());
    }
    fed_inputs(graph).for_each(|input| {
        survey.add_input(&input.name, declaration(input).ok().and_then(|(dtype, sizes)| Some((dtype, sizes?))))
    });
    Ok(survey)
}

pub fn import(
    mut builder: Builder,
    files: &Files,
    variant: &Variant,
    (notes, open): (&mut Notes, &mut Openings),
) -> Result<Graph> {
    let model = decode(files)?;
    let graph = main_graph(&model)?;
    *notes = notes::read(&model, graph);
    let functions = Functions::new(&model);
    let nodes = functions.reachable_nodes(graph);
    if let Some(domain) = LAYOUT_DOMAINS.iter().find(|domain| nodes.iter().any(|node| node.domain == **domain)) {
        bail!(Unsupported, "ONNX Runtime saved this model in one processor's layout ({domain}): use the original");
    }
    let unsupported = nodes.iter().filter(|node| lowering(node).is_none() && !builder.lists_faults());
    refuse_operators(unsupported.map(|node| full_name(node).into()).collect())?;
    ensure!(!model.opsets.is_empty(), Model, "the ONNX model is truncated or damaged: it names no opset");
    let opset = standard_opset(&model.opsets)?.unwrap_or(NO_OPSET);
    ensure!(!graph.outputs.is_empty(), Model, "the model has no outputs");
    refuse_sequence_outputs(graph)?;
    let (four_bit, float8) = (&blocks::four_bit(graph, &nodes)?, &float8::by_name(graph, &nodes));

    let scope = inputs::add(&mut builder, &model, graph, variant, open)?;
    let importer = Importer {
        opset,
        files,
        functions: &functions,
        callers: Vec::new(),
        sparse: sparse::by_name(graph),
        four_bit,
        float8,
    };
    let results = importer.lower_graph(&mut builder, graph, scope)?;
    for (output, value) in graph.outputs.iter().zip(results) {
        let is_float8 = output.tensor_type().is_some_and(|declared| float8::format(declared.element.into()).is_some());
        ensure!(
            !is_float8,
            Unsupported,
            "output '{}' has 8-bit floats, which are supported only inside a model",
            output.name
        );
        let declared = output.tensor_type().and_then(|declared| tensor::dtype(declared.element.into()).ok());
        ensure!(!builder.is_absent(value), Model, "output '{}' is an empty optional", output.name);
        builder.output(&output.name, value, declared)?;
    }
    Ok(builder.finish())
}

fn refuse_sequence_outputs(graph: &proto::Graph) -> Result<()> {
    let makers = graph.nodes.iter().filter(|node| sequence::gives_sequence(&node.op_type));
    let sequences: HashSet<&String> = makers.flat_map(|node| &node.outputs).collect();
    for proto::ValueInfo { name, r#type } in &graph.outputs {
        let is_sequence = sequences.contains(name) || r#type.as_ref().is_some_and(|own| own.sequence.is_some());
        ensure!(!is_sequence, Unsupported, "output '{name}' is a sequence, and only tensors can be outputs");
    }
    Ok(())
}

/// The external data files that a model names, each once.
pub fn external_files(bytes: &[u8]) -> Vec<String> {
    let model = proto::Model::decode(bytes).unwrap_or_default();
    let attributes = model
        .functions
        .iter()
        .flat_map(|function| function.nodes.iter().flat_map(|node| &node.attributes).chain(&function.defaults));
    let tensors =
        model.graph.iter().flat_map(proto::Graph::tensors).chain(attributes.flat_map(proto::Attribute::tensors));
    let mut files: Vec<String> = tensors.filter_map(proto::Tensor::location).map(String::from).collect();
    files.sort();
    files.dedup();
    files
}

pub fn read_tensor(bytes: Bytes) -> Result<Tensor> {
    let tensor = proto::Tensor::decode(bytes.clone()).map_err(|cause| crate::sniff::damaged("ONNX tensor", cause))?;
    tensor.load(&Files::new(Content::Memory(bytes), None))
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn standard_opset(opsets: &[proto::Opset]) -> Result<Option<i64>> {
    let Some(opset) = opsets.iter().find(|opset| is_standard(&opset.domain)).map(|opset| opset.version) else {
        return Ok(None);
    };
    ensure!(opset > NO_OPSET, Model, "{opset} is not an opset");
    Ok(Some(opset))
}

fn full_name(node: &proto::Node) -> Cow<'_, str> {
    if is_standard(&node.domain) {
        Cow::from(&node.op_type)
    } else {
        format!("{}.{}", node.domain, node.op_type).into()
    }
}

fn lowering(node: &proto::Node) -> Option<Lowering> {
    OPERATORS.get(&*full_name(node)).copied()
}

fn look_up(scope: &Scope, name: &str) -> Result<ValueId> {
    scope.get(name).cloned().unwrap_or_else(|| Err(error!(Model, "'{name}' is read before anything defines it")))
}

impl Importer<'_> {
    /// Gives the graph's outputs. `scope` holds its inputs and whatever it reads from outside.
    fn lower_graph<'a>(&self, b: &mut Builder, graph: &'a proto::Graph, mut scope: Scope<'a>) -> Result<Vec<ValueId>> {
        for stored in &graph.sparse_initializers {
            scope.insert(stored.name(), Ok(b.node("initializer", stored.name(), |b| stored.dense(b, self.files))?));
        }
        let is_given = |name: &str| graph.inputs.iter().any(|input| input.name == name);
        for stored in &graph.initializers {
            if scope.contains_key(&*stored.name) && is_given(&stored.name) {
                continue;
            }
            let value = b.node("initializer", &stored.name, |b| b.constant(stored.load_initializer(self.files)?))?;
            scope.insert(&stored.name, Ok(value));
        }
        for node in order::sorted(graph) {
            let first = node.outputs.first().map_or("", String::as_str);
            let results = b.node(&node.op_type, first, |b| self.lower_node(b, node, &scope)).or_else(|error| {
                let stand_in = node.inputs.iter().find_map(|name| look_up(&scope, name).ok());
                b.tolerate(error, stand_in).map(|value| vec![value; node.outputs.len()])
            })?;
            for (index, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let missing = || error!(Unsupported, "output {index} of {} '{first}' is not supported", node.op_type);
                let result = results.get(index).copied().ok_or_else(missing);
                scope.insert(name, result.inspect(|&value| b.label(value, name)));
            }
        }
        graph.outputs.iter().map(|output| sequence::built(b, look_up(&scope, &output.name)?)).collect()
    }

    fn lower_node(&self, b: &mut Builder, node: &proto::Node, scope: &Scope) -> Result<Vec<ValueId>> {
        let call = early::modernised(b, Call::new(self, node, scope)?)?;
        let results = match (self.functions.called_by(node), lowering(node)) {
            (Some(function), _) => function::inline(b, &call, function)?,
            _ if self.opset == NO_OPSET && is_standard(&node.domain) => bail!(Model, "the model names no opset for it"),
            (_, Some(Lowering::One(lower))) => vec![lower(b, &call)?],
            (_, Some(Lowering::Many(lower))) => lower(b, &call)?,
            (_, None) => bail!(Unsupported, "the operator is not supported"),
        };
        call.refuse_unread_attributes()?;
        let inherited = match &*node.op_type {
            "Cast" | "CastLike" | "If" | "Loop" | "Scan" => 0,
            _ if self.functions.called_by(node).is_some() => 0,
            _ if node.attributes.iter().any(|own| own.name.ends_with("dtype")) => 0,
            // Their statistics are f32.
            name if name.ends_with("LayerNormalization") => results.len().min(1),
            _ => results.len(),
        };
        b.inherit_half(node.inputs.iter().filter_map(|name| look_up(scope, name).ok()), &results[..inherited]);
        Ok(results)
    }
}
