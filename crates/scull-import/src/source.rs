//! Finding a model's files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use scull_ir::{Error, ErrorKind, Graph, Limit, Result, bail, ensure, error};

use crate::files::{Content, Files, folder_of, is_contained, open_companion};
use crate::sniff::{self, Format};
use crate::{Survey, onnx, paddle};

/// Paddle 1.x's name for a graph. Its parameters are in `__params__`, or else in a file each.
const OLD_GRAPH: &str = "__model__";

/// A model's files, or their bytes. Clones share them, and no file is in memory between imports.
#[derive(Clone, Debug)]
pub struct Source {
    format: Format,
    graph: Content,
    params: Option<Content>,
    /// Where the graph's file is, if it has one.
    path: Option<PathBuf>,
}

pub struct Imported {
    pub graph: Graph,
    /// Of all that was read, which tells whether two imports were of the same model.
    pub digest: u128,
    pub notes: Notes,
}

/// What a file tells its reader beside the graph. Paddle's formats tell nothing.
#[derive(Default)]
pub struct Notes {
    pub metadata: BTreeMap<String, String>,
    /// By the name of an input or output.
    pub axis_names: BTreeMap<String, Vec<Option<String>>>,
}

impl Source {
    /// Opens a graph file, or the one model in a folder. Paddle parameters are found beside it unless given.
    pub fn locate(model: &Path, params: Option<&Path>) -> Result<Self> {
        let path = if model.is_dir() { only_model_in(model)? } else { model.to_path_buf() };
        let graph = Content::open(&path)?;
        let format = sniff::graph_format(&graph.head()?).map_err(|error| graph.blame(error))?;
        let beside = || (format != Format::Onnx).then(|| parameters_beside(&path)).flatten();
        let params = params.map(Content::open).or_else(|| Some(open_companion(&path, &beside()?))).transpose()?;
        Self { format, graph, params, path: Some(path) }.checked()
    }

    pub fn from_bytes(graph: Bytes, params: Option<Bytes>) -> Result<Self> {
        params.iter().chain([&graph]).try_for_each(|bytes| Limit::FileBytes.check(bytes.len()))?;
        let format = sniff::graph_format(&graph)?;
        Self { format, graph: Content::Memory(graph), params: params.map(Content::Memory), path: None }.checked()
    }

    fn checked(self) -> Result<Self> {
        Limit::check_variables()?;
        if let Some(params) = &self.params {
            ensure!(self.format != Format::Onnx, Model, "an ONNX model takes no parameters file");
            sniff::check_parameters(&params.head()?).map_err(|error| params.blame(error))?;
        }
        Ok(self)
    }

    /// `onnx`, `paddle-legacy` or `paddle-pir`.
    pub fn format(&self) -> &'static str {
        self.format.name()
    }

    /// Reads no weights.
    pub fn survey(&self) -> Result<Survey> {
        match self.format {
            Format::Onnx => onnx::survey(&Files::new(self.graph.clone(), self.path.clone())),
            Format::PaddleLegacy => paddle::legacy::survey(&self.graph.read(0..usize::MAX)?),
            Format::PaddlePir => paddle::pir::survey(&self.graph.read(0..usize::MAX)?),
        }
    }

    pub fn import(&self) -> Result<Graph> {
        self.import_whole().map(|imported| imported.graph)
    }

    pub fn import_whole(&self) -> Result<Imported> {
        let mut notes = Notes::default();
        let files = Files::new(self.graph.clone(), self.path.clone());
        let params = match (&self.params, &self.path) {
            (Some(content), _) => paddle::Parameters::Combined(&files, content),
            (None, Some(path)) if path.ends_with(OLD_GRAPH) => paddle::Parameters::Separate(&files),
            (None, Some(path)) => paddle::Parameters::Missing(Some(path.with_extension("pdiparams"))),
            (None, None) => paddle::Parameters::Missing(None),
        };
        let whole = || self.graph.read(0..usize::MAX).inspect(|bytes| files.record(bytes));
        let imported = match self.format {
            Format::Onnx => onnx::import(&files, &mut notes),
            Format::PaddleLegacy => whole().and_then(|bytes| paddle::legacy::import(&bytes, &params)),
            Format::PaddlePir => whole().and_then(|bytes| paddle::pir::import(&bytes, &params)),
        };
        // A file that was written to explains whatever else went wrong.
        self.params.iter().try_for_each(Content::check_unchanged)?;
        let digest = files.finish()?;
        // Tensors blame their caller's input for a wrong length or index, and here the caller is the model.
        let of_model = |error: Error| if error.kind() == ErrorKind::Input { error!(Model, "{error}") } else { error };
        Ok(Imported { graph: imported.map_err(|error| self.graph.blame(of_model(error)))?, digest, notes })
    }
}

