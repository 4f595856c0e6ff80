//! `scull run`.

use std::path::PathBuf;

use clap::Args;
use scull::hosting::error;
use scull::{DType, Result, Tensor, TensorInfo};

use crate::{ModelArgs, inputs, npy, printable};

/// The most elements that a summary lists.
const SHOWN: usize = 10;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelArgs,
    /// An input from a file, or one number. NAME= may be left out if the model has one input
    #[arg(long = "input", value_name = "NAME=FILE.npy")]
    inputs: Vec<String>,
    /// The folder for output_0.npy, output_1.npy ..., in the model's order [default: print a summary]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl Run {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let model = self.model.load()?;
        let outputs = model.run(&inputs::read_files(&model, &self.inputs)?.named())?;
        let Some(folder) = &self.output else {
            let line = |(info, tensor): (&TensorInfo, _)| printable(&format!("{}: {}", info.name, summary(tensor)));
            lines.extend(model.outputs().iter().zip(&outputs).map(line));
            return Ok(());
        };
        let cannot_create = |cause| error!(Option, "cannot create {}: {cause}", folder.display());
        std::fs::create_dir_all(folder).map_err(cannot_create)?;
        for (index, (info, tensor)) in model.outputs().iter().zip(outputs).enumerate() {
            let path = folder.join(format!("output_{index}.npy"));
            let line = format!("{}: {} {} {:?}", path.display(), info.name, tensor.dtype(), tensor.shape());
            npy::write(&path, &tensor)?;
            lines.push(printable(&line));
        }
        Ok(())
    }
}

/// The type and shape, then every element if there are few, and otherwise their range and mean.
fn summary(tensor: &Tensor) -> String {
    let (mut values, mut text) = (tensor.to_f64(), format!("{} {:?}", tensor.dtype(), tensor.shape()));
    let is_exact = !tensor.dtype().is_float() || tensor.dtype() == DType::F64;
    let shown = |&value: &f64| if is_exact { value.to_string() } else { format!("{:?}", value as f32) };
    let count = values.len();
    if count <= SHOWN {
        return format!("{text} = [{}]", values.iter().map(shown).collect::<Vec<_>>().join(", "));
    }
    values.retain(|value| !value.is_nan());
    if let [Some(least), Some(greatest)] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick)) {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        text += &format!(", from {} to {}, mean {:?}", shown(&least), shown(&greatest), mean as f32);
    }
    if values.len() < count {
        text += &format!(", {} NaN", count - values.len());
    }
    text
}
