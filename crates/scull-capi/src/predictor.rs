//! The `PD_Predictor` functions.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

use scull::{Context, Model, TensorInfo, internal};
use scull_ir::{Result, bail};

use crate::arrays::{self, PD_IOInfos, PD_OneDimArrayCstr};
use crate::call::{guard, lock, text};
use crate::config::Config;
use crate::handles::{self, Object};
use crate::slot::{Role, Slot};
use crate::tensor::TensorHandle;
use crate::types::PD_Bool;

/// A model with one caller's inputs, outputs and working memory.
pub struct Predictor {
    model: Model,
    /// Made by the first run that needs it. Its lock is held for a whole run.
    context: Mutex<Option<Context>>,
    inputs: Vec<Arc<Mutex<Slot>>>,
    outputs: Vec<Arc<Mutex<Slot>>>,
    /// Absent from a clone.
    _config: Option<TakenConfig>,
}

impl Object for Predictor {
    const NAME: &str = "PD_Predictor";
}

/// The handle of the config that a predictor was made from. Paddle declares that it takes the config, but only its
/// older releases destroy it, so some programs go on to read or destroy it and some never do. Both work if it lives as
/// long as the predictor.
struct TakenConfig(usize);

impl Drop for TakenConfig {
    fn drop(&mut self) {
        handles::destroy::<Config>(std::ptr::without_provenance_mut(self.0));
    }
}

impl Predictor {
    fn new(model: Model, config: Option<TakenConfig>) -> Self {
        let slots = |tensors: &[TensorInfo], role| {
            tensors.iter().map(|info| Arc::new(Mutex::new(Slot::new(info, role)))).collect()
        };
        let (inputs, outputs) = (slots(model.inputs(), Role::Input), slots(model.outputs(), Role::Output));
        Self { model, context: Mutex::new(None), inputs, outputs, _config: config }
    }

    fn run(&self) -> Result<()> {
        let mut kept = lock(&self.context);
        // If this run fails, the last one's results must not pass for its own.
        self.outputs.iter().for_each(|slot| lock(slot).invalidate());
        let input = |slot: &Arc<Mutex<Slot>>| lock(slot).read(|slot| slot.contents(slot.dtype())).map(internal::wrap);
        let inputs = self.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let named: Vec<_> = self.model.inputs().iter().map(|info| info.name.as_str()).zip(&inputs).collect();
        // The context is out of its place meanwhile, so that a panic discards it.
        let mut context = kept.take().map_or_else(|| self.model.context(), Ok)?;
        let outputs = context.run(&named);
        *kept = Some(context);
        for (slot, output) in self.outputs.iter().zip(outputs?) {
            let mut output = internal::unwrap(output);
            if inputs.iter().any(|input| input.as_bytes().as_ptr() == output.bytes().as_ptr()) {
                // Unshares an input that the model passes through, which C may overwrite in place.
                output.bytes_mut();
            }
            lock(slot).store(output);
        }
        Ok(())
    }
}

fn with<T: Default>(predictor: *mut Predictor, body: impl FnOnce(&Predictor) -> Result<T>) -> T {
    guard(|| body(&*handles::get(predictor)?))
}

fn handle(slots: &[Arc<Mutex<Slot>>], role: Role, name: &CStr) -> Result<*mut TensorHandle> {
    let Some(slot) = slots.iter().find(|slot| *lock(slot).name == *name) else {
        let names: Vec<_> = slots.iter().map(|slot| format!("'{}'", lock(slot).name.to_string_lossy())).collect();
        bail!(Input, "the model has no {role} '{}': it has {}", name.to_string_lossy(), names.join(", "));
    };
    Ok(handles::give(TensorHandle(slot.clone())))
}

/// Loads the model. It takes the config, which is destroyed with the predictor, or at once if loading fails.
#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorCreate(config: *mut Config) -> *mut Predictor {
    guard(|| {
        let settings = handles::get(config)?.spend()?;
        let taken = TakenConfig(config.addr());
        Ok(handles::give(Predictor::new(settings.load()?, Some(taken))))
    })
}

/// A predictor for another thread. It shares the weights, and may outlive the original.
#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorClone(predictor: *mut Predictor) -> *mut Predictor {
    with(predictor, |predictor| Ok(handles::give(Predictor::new(predictor.model.clone(), None))))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorDestroy(predictor: *mut Predictor) {
    handles::destroy(predictor);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetInputNum(predictor: *mut Predictor) -> usize {
    with(predictor, |predictor| Ok(predictor.inputs.len()))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetInputNames(predictor: *mut Predictor) -> *mut PD_OneDimArrayCstr {
    with(predictor, |predictor| Ok(arrays::names(predictor.model.inputs())))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetInputInfos(predictor: *mut Predictor) -> *mut PD_IOInfos {
    with(predictor, |predictor| Ok(arrays::infos(predictor.model.inputs())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_PredictorGetInputHandle(
    predictor: *mut Predictor,
    name: *const c_char,
) -> *mut TensorHandle {
    // SAFETY: the caller's contract.
    with(predictor, |predictor| handle(&predictor.inputs, Role::Input, unsafe { text(name, "the name") }?))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetOutputNum(predictor: *mut Predictor) -> usize {
    with(predictor, |predictor| Ok(predictor.outputs.len()))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetOutputNames(predictor: *mut Predictor) -> *mut PD_OneDimArrayCstr {
    with(predictor, |predictor| Ok(arrays::names(predictor.model.outputs())))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorGetOutputInfos(predictor: *mut Predictor) -> *mut PD_IOInfos {
    with(predictor, |predictor| Ok(arrays::infos(predictor.model.outputs())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_PredictorGetOutputHandle(
    predictor: *mut Predictor,
    name: *const c_char,
) -> *mut TensorHandle {
    // SAFETY: the caller's contract.
    with(predictor, |predictor| handle(&predictor.outputs, Role::Output, unsafe { text(name, "the name") }?))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorRun(predictor: *mut Predictor) -> PD_Bool {
    with(predictor, |predictor| predictor.run().map(|()| 1))
}

/// Frees the working memory if it is over 128 MiB, and gives the bytes freed. Tensors keep their data.
#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorTryShrinkMemory(predictor: *mut Predictor) -> u64 {
    // Some programs call this after every run, and would otherwise lose every plan each time.
    const KEPT_BYTES: usize = 128 << 20;
    with(predictor, |predictor| {
        let mut context = lock(&predictor.context);
        let bytes = context.as_mut().and_then(internal::execution).map_or(0, |execution| execution.arena_bytes());
        Ok(context.take_if(|_| bytes > KEPT_BYTES).map_or(0, |_| bytes as u64))
    })
}

/// No effect: no intermediate tensor outlives a run.
#[unsafe(no_mangle)]
pub extern "C" fn PD_PredictorClearIntermediateTensor(predictor: *mut Predictor) {
    with(predictor, |_| Ok(()));
}

/// Lines of `key: value`. `version` is the release of Paddle whose interface this is, and `commit` has Scull's own.
#[unsafe(no_mangle)]
pub extern "C" fn PD_GetVersion() -> *const c_char {
    const VERSION: &str = concat!("version: 3.3.1\ncommit: scull-", env!("CARGO_PKG_VERSION"), "\nbranch: scull\n\0");
    guard(|| Ok(VERSION.as_ptr().cast()))
}