/// The other files that the model at `model_path` needs, as paths relative to its folder. `graph` is its content. Any one
/// of the lists will do, and the first is preferred.
pub fn companion_files(model_path: &str, graph: &[u8]) -> Vec<Vec<String>> {
    let name = model_path.rsplit('/').next().unwrap_or_default();
    let mut choices = match sniff::graph_format(graph) {
        Ok(Format::Onnx) => vec![onnx::external_files(graph)],
        Ok(_) if name == OLD_GRAPH => vec![vec!["__params__".into()], paddle::legacy::parameter_names(graph)],
        Ok(_) => vec![vec![format!("{}.pdiparams", name.rsplit_once('.').map_or(name, |(stem, _)| stem))]],
        Err(_) => Vec::new(),
    };
    choices.iter_mut().for_each(|files| files.retain(|file| is_contained(file)));
    choices
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    // A Mac keeps a file's attributes in a namesake that starts with `._`, on any disk or archive not its own.
    files.retain(|path| {
        !path.is_dir() && !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"))
    });
    files.sort();
    Ok(files)
}

fn parameters_beside(graph: &Path) -> Option<PathBuf> {
    let usual =
        if graph.ends_with(OLD_GRAPH) { graph.with_file_name("__params__") } else { graph.with_extension("pdiparams") };
    let in_other_case = |path: &PathBuf| has_extension(path, "pdiparams") && path.file_stem() == graph.file_stem();
    if usual.exists() { Some(usual) } else { files_in(folder_of(graph)).ok()?.into_iter().find(in_other_case) }
}

/// Whether a JSON file is a graph, and not one of the settings or vocabularies that lie beside models.
fn is_graph_json(path: &Path) -> bool {
    let marked = |bytes: &[u8]| bytes[..bytes.len().min(256)].windows(11).any(|word| word == b"\"base_code\"");
    let begins_as_graph = || Content::open(path).and_then(|file| file.head()).is_ok_and(|head| marked(&head));
    has_extension(path, "json") && (parameters_beside(path).is_some() || begins_as_graph())
}

fn only_model_in(folder: &Path) -> Result<PathBuf> {
    let files = files_in(folder).map_err(|cause| error!(Model, "cannot read '{}': {cause}", folder.display()))?;
    let is_graph = |path: &&PathBuf| {
        has_extension(path, "onnx")
            || has_extension(path, "pdmodel")
            || path.ends_with(OLD_GRAPH)
            || is_graph_json(path)
    };
    let folder = folder.display();
    match files.iter().filter(is_graph).collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        // One model, saved in both of Paddle's formats.
        [a, b] if a.file_stem() == b.file_stem() && has_extension(a, "json") && has_extension(b, "pdmodel") => {
            Ok(a.clone())
        }
        [] if files.iter().any(|path| has_extension(path, "pdparams")) => {
            bail!(Model, "'{folder}' holds a training checkpoint: export an inference model from it first")
        }
        [] => bail!(Model, "'{folder}' holds no .onnx, .pdmodel or Paddle .json model"),
        ref several => {
            let names: Vec<_> =
                several.iter().filter_map(|path| path.file_name()).map(|name| name.to_string_lossy()).collect();
            bail!(Model, "'{folder}' holds several models, so name one: {}", names.join(", "))
        }
    }
}
