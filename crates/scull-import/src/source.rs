//! Finding a model's files.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use scull_ir::{Broadcasting, Error, ErrorKind, Graph, Limit, Result, bail, ensure, error};

use crate::files::{Content, Folder, is_contained};
use crate::sniff::{self, Format};
use crate::{onnx, paddle};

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

impl Source {
    /// Opens a graph file, or the one model in a folder. Paddle parameters are found beside it unless given.
    pub fn locate(model: &Path, params: Option<&Path>) -> Result<Self> {
        let path = if model.is_dir() { only_model_in(model)? } else { model.to_path_buf() };
        let graph = Content::open(&path)?;
        let format = sniff::graph_format(&graph.view()?.bytes).map_err(|error| graph.blame(error))?;
        let beside = || (format != Format::Onnx).then(|| parameters_beside(&path)).flatten();
        let params = params.map(Path::to_path_buf).or_else(beside).map(|path| Content::open(&path)).transpose()?;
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
            sniff::check_parameters(&params.view()?.bytes).map_err(|error| params.blame(error))?;
        }
        Ok(self)
    }

    /// `onnx`, `paddle-legacy` or `paddle-pir`.
    pub fn format(&self) -> &'static str {
        self.format.name()
    }

    /// Reads the model. Large weights may point into its files, which stay mapped until those tensors are dropped.
    pub fn import(&self, broadcasting: Broadcasting) -> Result<Graph> {
        let (graph, folder) = (self.graph.view()?, Folder::new(self.path.as_deref().map(folder_of)));
        let params = match (&self.params, &self.path) {
            (Some(content), _) => paddle::Parameters::Combined(content),
            (None, Some(path)) if path.ends_with(OLD_GRAPH) => paddle::Parameters::Separate(&folder),
            (None, Some(path)) => paddle::Parameters::Missing(Some(path.with_extension("pdiparams"))),
            (None, None) => paddle::Parameters::Missing(None),
        };
        let imported = match self.format {
            Format::Onnx => onnx::import(graph.bytes.clone(), &folder, broadcasting),
            Format::PaddleLegacy => paddle::legacy::import(&graph.bytes, &params, broadcasting),
            Format::PaddlePir => paddle::pir::import(&graph.bytes, &params, broadcasting),
        };
        // Tensors blame their caller's input for a wrong length or index, and here the caller is the model.
        let of_model = |error: Error| if error.kind() == ErrorKind::Input { error!(Model, "{error}") } else { error };
        imported.map_err(|error| self.graph.blame(of_model(error)))
    }
}

/// The other files that the model at `model_path` needs, as paths relative to its folder. `graph` is its content.
pub fn companion_files(model_path: &str, graph: &[u8]) -> Vec<String> {
    let name = model_path.rsplit('/').next().unwrap_or_default();
    let mut files = match sniff::graph_format(graph) {
        Ok(Format::Onnx) => onnx::external_files(graph),
        Ok(_) if name == OLD_GRAPH => vec!["__params__".into()],
        Ok(_) => vec![format!("{}.pdiparams", name.rsplit_once('.').map_or(name, |(stem, _)| stem))],
        Err(_) => Vec::new(),
    };
    files.retain(|file| is_contained(file));
    files
}

fn folder_of(file: &Path) -> PathBuf {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_path_buf()
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| !path.is_dir());
    files.sort();
    Ok(files)
}

fn parameters_beside(graph: &Path) -> Option<PathBuf> {
    let usual =
        if graph.ends_with(OLD_GRAPH) { graph.with_file_name("__params__") } else { graph.with_extension("pdiparams") };
    let in_other_case = |path: &PathBuf| has_extension(path, "pdiparams") && path.file_stem() == graph.file_stem();
    if usual.exists() { Some(usual) } else { files_in(&folder_of(graph)).ok()?.into_iter().find(in_other_case) }
}

/// Whether a JSON file is a graph, and not one of the settings or vocabularies that lie beside models.
fn is_graph_json(path: &Path) -> bool {
    let marked = |bytes: &[u8]| bytes[..bytes.len().min(256)].windows(11).any(|word| word == b"\"base_code\"");
    let begins_as_graph = || Content::open(path).and_then(|file| file.view()).is_ok_and(|view| marked(&view.bytes));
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
