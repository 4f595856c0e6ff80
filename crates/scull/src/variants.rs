//! Finds the graph that a run needs, where a file stands for [several](scull_import::Variant).

use std::collections::VecDeque;

use scull_import::{Imported, Openings, Source, Variant};
use scull_ir::fork::{Brief, Turns};
use scull_ir::{Doubt, ErrorKind, Graph, error};

use crate::model::lock;
use crate::processing::Processing;
use crate::{Result, TensorInfo};

/// The most that are kept compiled, beside the one from the load.
const MAX_KEPT: usize = 16;

/// The most that one run tries.
const MAX_TRIED: usize = 32;

pub(crate) struct Variants {
    /// A private copy.
    source: Source,
    /// The one from the load.
    pub usual: Variant,
    pub open: Openings,
    /// Those that served the latest runs, the latest last. A run starts from one with its own inputs and ranks.
    recent: Brief<VecDeque<Variant>>,
}

/// What was made of the variants that runs asked for.
pub(crate) struct Kept<T> {
    made: Brief<VecDeque<(Variant, T)>>,
    /// So that callers who need the same one do not each make it.
    making: Turns<()>,
}

/// Runs one variant. After a failure, it lists the guesses that may be to blame.
type Attempt<'a, T> = &'a mut dyn FnMut(&Variant, &mut Vec<Doubt>) -> Result<T>;

fn push_recent<T>(list: &mut VecDeque<T>, item: T) {
    list.drain(..(list.len() + 1).saturating_sub(MAX_KEPT));
    list.push_back(item);
}

/// A graph that cannot be made is here the inputs' fault.
fn blame_inputs(error: crate::Error) -> crate::Error {
    if error.kind() == ErrorKind::Model { error!(Input, "the model does not fit these inputs: {error}") } else { error }
}

impl Variants {
    /// `None` if the file stands for one graph alone.
    pub fn of(source: &Source, imported: &Imported) -> Result<Option<Self>> {
        if imported.open.is_empty() {
            return Ok(None);
        }
        let (usual, open) = (imported.variant.clone(), imported.open.clone());
        Ok(Some(Self {
            source: source.private_copy(imported)?,
            recent: Brief::new([usual.clone()].into()),
            usual,
            open,
        }))
    }

    pub fn optional_inputs(&self) -> Vec<TensorInfo> {
        let info = |input: &scull_import::OptionalInput| {
            let shape: Vec<_> = input.sizes.iter().flatten().map(|&size| usize::try_from(size).ok()).collect();
            let (name, axis_names) = (input.name.clone(), vec![None; shape.len()]);
            let (dtype, has_any_rank, has_default) = (input.dtype, input.sizes.is_none(), input.has_default);
            TensorInfo { name, dtype, shape, axis_names, has_any_rank, has_default, declared_shape: None }
        };
        self.open.optional.iter().map(info).collect()
    }

    pub fn graph(&self, variant: &Variant, processing: &Processing) -> Result<Graph> {
        let mut graph = self.source.import_as(variant).map_err(blame_inputs)?.graph;
        processing.apply(&mut graph)?;
        variant.probe.map_or(Ok(()), |guess| graph.stop_at(guess)).map(|()| graph)
    }

    /// `asked` has the run's inputs and ranks, and no guesses.
    pub fn search<T>(&self, asked: &Variant, attempt: Attempt<T>) -> Result<T> {
        let is_alike = |own: &Variant| (&own.ranks, &own.given) == (&asked.ranks, &asked.given);
        let known = self.recent.lock().iter().rfind(|own| is_alike(own)).cloned();
        let (mut variant, mut failures) =
            (known.unwrap_or_else(|| asked.clone()), Vec::<(Variant, crate::Error)>::new());
        loop {
            let mut doubts = Vec::new();
            let error = match attempt(&variant, &mut doubts) {
                Ok(outputs) => {
                    let mut recent = self.recent.lock();
                    recent.retain(|own| !is_alike(own));
                    push_recent(&mut recent, variant);
                    return Ok(outputs);
                }
                Err(error) => error,
            };
            if let [Doubt::Undecided(guess, assumed)] = doubts[..] {
                _ = attempt(&Variant { probe: Some(guess), ..variant.clone() }, &mut doubts);
                doubts.retain(|&doubt| matches!(doubt, Doubt::Wrong(..)) && doubt != Doubt::Wrong(guess, assumed));
            }
            if doubts.is_empty() || failures.len() == MAX_TRIED {
                return Err(error);
            }
            failures.push((variant.clone(), error));
            for doubt in doubts {
                variant.known.extend(if let Doubt::Wrong(guess, found) = doubt { Some((guess, found)) } else { None });
            }
            if let Some((_, error)) = failures.iter().find(|(tried, _)| *tried == variant) {
                return Err(error.clone());
            }
        }
    }
}

impl<T: Clone> Kept<T> {
    pub fn new() -> Self {
        Self { made: Brief::default(), making: Turns::new(None) }
    }

    pub fn get(&self, variant: &Variant, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let find = || self.made.lock().iter().find(|(own, _)| own == variant).map(|(_, made)| Ok(made.clone()));
        find().unwrap_or_else(|| {
            let turns = self.making.mutex();
            let _turn = lock(&turns);
            find().unwrap_or_else(|| {
                make().inspect(|made| push_recent(&mut self.made.lock(), (variant.clone(), made.clone())))
            })
        })
    }
}
