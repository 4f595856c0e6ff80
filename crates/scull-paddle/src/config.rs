//! The settings that have an effect, and the model that they describe.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use scull::gpu::{self, Gpu, Stream};
use scull::hosting::{bail, ensure, error};
use scull::{Context, Device, ErrorKind, Model, Options, Precision, Result};

use crate::flags::{self, Flags};
use crate::refusal;

/// The warning for a program that asks for an XPU.
pub const NO_KUNLUN: &str = "Scull has no Kunlun backend, so a request for an XPU selects the GPU";

const INITIAL_POOL: &str = "initial_gpu_memory_in_mb";

/// Something of the caller's, which is looked at only once the predictor is known to be on a GPU.
pub type Loan<T> = Arc<dyn Fn(&Gpu) -> Result<T> + Send + Sync>;

/// A GPU's precision, from Paddle's number for it.
pub fn precision(code: i32) -> Result<Precision> {
    match code {
        0 => Ok(Precision::F32),
        // What a model has quantised runs in 8 bits at every precision. Under `Int8`, as with TensorRT, the rest is f16.
        1 | 2 => Ok(Precision::F16),
        3 => Ok(Precision::Bf16),
        _ => bail!(Option, "unknown precision {code}"),
    }
}

/// Which model a predictor runs, and where. A public field is a setting that has no rule of its own.
#[derive(Clone)]
pub struct Config {
    model_dir: PathBuf,
    pub prog_file: PathBuf,
    pub params_file: PathBuf,
    buffers: Option<(Bytes, Option<Bytes>)>,
    /// As in Paddle, a count below 1 stands for 1.
    pub threads: i64,
    /// A wish: a CPU without bf16 runs in f32, with a warning.
    pub cpu_bfloat16: bool,
    pub use_gpu: bool,
    gpu_id: usize,
    pool_mebibytes: i64,
    gpu_precision: Precision,
    tensorrt_precision: Option<Precision>,
    kept_in_f32: BTreeSet<String>,
    pub use_xpu: bool,
    pub xpu: XpuConfig,
    pub stream: Option<Loan<Stream>>,
    pub fast_memory: Option<Loan<gpu::Tensor>>,
    options: BTreeMap<String, String>,
    flags: Flags,
}

/// The fields of Paddle's that are mapped to the GPU.
#[derive(Clone, Default)]
pub struct XpuConfig {
    pub device_id: i64,
    pub stream: Option<Loan<Stream>>,
    pub l3: Option<Loan<gpu::Tensor>>,
    pub l3_size: usize,
    pub l3_autotune_size: usize,
    pub context_gm_size: i64,
    pub conv: Autotune,
    pub fc: Autotune,
}

#[derive(Clone, Default)]
pub struct Autotune {
    pub level: i64,
    pub file: String,
    pub writeback: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_dir: PathBuf::new(),
            prog_file: PathBuf::new(),
            params_file: PathBuf::new(),
            buffers: None,
            threads: 1,
            cpu_bfloat16: false,
            use_gpu: false,
            gpu_id: 0,
            pool_mebibytes: 100,
            gpu_precision: Precision::F32,
            tensorrt_precision: None,
            kept_in_f32: BTreeSet::new(),
            use_xpu: false,
            xpu: XpuConfig::default(),
            stream: None,
            fast_memory: None,
            options: BTreeMap::new(),
            flags: Flags::new(),
        }
    }
}

fn is_unset(path: &Path) -> bool {
    path.as_os_str().is_empty()
}

fn ordinal(device_id: i64) -> Result<usize> {
    device_id.try_into().map_err(|_| error!(Option, "there is no GPU {device_id}"))
}

impl Config {
    pub fn set_model_dir(&mut self, folder: &Path) {
        (self.prog_file, self.params_file, self.buffers) = Default::default();
        self.model_dir = folder.into();
    }

    /// A graph and its parameters, or a folder and the name that its files share.
    pub fn set_model(&mut self, first: &Path, second: &Path) {
        self.set_model_dir(Path::new(""));
        (self.prog_file, self.params_file) = if first.is_dir() && !is_unset(second) {
            let [current, legacy, params] =
                ["json", "pdmodel", "pdiparams"].map(|extension| first.join(second).with_added_extension(extension));
            (if legacy.exists() && !current.exists() { legacy } else { current }, params)
        } else {
            (first.into(), second.into())
        };
    }

