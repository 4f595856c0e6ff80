//! `scull check`.

use clap::Args;
use scull::analysis::Divergence;
use scull::hosting::bail;
use scull::{Precision, Result};

use crate::inputs::InputArgs;
use crate::{ModelArgs, printable};

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
    /// The difference allowed, as a fraction of a tensor's largest magnitude [default: 0.001 for f32, 0.02 for tf32 and
    /// f16, 0.1 for bf16]
    #[arg(long, value_name = "FRACTION")]
    tolerance: Option<f64>,
}

impl Check {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let tolerance = self.tolerance.unwrap_or(match self.model.runtime.precision {
            Precision::F32 => 1e-3,
            Precision::Bf16 => 1e-1,
            _ => 2e-2,
        });
        let model = self.model.load()?;
        let feed = self.inputs.feed(&model)?;
        let comparison = model.compare(&feed.named(), tolerance)?;
        let mut failed = None;
        for (info, &difference) in model.outputs().iter().zip(&comparison.differences) {
            let verdict = if difference <= tolerance { "ok" } else { "differs" };
            lines.push(format!(
                "{}: {verdict}, within {difference:.1e} of its largest magnitude",
                printable(&info.name)
            ));
            failed = failed.or((verdict != "ok").then_some(&info.name));
        }
        let Some(output) = failed else { return Ok(()) };
        let Some(Divergence { tensor, origin, difference, .. }) = comparison.first_divergence else {
            bail!(Model, "output '{output}' differs from the reference, though no tensor before it does");
        };
        let place = format!("'{tensor}', by {difference:.1e} of its largest magnitude, in the step for {origin}");
        bail!(Model, "output '{output}' differs from the reference; the first tensor that does is {place}")
    }
}
