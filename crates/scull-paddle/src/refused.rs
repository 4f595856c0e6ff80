//! What Paddle offers and Scull does not.

use scull::Error;
use scull::hosting::error;

/// The error for a `setting`, named as the caller's language has it, that asks for `feature`.
pub fn refusal(setting: &str, feature: &str) -> Error {
    let reason = match feature {
        "custom_device" => "Scull runs on CPUs and GPUs, and not on custom devices",
        "dla" => "Scull does not run on a DLA core, so use the GPU itself",
        "ipu" => "Scull does not run on an IPU, so use the CPU or a GPU",
        "kept_in_f32" => "Scull itself chooses what stays in f32",
        "kunlun" => "Scull has no Kunlun backend",
        "low_precision_io" => "inputs and outputs keep the types that the model declares",
        "native_config" => "Scull has only the one kind of predictor",
        _ => "Scull has nothing like it",
    };
    error!(Unsupported, "{setting} is not supported: {reason}")
}