    /// An ONNX model's parameters are empty.
    pub fn set_model_buffer(&mut self, graph: Bytes, params: Bytes) {
        self.buffers = Some((graph, Some(params).filter(|params| !params.is_empty())));
    }

    pub fn model_dir(&self) -> &Path {
        &self.model_dir
    }

    pub fn model_from_memory(&self) -> bool {
        self.buffers.is_some()
    }

    pub fn enable_use_gpu(&mut self, pool_mebibytes: i64, device_id: i64, precision_code: i32) -> Result<()> {
        (self.gpu_id, self.gpu_precision) = (ordinal(device_id)?, precision(precision_code)?);
        (self.use_gpu, self.pool_mebibytes) = (true, pool_mebibytes);
        Ok(())
    }

    pub fn gpu_id(&self) -> usize {
        self.gpu_id
    }

    pub fn pool_mebibytes(&self) -> i64 {
        self.pool_mebibytes
    }

    /// Selects the GPU. At f32 it leaves the precision that [`Config::enable_use_gpu`] chose.
    pub fn enable_tensorrt(&mut self, precision_code: i32) -> Result<()> {
        (self.use_gpu, self.tensorrt_precision) = (true, Some(precision(precision_code)?));
        Ok(())
    }

    pub fn tensorrt_enabled(&self) -> bool {
        self.tensorrt_precision.is_some()
    }

    /// Only bf16 changes anything.
    pub fn enable_openvino(&mut self, precision_code: i32) {
        self.cpu_bfloat16 |= precision(precision_code) == Ok(Precision::Bf16);
    }

    /// Inputs and outputs always keep their types. Any other operator is refused at load, on a GPU below f32.
    pub fn keep_in_f32(&mut self, operators: Vec<String>) {
        self.kept_in_f32 = operators.into_iter().filter(|name| name != "feed" && name != "fetch").collect();
    }

    pub fn set_context_option(&mut self, name: &str, value: &str) -> Result<()> {
        Context::check_context_option(name, value).map(|()| drop(self.options.insert(name.into(), value.into())))
    }

    /// Overrides the process's flag for this config.
    pub fn set_flag(&mut self, name: &str, value: &str) -> Result<()> {
        flags::check(name, value).map(|()| drop(self.flags.insert(flags::bare(name).into(), value.into())))
    }

    /// The settings that have an effect, one to a line.
    pub fn summary(&self) -> String {
        let model = if self.buffers.is_some() { "in memory".into() } else { self.model_path().to_string_lossy() };
        let (gpu, precision) = self.target();
        let device = gpu.map_or("cpu".into(), |gpu| format!("gpu:{gpu}"));
        let mut text =
            format!("model: {model}\ndevice: {device}\nprecision: {precision}\nthreads: {}\n", self.threads.max(1));
        flags::effective(&self.flags()).for_each(|(name, value)| _ = writeln!(text, "FLAGS_{name}: {value}"));
        self.context_options().iter().for_each(|(name, value)| _ = writeln!(text, "{name}: {value}"));
        text
    }

    fn model_path(&self) -> &Path {
        if is_unset(&self.prog_file) { &self.model_dir } else { &self.prog_file }
    }

    fn active_xpu(&self) -> Option<&XpuConfig> {
        self.use_xpu.then_some(&self.xpu)
    }

    /// The GPU, if any, and the precision.
    fn target(&self) -> (Option<i64>, Precision) {
        if self.use_gpu {
            let lowered = self.tensorrt_precision.filter(|&precision| precision != Precision::F32);
            (Some(self.gpu_id as i64), lowered.unwrap_or(self.gpu_precision))
        } else if self.use_xpu {
            (Some(self.xpu.device_id), Precision::F32)
        } else {
            (None, if self.cpu_bfloat16 { Precision::Bf16 } else { Precision::F32 })
        }
    }

    fn flags(&self) -> Flags {
        let mut flags = flags::given();
        let is_in_environment = std::env::var_os(format!("FLAGS_{INITIAL_POOL}")).is_some_and(|size| !size.is_empty());
        if self.use_gpu && self.pool_mebibytes > 0 && !is_in_environment {
            flags.entry(INITIAL_POOL.into()).or_insert_with(|| self.pool_mebibytes.to_string());
        }
        for (family, tuning) in self.active_xpu().into_iter().flat_map(|xpu| [("conv", &xpu.conv), ("matmul", &xpu.fc)])
        {
            let settings = [
                ("level", tuning.level != 0, tuning.level.to_string()),
                ("file", !tuning.file.is_empty(), tuning.file.clone()),
                ("file_writeback", tuning.writeback, "True".into()),
            ];
            let given = settings.into_iter().filter(|&(_, is_given, _)| is_given);
            flags.extend(given.map(|(name, _, value)| (format!("{family}_autotune_{name}"), value)));
        }
        flags.extend(self.flags.clone());
        flags
    }

