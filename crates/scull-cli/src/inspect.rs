//! `scull inspect`.

use std::collections::BTreeMap;

use clap::Args;
use scull::analysis::Inspection;
use scull::{Result, TensorInfo};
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
        let model = self.model.load()?;
        if self.graph {
            lines.extend(model.graph_text()?.lines().map(String::from));
            return Ok(());
        }
        let Inspection { format, operators, compiled, .. } = model.inspect()?;
        let (summary, imported) = (compiled.clone().unwrap_or_default(), operators.len());
        let operators = counted(operators.into_iter());
        let steps = counted(summary.steps.iter().cloned());
        let integer_products = summary.steps.iter().filter(|step| step.starts_with("Quantized")).count();
        let quantization = (compiled.is_some() && operators.contains_key("Dequantize"))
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
                    .map(|port| json!({"name": port.name, "dtype": port.dtype.to_string(), "shape": port.shape}))
                    .collect()
            };
            let fallbacks =
                summary.fallbacks.iter().map(|fallback| json!({"node": fallback.origin, "reason": fallback.reason}));
            let report = json!({
                "format": format,
                "device": model.device_description(),
                "precision": self.model.runtime.precision.to_string(),
                "inputs": ports(model.inputs()),
                "outputs": ports(model.outputs()),
                "operators": operators,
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
        let mut section = |title: String, rows: Vec<String>| {
            lines.extend([String::new(), title]);
            lines.extend(rows.iter().map(|row| format!("  {}", printable(row))));
        };
        let ports =
            |ports: &[TensorInfo]| ports.iter().map(|port| format!("{}: {}", port.name, describe(port))).collect();
        let counts =
            |counts: &BTreeMap<String, usize>| counts.iter().map(|(name, n)| format!("{n:>4} {name}")).collect();
        section("Inputs".into(), ports(model.inputs()));
        section("Outputs".into(), ports(model.outputs()));
        section(format!("Operators as imported: {imported}"), counts(&operators));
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
                    count => format!("{count} products run in int8, and any others dequantised"),
                };
                section("Quantisation".into(), vec![line]);
            }
            let arena = arena_mb.map_or("depends on the input: give a --shape".into(), |size| format!("{size} MiB"));
            section("Memory".into(), vec![format!("weights: {weights_mb} MiB"), format!("arena: {arena}")]);
        }
        Ok(())
    }
}

fn counted(names: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}
