//! Finding a model's files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use scull_ir::{DType, Error, ErrorKind, Graph, Guess, Limit, Result, bail, ensure, error};

use crate::files::{Content, Files, folder_of, is_contained, open_companion};
use crate::lower::Builder;
use crate::sniff::{self, Format};
use crate::variant::Guesses;
use crate::{Survey, Variant, onnx, paddle};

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
    /// Stand for the files that the graph names.
    copies: BTreeMap<String, Content>,
}

pub struct Imported {
    pub graph: Graph,
    /// Of all that was read, which tells whether two imports were of the same model.
    pub digest: u128,
    pub notes: Notes,
    pub variant: Variant,
    pub open: Openings,
    /// The files that the graph named.
    pub(crate) named: BTreeSet<String>,
}

/// How a file's other graphs may differ from one that was imported.
#[derive(Clone, Default)]
pub struct Openings {
    /// The inputs, optional or not, that declare no rank.
    pub unranked: Vec<String>,
    pub optional: Vec<OptionalInput>,
    /// In the order that they were made, each with the next most likely number.
    pub guesses: Vec<(Guess, i64)>,
}

/// One of an optional type, or one that has a default.
#[derive(Clone)]
pub struct OptionalInput {
    pub name: String,
    pub dtype: DType,
    /// Negative where they are open.
    pub sizes: Option<Vec<i64>>,
    pub has_default: bool,
}

impl Openings {
    pub fn is_empty(&self) -> bool {
        self.unranked.is_empty() && self.optional.is_empty() && self.guesses.is_empty()
    }
}

/// What a file tells its reader beside the graph. Paddle's formats tell nothing.
#[derive(Default)]
pub struct Notes {
    pub metadata: BTreeMap<String, String>,
    /// By the name of an input or output.
    pub axes: BTreeMap<String, Vec<DeclaredAxis>>,
    pub header: Header,
}

pub struct DeclaredAxis {
    pub size: Option<usize>,
    pub name: Option<String>,
}

/// What an ONNX file says of itself, under the format's own names. For Paddle's formats all of it is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    pub producer_name: String,
    pub producer_version: String,
    pub domain: String,
    pub version: i64,
    pub description: String,
    pub graph_name: String,
    pub graph_description: String,
    /// The float type of most of its weights.
    pub stored_as: Option<DType>,
}

impl Source {
    /// Opens a graph file, or the one model in a folder. Paddle parameters are found beside it unless given.
    pub fn locate(model: &Path, params: Option<&Path>) -> Result<Self> {
        let path = if model.is_dir() { only_model_in(model)? } else { model.to_path_buf() };
        let graph = Content::open(&path)?;
        let format = sniff::graph_format(&graph.head()?).map_err(|error| graph.blame(error))?;
        let beside = || (format != Format::Onnx).then(|| parameters_beside(&path)).flatten();
        let params = params.map(Content::open).or_else(|| Some(open_companion(&path, &beside()?))).transpose()?;
        Self { format, graph, params, path: Some(path), copies: BTreeMap::new() }.checked()
    }

    pub fn from_bytes(graph: Bytes, params: Option<Bytes>) -> Result<Self> {
        params.iter().chain([&graph]).try_for_each(|bytes| Limit::FileBytes.check(bytes.len()))?;
        let format = sniff::graph_format(&graph)?;
        let (graph, params) = (Content::Memory(graph), params.map(Content::Memory));
        Self { format, graph, params, path: None, copies: BTreeMap::new() }.checked()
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

    /// Has messages call the graph's file by the address that it came from.
    pub fn shown_as(mut self, name: &Path) -> Self {
        self.graph.rename(name);
        self
    }

    /// Reads no weights.
    pub fn survey(&self) -> Result<Survey> {
        match self.format {
            Format::Onnx => onnx::survey(&self.files()),
            Format::PaddleLegacy => paddle::legacy::survey(&self.graph.read(0..usize::MAX)?),
            Format::PaddlePir => paddle::pir::survey(&self.graph.read(0..usize::MAX)?),
        }
    }

    /// As [`Source::survey`], and goes through the graph to find the nodes whose attributes or types are refused too.
    pub fn survey_faults(&self) -> Result<Survey> {
        let mut survey = self.survey()?;
        let guesses = Rc::new(Guesses { faults: Some(Default::default()), ..Guesses::default() });
        _ = self.lower(&Variant::default(), guesses.clone(), &mut Openings::default());
        for fault in guesses.faults.iter().flat_map(|faults| faults.take()) {
            if !survey.unsupported.iter().any(|known| fault.starts_with(known.as_str())) {
                survey.unsupported.push(fault);
            }
        }
        Ok(survey)
    }

    pub fn import(&self) -> Result<Graph> {
        self.import_whole().map(|imported| imported.graph)
    }

    /// A source that later imports can count on, whatever happens to the files that gave `imported`.
    pub fn private_copy(&self, imported: &Imported) -> Result<Self> {
        let (files, params) = (self.files(), self.params.as_ref().map(Content::private_copy).transpose()?);
        let copy = |name: &String| Ok((name.clone(), files.open(name)?.private_copy()?));
        let copies = imported.named.iter().map(copy).collect::<Result<_>>()?;
        Ok(Self { graph: self.graph.private_copy()?, params, copies, ..self.clone() })
    }

    fn files(&self) -> Files {
        Files::new(self.graph.clone(), self.path.clone()).with_copies(self.copies.clone())
    }

    /// Fills `open` even if it fails.
    pub(crate) fn attempt(&self, variant: &Variant, open: &mut Openings) -> Result<Imported> {
        self.lower(variant, Rc::new(Guesses { known: variant.known.clone(), ..Guesses::default() }), open)
    }

    fn lower(&self, variant: &Variant, guesses: Rc<Guesses>, open: &mut Openings) -> Result<Imported> {
        let (mut notes, files) = (Notes::default(), self.files());
        let builder = Builder::guessing(guesses.clone());
        let params = match (&self.params, &self.path) {
            (Some(content), _) => paddle::Parameters::Combined(&files, content),
            (None, Some(path)) if path.ends_with(OLD_GRAPH) => paddle::Parameters::Separate(&files),
            (None, Some(path)) => paddle::Parameters::Missing(Some(path.with_extension("pdiparams"))),
            (None, None) => paddle::Parameters::Missing(None),
        };
        let whole = || self.graph.read(0..usize::MAX).inspect(|bytes| files.record(bytes));
        let imported = match self.format {
            Format::Onnx => onnx::import(builder, &files, variant, (&mut notes, open)),
            Format::PaddleLegacy => whole().and_then(|bytes| paddle::legacy::import(builder, &bytes, &params)),
            Format::PaddlePir => whole().and_then(|bytes| paddle::pir::import(builder, &bytes, &params)),
        };
        open.guesses = guesses.made.take();
        // A file that was written to explains whatever else went wrong.
        self.params.iter().try_for_each(Content::check_unchanged)?;
        let (digest, named) = files.finish()?;
        // Tensors blame their caller's input for a wrong length or index, and here the caller is the model.
        let of_model = |error: Error| if error.kind() == ErrorKind::Input { error!(Model, "{error}") } else { error };
        let graph = imported.map_err(|error| self.graph.blame(of_model(error)))?;
        Ok(Imported { graph, digest, notes, variant: variant.clone(), open: open.clone(), named })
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
