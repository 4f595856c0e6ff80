//! Telling from its first bytes what a file is, and saying so when it is not a model.

use scull_ir::{Error, Result, bail, ensure, error};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Onnx,
    PaddleLegacy,
    PaddlePir,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Onnx => "onnx",
            Self::PaddleLegacy => "paddle-legacy",
            Self::PaddlePir => "paddle-pir",
        }
    }
}

pub fn without_byte_order_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

pub fn refuse_pointer(bytes: &[u8]) -> Result<()> {
    let is_pointer = bytes.starts_with(b"version https://git-lfs");
    ensure!(!is_pointer, Model, "this is a Git LFS pointer, not the file itself: run 'git lfs pull'");
    Ok(())
}

/// Refuses the files that people most often mistake for a model.
fn refuse_lookalikes(bytes: &[u8]) -> Result<()> {
    refuse_pointer(bytes)?;
    let what = match bytes {
        _ if bytes.get(257..262) == Some(b"ustar") => "a tar archive: unpack it first",
        _ if bytes.get(4..8) == Some(b"ORTM") => "an .ort file, which only ONNX Runtime reads: use the original .onnx",
        [0x1f, 0x8b, ..] => "a gzip archive: unpack it first",
        [b'P', b'K', 3, 4, ..] => "a zip archive or a PyTorch checkpoint: unpack or export it first",
        [0x80, 2..=5, ..] => "a training checkpoint: export an inference model from it first",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a safetensors checkpoint, which holds no graph",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "UTF-16 text: save it as UTF-8",
        _ if bytes.trim_ascii_start().starts_with(b"<!") || bytes.starts_with(b"<html") => "a web page, not a model",
        _ => return Ok(()),
    };
    bail!(Model, "this is {what}")
}

fn is_parameters(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0; 4])
}

fn format_of(bytes: &[u8]) -> Option<Format> {
    // A legacy graph can begin with a newline and a brace too, but never with a quote after them.
    let members = without_byte_order_mark(bytes).trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
    match (members, bytes) {
        (Some([] | [b'"' | b'}', ..]), _) => Some(Format::PaddlePir),
        // The tags of a program's first block, and of a model's version, producer, graph or opset.
        (_, [0x0a, ..]) => Some(Format::PaddleLegacy),
        (_, [0x08 | 0x12 | 0x3a | 0x42, ..]) => Some(Format::Onnx),
        _ => None,
    }
}

pub fn graph_format(bytes: &[u8]) -> Result<Format> {
    ensure!(!bytes.is_empty(), Model, "the model file is empty");
    refuse_lookalikes(bytes)?;
    let swapped = "this is a Paddle parameters file, not a graph: are the two swapped?";
    ensure!(!is_parameters(bytes), Model, "{swapped}");
    format_of(bytes).ok_or_else(|| error!(Model, "this is not an ONNX or Paddle model"))
}

pub fn check_parameters(bytes: &[u8]) -> Result<()> {
    // Too short a file is reported as truncated, if the graph needs anything from it.
    if is_parameters(bytes) || bytes.len() < 4 {
        return Ok(());
    }
    refuse_lookalikes(bytes)?;
    ensure!(format_of(bytes).is_none(), Model, "this is a graph, not a Paddle parameters file: are the two swapped?");
    bail!(Model, "this is not a Paddle parameters file")
}

pub fn damaged(what: &str, cause: prost::DecodeError) -> Error {
    // The decoder's reason follows a preamble and the path to the bad field, as `Message.field` names, which can be long.
    let cause = cause.to_string();
    let reason: Vec<&str> = cause.split(": ").skip(1).skip_while(|part| !part.contains(' ')).collect();
    error!(Model, "the {what} is truncated or damaged: {}", reason.join(": "))
}
