//! Which files a caller needs, found alike in a snapshot and on the hub.

use std::path::PathBuf;

use scull_import::Source;
use scull_ir::{ErrorKind, Result, error};

use super::Failure;
use super::address::Address;
use super::cache::Snapshot;

/// What a folder's model is called, in the order tried.
const USUAL_NAMES: [&str; 6] =
    ["inference.json", "inference.pdmodel", "model.onnx", "inference.onnx", "onnx/model.onnx", "__model__"];

pub(super) struct Request {
    pub address: Address,
    pub wanted: Wanted,
}

#[derive(PartialEq)]
pub(super) enum Wanted {
    File,
    /// A graph, which may be named by its folder. Its parameters come from elsewhere.
    Graph,
    /// A graph, and the parameters at this address of the same revision or else the files that go with it.
    Model(Option<Address>),
    /// A graph with the files that go with it, and any of these beside it.
    Package(Vec<String>),
}

/// Gives where a file's content lies, or `None` if there is no such file.
pub(super) type Lookup<'a> = dyn FnMut(&Address) -> Result<Option<PathBuf>, Failure> + 'a;

impl Request {
    /// What the main file may be called.
    pub fn candidates(&self) -> Result<Vec<Address>> {
        let name = self.address.name().to_ascii_lowercase();
        let is_graph = [".onnx", ".pdmodel", ".json", "__model__"].iter().any(|ending| name.ends_with(ending));
        if is_graph || self.wanted == Wanted::File {
            return Ok(vec![self.address.clone()]);
        }
        USUAL_NAMES.iter().map(|name| self.address.join(name)).collect()
    }

    /// Looks up the first candidate that exists, and all that goes with it. Gives that candidate.
    pub fn gather(&self, candidates: &[Address], lookup: &mut Lookup) -> Result<Address, Failure> {
        for main in candidates {
            let Some(content) = lookup(main)? else { continue };
            match &self.wanted {
                Wanted::File | Wanted::Graph => {}
                Wanted::Model(Some(params)) => _ = lookup(params)?.ok_or_else(|| does_not_exist(params))?,
                Wanted::Model(None) | Wanted::Package(_) => {
                    let graph = std::fs::read(content).map_err(|cause| error!(Model, "cannot read {main}: {cause}"))?;
                    let choices = scull_import::companion_files(&main.path, &graph);
                    drop(graph);
                    // If no choice is whole, the importer says what the model lacks.
                    for names in choices {
                        let mut is_whole = true;
                        for name in names {
                            is_whole &= lookup(&main.folder().join(&name)?)?.is_some();
                        }
                        if is_whole {
                            break;
                        }
                    }
                }
            }
            if let Wanted::Package(names) = &self.wanted {
                for name in names {
                    lookup(&main.folder().join(name)?)?;
                }
            }
            return Ok(main.clone());
        }
        let (folder, names) = (&self.address, USUAL_NAMES.join(", "));
        Err(match candidates {
            [only] => does_not_exist(only).into(),
            _ => error!(Model, "{folder} has none of {names}: give the model file's own path").into(),
        })
    }

    /// The main file, if the snapshot holds all that is needed.
    pub fn find_in(&self, snapshot: &Snapshot) -> Option<Address> {
        let main = self.candidates().ok()?.into_iter().find(|main| snapshot.has(main))?;
        let mut lookup = |address: &Address| match snapshot.has(address) {
            true => Ok(Some(snapshot.path(address))),
            false if snapshot.lacks(address) => Ok(None),
            false => Err(does_not_exist(address).into()),
        };
        self.gather(&[main], &mut lookup).ok()
    }

    pub fn params_in(&self, snapshot: &Snapshot) -> Option<PathBuf> {
        let Wanted::Model(params) = &self.wanted else { return None };
        params.as_ref().map(|params| snapshot.path(params))
    }

    /// Reads a model, which is the only check of files that came without a hash.
    pub fn check_in(&self, snapshot: &Snapshot, main: &Address) -> Result<()> {
        let locate = || Source::locate(&snapshot.path(main), self.params_in(snapshot).as_deref());
        let read = match self.wanted {
            Wanted::File => Ok(()),
            Wanted::Graph => locate().map(drop),
            Wanted::Model(_) | Wanted::Package(_) => locate().and_then(|source| source.import()).map(drop),
        };
        // A sound model may have an operator that Scull lacks.
        read.or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) })
    }
}

fn does_not_exist(address: &Address) -> scull_ir::Error {
    error!(Model, "{address} does not exist")
}
