//! `scull tune`.

use std::path::PathBuf;

use clap::Args;
use scull::gpu::check_tuning_file;
use scull::hosting::{ensure, error};
use scull::{Device, Options, Result};

use crate::inputs::InputArgs;
use crate::{ModelArgs, printable};

#[derive(Args)]
pub struct Tune {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    inputs: InputArgs,
    /// The tuning file, for convolutions and matrix products alike. What it already holds is kept
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// 1 times the best few candidates, 2 times all
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    level: u32,
    /// With ranges, the most shapes to tune
    #[arg(long, value_name = "N", default_value = "100")]
    count: std::num::NonZeroUsize,
}

impl Tune {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let device = self.model.runtime.device.map_or_else(|| "gpu".parse(), Ok)?;
        ensure!(matches!(device, Device::Gpu(_)), Option, "only a GPU has kernels to choose between, not '{device}'");
        let file = self.output.to_str().ok_or_else(|| error!(Option, "the tuning file's path is not Unicode"))?;
        // Inference only warns about a file that it cannot use. Here that would waste the whole command.
        check_tuning_file(&self.output)?;
        let mut options = Options::new().device(device);
        for kind in ["conv", "matmul"] {
            options = options.flag(&format!("{kind}_autotune_level"), self.level);
            options = options.flag(&format!("{kind}_autotune_file"), file);
            options = options.flag(&format!("{kind}_autotune_file_writeback"), true);
        }
        let draws = self.inputs.draws(self.count.get());
        {
            let model = self.model.load_with(options)?;
            let mut context = model.context()?;
            for draw in &draws {
                context.tune(&self.inputs.feed_for(&model, draw)?.named())?;
            }
        }
        // The disk may have filled meanwhile.
        check_tuning_file(&self.output)?;
        ensure!(self.output.is_file(), Option, "{file} was not written: nothing in this model needs tuning");
        lines.push(printable(&format!(
            "Tuned shapes: {}. To use them, set FLAGS_conv_autotune_file and FLAGS_matmul_autotune_file to {file}",
            draws.len()
        )));
        Ok(())
    }
}
