//! A model's files, and what its `inference.yml` says about it.

use std::path::{Path, PathBuf};

use scull::hosting::{bail, ensure, error};
use scull::{Model, Options, Preparation, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;

const SETTINGS_FILE: &str = "inference.yml";
/// For values from 0 to 1.
const IMAGENET: Normalize = Normalize { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], scale: None };

pub(crate) struct Package {
    /// As the user wrote it, after the model's role.
    pub label: String,
    path: PathBuf,
    pub described: Option<Description>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Description {
    pub global: Global,
    pre_process: PreProcess,
    pub post_process: PostProcess,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Global {
    pub model_name: String,
}

#[derive(Default, Deserialize)]
struct PreProcess {
    transform_ops: Vec<Step>,
}

/// One of these is set. Any other step is refused.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "PascalCase")]
pub(crate) struct Step {
    decode_image: Option<Decode>,
    normalize_image: Option<Normalize>,
    pub rec_resize_img: Option<RecResize>,
    pub resize_image: Option<Resize>,
    pub crop_image: Option<Crop>,
    /// PaddleOCR's pipeline overrides the first, and the others are for training or implied.
    #[serde(rename = "DetResizeForTest", alias = "DetLabelEncode", alias = "MultiLabelEncode")]
    #[serde(alias = "CTCLabelEncode", alias = "KeepKeys", alias = "ToCHWImage")]
    _without_effect: IgnoredAny,
}

#[derive(Deserialize)]
struct Decode {
    img_mode: Order,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum Order {
    Rgb,
    Bgr,
}

#[derive(Clone, Deserialize)]
struct Normalize {
    mean: [f32; 3],
    std: [f32; 3],
    /// A number, or a quotient such as `1./255.`.
    scale: Option<serde_json::Value>,
}

#[derive(Deserialize)]
pub(crate) struct RecResize {
    pub image_shape: [usize; 3],
}

#[derive(Deserialize)]
pub(crate) struct Resize {
    /// The width and the height.
    pub size: Option<[usize; 2]>,
    pub resize_short: Option<usize>,
}

#[derive(Deserialize)]
pub(crate) struct Crop {
    pub size: usize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PostProcess {
    name: Option<String>,
    pub character_dict: Option<Vec<String>>,
    #[serde(rename = "Topk")]
    pub top_k: Option<TopK>,
    use_dilation: bool,
    score_mode: Option<String>,
    box_type: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct TopK {
    pub label_list: Option<Vec<String>>,
}

fn is_official(name: &str) -> bool {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    is_plain && ["PP-OCR", "PP-LCNet"].iter().any(|family| name.contains(family))
}

impl Package {
    /// `decoding` is what its `PostProcess` must be named, if it is.
    pub fn open(role: &str, model: &Path, decoding: Option<&str>) -> Result<Self> {
        let label = format!("{role} '{}'", model.display());
        let address = match model.to_str() {
            Some(address) if address.starts_with("hf://") => Some(address.into()),
            Some(name) if is_official(name) && !model.exists() => Some(format!("hf://PaddlePaddle/{name}")),
            _ => None,
        };
        let path =
            address.map_or(Ok(model.into()), |address: String| scull::download_model(&address, &[SETTINGS_FILE]))?;
        let file = if path.is_dir() { path.join(SETTINGS_FILE) } else { path.with_file_name(SETTINGS_FILE) };
        let described = file.exists().then(|| Description::read(&file, decoding)).transpose();
        let described = described.map_err(|error| error.at(file.display()).at(&label))?;
        Ok(Self { label, path, described })
    }

    pub fn step<T>(&self, pick: fn(&Step) -> &Option<T>) -> Option<&T> {
        self.described.iter().flat_map(|it| &it.pre_process.transform_ops).find_map(|step| pick(step).as_ref())
    }

    /// Reads the channels in the order that it names, or else in this one.
    pub fn ordered(&self, order: Order) -> Preparation {
        let order = self.step(|step| &step.decode_image).map_or(order, |decode| decode.img_mode);
        Preparation::new().channels(if order == Order::Bgr { &[2, 1, 0] } else { &[0, 1, 2] })
    }

    /// As [`Package::ordered`], with its own normalisation or else ImageNet's.
    pub fn normalized(&self, order: Order) -> Result<Preparation> {
        let Normalize { mean, std, scale } = self.step(|step| &step.normalize_image).cloned().unwrap_or(IMAGENET);
        let text = scale.map_or("1/255".into(), |scale| scale.as_str().map_or_else(|| scale.to_string(), Into::into));
        let (dividend, divisor) = text.split_once('/').unwrap_or((&text, "1"));
        let [Ok(dividend), Ok(divisor)] = [dividend, divisor].map(|number| number.trim().parse::<f32>()) else {
            bail!(Model, "{}: its scale '{text}' is no number", self.label);
        };
        let [mean, std] = [mean, std].map(|values| values.map(|value| value * divisor / dividend));
        Ok(self.ordered(order).normalize(&mean, &std))
    }

    pub fn load(&self, options: Options, preparation: Preparation) -> Result<Model> {
        Model::load(&self.path, &options.prepare(0, preparation)).map_err(|error| error.at(&self.label))
    }
}

impl Description {
    fn read(file: &Path, decoding: Option<&str>) -> Result<Self> {
        let bytes = std::fs::read(file).map_err(|cause| error!(Model, "{cause}"))?;
        let parsed = serde_saphyr::from_slice::<Self>(&bytes);
        let description = parsed.map_err(|cause| error!(Model, "{}", cause.without_snippet()))?;
        let PostProcess { name, use_dilation, score_mode, box_type, .. } = &description.post_process;
        if let Some(name) = name.as_deref().filter(|&name| Some(name) != decoding) {
            bail!(Model, "it is another kind of model: its PostProcess is {name}, not {}", decoding.unwrap_or("Topk"));
        }
        ensure!(!use_dilation, Unsupported, "use_dilation is not supported");
        for (key, value, usual) in [("score_mode", score_mode, "fast"), ("box_type", box_type, "quad")] {
            ensure!(value.as_ref().is_none_or(|value| value == usual), Unsupported, "{key} must be {usual}");
        }
        Ok(description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn package(text: &str) -> Result<Package, String> {
        let described = serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
        Ok(Package { label: String::new(), path: PathBuf::new(), described: Some(described) })
    }

    #[test]
    fn characters_stay_as_they_are_written() {
        let text =
            "PostProcess:\n  character_dict:\n  - y\n  - '0'\n  - 7\n  - '~'\n  - ''''\n  - \u{3000}\n  - N\n  - .\n";
        let characters = package(text).unwrap().described.unwrap().post_process.character_dict.unwrap();
        assert_eq!(characters, ["y", "0", "7", "~", "'", "\u{3000}", "N", "."]);
    }

    #[test]
    fn a_scale_is_a_number_or_a_quotient() {
        let expected = Preparation::new().channels(&[0, 1, 2]).normalize(&[4.0, 8.0, 12.0], &[2.0; 3]);
        for scale in ["0.25", "1./4.", "'1 / 4'"] {
            let normalize = format!("NormalizeImage: {{mean: [1, 2, 3], std: [0.5, 0.5, 0.5], scale: {scale}}}");
            let steps = format!("[{{DecodeImage: {{img_mode: RGB}}}}, {{ToCHWImage: null}}, {{{normalize}}}]");
            let package = package(&format!("PreProcess: {{transform_ops: {steps}}}")).unwrap();
            assert_eq!(package.normalized(Order::Bgr).unwrap(), expected);
        }
    }

    #[test]
    fn an_unknown_step_is_refused_by_name() {
        let refusal = package("PreProcess: {transform_ops: [{Sharpen: {}}]}").err().unwrap();
        assert!(refusal.contains("Sharpen"), "{refusal}");
    }
}
