//! `scull profile`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use scull::Result;
use scull::analysis::{Peaks, StepTime};
use scull::hosting::error;
use serde_json::{Value, json};

use crate::inputs::InputArgs;
use crate::{ModelArgs, printable};

#[derive(Args)]
pub struct Profile {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
    /// Runs to take each step's typical time from
    #[arg(long, value_name = "N", default_value = "10")]
    runs: std::num::NonZeroUsize,
    /// Also write a trace that ui.perfetto.dev opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
    /// List the steps as they run, not the slowest first
    #[arg(long)]
    in_order: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Profile {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let model = self.model.load()?;
        let feed = self.inputs.feed(&model)?;
        let steps = model.context()?.profile(feed.named().into_iter().collect(), self.runs.get())?;
        let (peaks, device) = (model.peaks()?, model.device_description());
        let mut rows: Vec<Row> = steps.iter().map(|step| Row::new(step, peaks)).collect();
        let (peak_gflops, peak_gbps) = (peaks.flops_per_second / 1e9, peaks.bytes_per_second / 1e9);
        if let Some(path) = &self.trace {
            let cannot_write = |cause| error!(Option, "cannot write {}: {cause}", path.display());
            std::fs::write(path, trace(&rows).to_string()).map_err(cannot_write)?;
        }
        let totals = by_operator(&rows);
        if self.json {
            let total = |(name, count, us): &(&str, usize, f64)| json!({"name": name, "steps": count, "us": us});
            let operators: Value = totals.iter().map(total).collect();
            let steps: Value = rows.iter().map(Row::to_json).collect();
            lines.push(
                json!({"device": device, "peak_gflops": peak_gflops, "peak_gbps": peak_gbps, "steps": steps, "operators": operators})
                    .to_string(),
            );
            return Ok(());
        }
        if !self.in_order {
            rows.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
        }
        let total: f64 = rows.iter().map(|row| row.microseconds).sum();
        let floor: f64 = rows.iter().map(|row| row.floor_microseconds).sum();
        lines.push(format!("{device}: peaks of {peak_gflops:.0} GFLOP/s and {peak_gbps:.0} GB/s"));
        lines.push(format!("{:>9} {:>6} {:>9} {:>7} {:>9}  step", "µs", "share", "GFLOP/s", "GB/s", "floor µs"));
        for Row { step, microseconds, gflops, gbps, floor_microseconds } in rows {
            let trips = if step.trips > 1 { format!(", {} times", step.trips) } else { String::new() };
            let (share, name) =
                (100.0 * microseconds / total, printable(&format!("{}{trips}  <- {}", step.name, step.origin)));
            lines.push(format!(
                "{microseconds:>9.1} {share:>5.1}% {gflops:>9.1} {gbps:>7.1} {floor_microseconds:>9.1}  {name}"
            ));
        }
        lines.push(format!("{total:>9.1} {:>24} {floor:>9.1}  in all, over {} steps", "", steps.len()));
        lines.extend([String::new(), format!("{:>9} {:>6} {:>6}  operator", "µs", "share", "steps")]);
        for (name, count, time) in totals {
            lines.push(format!("{time:>9.1} {:>5.1}% {count:>6}  {}", 100.0 * time / total, printable(name)));
        }
        Ok(())
    }
}

struct Row<'a> {
    step: &'a StepTime,
    microseconds: f64,
    gflops: f64,
    gbps: f64,
    /// The roofline: the longer of the step's arithmetic and its memory traffic, each at the device's peak.
    floor_microseconds: f64,
}

impl<'a> Row<'a> {
    fn new(step: &'a StepTime, peaks: Peaks) -> Self {
        let nanoseconds = (step.time.as_secs_f64() * 1e9).max(1.0);
        let floor = (step.work.flops / peaks.flops_per_second).max(step.work.bytes / peaks.bytes_per_second);
        let (gflops, gbps) = (step.work.flops / nanoseconds, step.work.bytes / nanoseconds);
        Self { step, microseconds: nanoseconds / 1e3, gflops, gbps, floor_microseconds: floor * 1e6 }
    }

    fn to_json(&self) -> Value {
        json!({
            "name": self.step.name,
            "node": self.step.origin,
            "trips": self.step.trips,
            "us": self.microseconds,
            "gflops": self.gflops,
            "gbps": self.gbps,
            "floor_us": self.floor_microseconds,
        })
    }
}

/// The number and the time of the steps that each of the model's operators began, the slowest first.
fn by_operator<'a>(rows: &[Row<'a>]) -> Vec<(&'a str, usize, f64)> {
    let mut totals = BTreeMap::<&str, (usize, f64)>::new();
    for Row { step, microseconds, .. } in rows {
        let total = totals.entry(step.origin.split(' ').next().unwrap_or_default()).or_default();
        *total = (total.0 + 1, total.1 + microseconds);
    }
    let mut totals: Vec<_> = totals.into_iter().map(|(name, (count, time))| (name, count, time)).collect();
    totals.sort_by(|a, b| b.2.total_cmp(&a.2));
    totals
}

/// The steps end to end, as complete events in Chrome's trace format.
fn trace(rows: &[Row]) -> Value {
    let mut end = 0.0;
    let event = |row: &Row| {
        let start = end;
        end += row.microseconds;
        json!({"ph": "X", "pid": 1, "tid": 1, "name": row.step.name, "ts": start, "dur": row.microseconds, "args": row.to_json()})
    };
    json!({"traceEvents": rows.iter().map(event).collect::<Value>()})
}