    pub(crate) fn context_options(&self) -> BTreeMap<String, String> {
        let mut options = BTreeMap::new();
        if let Some(xpu) = self.active_xpu() {
            if xpu.l3_autotune_size > 0 || xpu.l3.is_some() {
                let bytes = if xpu.l3_size > 0 { xpu.l3_size } else { xpu.l3_autotune_size };
                options.insert("fast_memory_bytes".into(), bytes.to_string());
            }
            if xpu.context_gm_size > 0 {
                options.insert("initial_arena_bytes".into(), xpu.context_gm_size.to_string());
            }
        }
        options.extend(self.options.clone());
        options
    }

    pub(crate) fn lent_stream(&self) -> Option<&Loan<Stream>> {
        self.stream.as_ref().or_else(|| self.active_xpu()?.stream.as_ref())
    }

    pub(crate) fn lent_memory(&self) -> Option<&Loan<gpu::Tensor>> {
        self.fast_memory.as_ref().or_else(|| self.active_xpu()?.l3.as_ref())
    }

    /// The model, and a warning if it is not quite what was asked for.
    pub(crate) fn load(&self) -> Result<(Model, Option<String>)> {
        let is_named = self.buffers.is_some() || !is_unset(self.model_path());
        ensure!(is_named, Option, "the Config names no model: call set_model first");
        let (gpu, precision) = self.target();
        if gpu.is_some() && precision != Precision::F32 && !self.kept_in_f32.is_empty() {
            let operators = Vec::from_iter(self.kept_in_f32.iter().map(String::as_str)).join(", ");
            return Err(refusal(&format!("keeping {operators} in f32"), "kept_in_f32"));
        }
        let device = gpu.map(ordinal).transpose()?.map_or(Device::Cpu, Device::Gpu);
        let mut options = flags::applied(&self.flags(), Options::new().device(device).precision(precision));
        let is_wish = gpu.is_none() && precision != Precision::F32;
        let lack = is_wish.then(|| options.clone().threads(1).device_description().err()).flatten();
        options = options.threads(self.threads.max(1) as usize);
        if lack.is_some() {
            options = options.precision(Precision::F32);
        }
        let loaded = match self.buffers.clone() {
            Some((graph, params)) => Model::from_shared_bytes(graph, params, &options),
            None if is_unset(&self.params_file) => Model::load(self.model_path(), &options),
            None => Model::load(self.model_path(), &options.params(&self.params_file)),
        };
        let stands_in = self.use_xpu && !self.use_gpu;
        let model =
            loaded.map_err(
                |error| if stands_in && error.kind() == ErrorKind::Device { error.at(NO_KUNLUN) } else { error },
            )?;
        Ok((model, lack.map(|lack| format!("running in f32: {lack}"))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_and_a_name_prefer_the_current_format() {
        let (folder, mut config) = (tempfile::tempdir().unwrap(), Config::default());
        let mut found = |written: &str| {
            std::fs::write(folder.path().join(written), "").unwrap();
            config.set_model(folder.path(), "v1.2".as_ref());
            assert_eq!(config.params_file, folder.path().join("v1.2.pdiparams"));
            config.prog_file.file_name().unwrap().to_owned()
        };
        assert_eq!(["other", "v1.2.pdmodel", "v1.2.json"].map(&mut found), ["v1.2.json", "v1.2.pdmodel", "v1.2.json"]);
    }

    #[test]
    fn tensorrt_lowers_the_precision_and_never_raises_it() {
        let mut config = Config { cpu_bfloat16: true, use_xpu: true, ..Config::default() };
        assert_eq!(config.target(), (Some(0), Precision::F32));
        config.enable_use_gpu(0, 1, 2).and_then(|()| config.enable_tensorrt(0)).unwrap();
        assert_eq!(config.target(), (Some(1), Precision::F16));
        config.enable_tensorrt(3).unwrap();
        assert!(config.enable_use_gpu(0, 2, 7).is_err() && config.enable_use_gpu(0, -1, 0).is_err());
        assert_eq!(config.target(), (Some(1), Precision::Bf16));
        config.enable_tensorrt(1).unwrap();
        assert_eq!(config.target(), (Some(1), Precision::F16));
    }
}
