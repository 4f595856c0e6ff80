//! Paddle's flags, from `FLAGS_*` variables and from [`Options::flag`](crate::Options::flag).

use std::ffi::OsString;
use std::path::PathBuf;

use scull_gpu::GpuOptions;
use scull_ir::{Result, error};

/// Where a flag's value goes.
enum Field<'a> {
    Switch(&'a mut bool),
    Mebibytes(&'a mut i64),
    Level(&'a mut u32),
    File(&'a mut Option<PathBuf>),
}

fn fields(options: &mut GpuOptions) -> [(&'static str, Field<'_>); 12] {
    let (conv, matmul) = (&mut options.conv_tuning, &mut options.matmul_tuning);
    [
        ("conv_workspace_size_limit", Field::Mebibytes(&mut options.workspace_limit_mib)),
        ("cudnn_exhaustive_search", Field::Switch(&mut options.exhaustive_search)),
        ("cudnn_deterministic", Field::Switch(&mut options.deterministic)),
        ("enable_cudnn_frontend", Field::Switch(&mut options.cudnn_frontend)),
        ("flash_attn_available", Field::Switch(&mut options.flash_attention)),
        ("mem_efficient_attn_available", Field::Switch(&mut options.memory_efficient_attention)),
        ("conv_autotune_level", Field::Level(&mut conv.level)),
        ("conv_autotune_file", Field::File(&mut conv.path)),
        ("conv_autotune_file_writeback", Field::Switch(&mut conv.writeback)),
        ("matmul_autotune_level", Field::Level(&mut matmul.level)),
        ("matmul_autotune_file", Field::File(&mut matmul.path)),
        ("matmul_autotune_file_writeback", Field::Switch(&mut matmul.writeback)),
    ]
}

/// The defaults, overridden by the environment and then by `given`. Variables that name other flags belong to other
/// programs and are left alone, and an empty one counts as unset.
pub(crate) fn gpu_options(
    variable: &dyn Fn(&str) -> Option<OsString>,
    given: &[(String, String)],
) -> Result<GpuOptions> {
    let mut options = GpuOptions::default();
    for (name, _) in given {
        find(&mut options, name)?;
    }
    for (name, field) in fields(&mut options) {
        let from_caller = given.iter().rfind(|(other, _)| bare(other) == name).map(|(_, value)| value.into());
        let from_environment = || variable(&format!("FLAGS_{name}")).filter(|value| !value.is_empty());
        if let Some(value) = from_caller.or_else(from_environment) {
            let invalid = |expected| error!(Option, "FLAGS_{name} must be {expected}, found '{}'", value.display());
            field.set(&value).map_err(invalid)?;
        }
    }
    Ok(options)
}

/// A flag's value as text.
pub(crate) fn value(options: &mut GpuOptions, name: &str) -> Result<String> {
    Ok(match find(options, name)? {
        Field::Switch(on) => on.to_string(),
        Field::Mebibytes(limit) => limit.to_string(),
        Field::Level(level) => level.to_string(),
        Field::File(path) => path.as_ref().map_or(String::new(), |path| path.display().to_string()),
    })
}

fn bare(name: &str) -> &str {
    name.strip_prefix("FLAGS_").unwrap_or(name)
}

fn find<'a>(options: &'a mut GpuOptions, name: &str) -> Result<Field<'a>> {
    let fields = fields(options);
    let names = fields.each_ref().map(|(name, _)| *name);
    let found = fields.into_iter().find(|(known, _)| *known == bare(name)).map(|(_, field)| field);
    found.ok_or_else(|| error!(Option, "unknown flag '{name}': the flags are {}", names.join(", ")))
}

impl Field<'_> {
    /// Fails with what was expected.
    fn set(self, value: &OsString) -> Result<(), &'static str> {
        let text = value.to_str().unwrap_or_default().trim();
        match self {
            Self::Switch(on) => *on = boolean(text).ok_or("true, false, 1 or 0")?,
            Self::Mebibytes(limit) => *limit = text.parse().map_err(|_| "a whole number of MiB")?,
            Self::Level(level) => *level = text.parse().map_err(|_| "a level from 0 up")?,
            Self::File(path) => *path = (!value.is_empty()).then(|| value.into()),
        }
        Ok(())
    }
}

pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "f" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(environment: &[(&str, &str)], given: &[(&str, &str)]) -> Result<GpuOptions> {
        let variable = |name: &str| environment.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into());
        gpu_options(&variable, &given.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Vec<_>>())
    }

    #[test]
    fn the_caller_overrides_the_environment_which_overrides_the_defaults() {
        let environment = [("FLAGS_cudnn_deterministic", "True"), ("FLAGS_conv_workspace_size_limit", "junk")];
        let given = [("FLAGS_conv_workspace_size_limit", "-1"), ("matmul_autotune_file", "a b.json")];
        let mut options = resolve(&environment, &given).unwrap();
        assert!(options.deterministic && options.cudnn_frontend && !options.exhaustive_search);
        assert_eq!((options.workspace_limit_mib, &options.conv_tuning.path), (-1, &None));
        assert_eq!(value(&mut options, "matmul_autotune_file").unwrap(), "a b.json");
        assert_eq!(resolve(&[("FLAGS_conv_workspace_size_limit", "")], &[]).unwrap().workspace_limit_mib, 512);
    }

    #[test]
    fn bad_names_and_values_are_named() {
        let message = |environment, given| resolve(environment, given).map(drop).unwrap_err().to_string();
        let bad_value = message(&[("FLAGS_cudnn_deterministic", "maybe")], &[]);
        assert_eq!(bad_value, "FLAGS_cudnn_deterministic must be true, false, 1 or 0, found 'maybe'");
        assert!(message(&[], &[("cudnn_determinstic", "1")]).starts_with("unknown flag 'cudnn_determinstic'"));
    }
}
