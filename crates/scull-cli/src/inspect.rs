//! `scull inspect`.

use std::collections::BTreeMap;

use clap::Args;
use scull::analysis::{self, Inspection, Survey};
use scull::{ErrorKind, Options, Result, TensorInfo};
use serde_json::{Value, json};

use crate::inputs::{InputArgs, describe};
use crate::{ModelArgs, megabytes, printable};

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    model: ModelArgs,
    /// With inputs, the model is run once to measure its arena.
    #[command(flatten)]
    inputs: InputArgs,
    /// Print the optimised graph instead
    #[arg(long, conflicts_with = "json")]
    graph: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let model = self.model.load().inspect_err(|error| {
            if error.kind() == ErrorKind::Unsupported && !self.json {
                self.explain(lines);
            }
        })?;
        if self.graph {
            lines.extend(model.graph_text()?.lines().map(String::from));
            return Ok(());
        }
        let Inspection { format, operators, survey, compiled, .. } = model.inspect()?;
        let summary = compiled.clone().unwrap_or_default();
        let steps = counted(summary.steps.iter().cloned());
        let integer_products = summary.steps.iter().filter(|step| step.starts_with("Quantized")).count();
        let quantization = (compiled.is_some() && operators.iter().any(|name| name == "Dequantize"))
            .then_some(if integer_products > 0 { "int8" } else { "dequantized" });
        let (mut arena_mb, mut packing) = (None, None);
        if !self.inputs.is_empty() {
            let mut context = model.context()?;
            context.run(&self.inputs.feed(&model)?.named())?;
            packing = context.packing()?;
            arena_mb = packing.map(|_| megabytes(context.arena_bytes()));
        }
        let weights_mb = compiled.map(|_| megabytes(summary.weight_bytes));

        if self.json {
            let ports = |ports: &[TensorInfo]| -> Value {
                ports
                    .iter()
                    .map(|TensorInfo { name, dtype, shape, axis_names, has_any_rank, .. }| {
                        let shape = (!has_any_rank).then_some(shape);
                        json!({"name": name, "dtype": dtype.to_string(), "shape": shape, "axis_names": axis_names})
                    })
                    .collect()
            };
            let fallbacks =
                summary.fallbacks.iter().map(|fallback| json!({"node": fallback.origin, "reason": fallback.reason}));
            let report = json!({
                "format": format,
                "device": model.device_description(),
                "precision": self.model.runtime.precision.to_string(),
                "inputs": ports(model.inputs()),
                "optional_inputs": ports(model.optional_inputs()),
                "outputs": ports(model.outputs()),
                "metadata": model.metadata(),
                "operators": survey.operators,
                "steps": steps,
                "segments": summary.segments,
                "fallbacks": fallbacks.collect::<Value>(),
                "quantization": quantization,
                "integer_products": integer_products,
                "weights_mb": weights_mb,
                "arena_mb": arena_mb,
                "planned_arena_bytes": packing.map(|packing| packing.arena_bytes),
                "live_bytes": packing.map(|packing| packing.live_bytes),
            });
            lines.push(report.to_string());
            return Ok(());
        }
        lines.push(format!("{format} model on {} in {}", model.device_description(), self.model.runtime.precision));
        let mut section = |title, rows| section(lines, title, rows);
        let ports =
            |ports: &[TensorInfo]| ports.iter().map(|port| format!("{}: {}", port.name, describe(port))).collect();
        section("Inputs".into(), ports(model.inputs()));
        if !model.optional_inputs().is_empty() {
            section("Optional inputs".into(), ports(model.optional_inputs()));
        }
        section("Outputs".into(), ports(model.outputs()));
        if !model.metadata().is_empty() {
            section("Metadata".into(), model.metadata().iter().map(property).collect());
        }
        section(operators_title(&survey), counts(&survey.operators));
        if let Some(weights_mb) = weights_mb {
            section(
                format!("Steps after fusion: {} (segments: {})", summary.steps.len(), summary.segments),
                counts(&steps),
            );
            let fallbacks =
                summary.fallbacks.iter().map(|fallback| format!("{}: {}", fallback.origin, fallback.reason));
            section(
                format!("Fallbacks to the reference interpreter: {}", summary.fallbacks.len()),
                fallbacks.collect(),
            );
            if quantization.is_some() {
                let line = match integer_products {
                    0 => "the model runs dequantised: all its products are in floats".into(),
                    count => format!("{count} products run in 8 bits, and any others dequantised"),
                };
                section("Quantisation".into(), vec![line]);
            }
            let arena = arena_mb.map_or("depends on the input: give a --shape".into(), |size| format!("{size} MiB"));
            section("Memory".into(), vec![format!("weights: {weights_mb} MiB"), format!("arena: {arena}")]);
        }
        Ok(())
    }

    /// What can be told of a model that is refused.
    fn explain(&self, lines: &mut Vec<String>) {
        let options = self.model.params.iter().fold(Options::new(), Options::params);
        let Ok(survey) = analysis::survey(&self.model.model, &options) else { return };
        lines.push("The model is refused".into());
        section(lines, "Inputs".into(), survey.inputs.clone());
        section(lines, operators_title(&survey), counts(&survey.operators));
        if !survey.unsupported.is_empty() {
            section(lines, "Nodes that are not supported".into(), survey.unsupported);
        }
    }
}

fn section(lines: &mut Vec<String>, title: String, rows: Vec<String>) {
    lines.extend([String::new(), title]);
    lines.extend(rows.iter().map(|row| format!("  {}", printable(row))));
}

fn operators_title(survey: &Survey) -> String {
    format!("Operators in the file: {}", survey.operators.values().sum::<usize>())
}

fn counts(counts: &BTreeMap<String, usize>) -> Vec<String> {
    counts.iter().map(|(name, count)| format!("{count:>4} {name}")).collect()
}

/// An alphabet is too long to show whole.
fn property((key, value): (&String, &String)) -> String {
    match value.char_indices().nth(60) {
        Some((end, _)) => format!("{key}: {}... ({} characters)", &value[..end], value.chars().count()),
        None => format!("{key}: {value}"),
    }
}

fn counted(names: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}
