//! One file can stand for several graphs, since a graph's ranks and inputs are fixed and a file's need not be.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use scull_ir::{ErrorKind, Guess, Result};

use crate::{Imported, Openings, Source};

/// The most imports that a search makes, for ranks and again for guesses.
const MAX_ATTEMPTS: usize = 40;

/// The likeliest first.
const RANKS: [usize; 6] = [4, 2, 3, 1, 0, 5];

/// Which of a file's graphs is meant.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    /// Of the inputs that declare none.
    pub ranks: BTreeMap<String, usize>,
    /// The optional inputs that are given. They follow the others, in the file's order.
    pub given: BTreeSet<String>,
    /// The numbers that runs have shown, in place of guesses.
    pub known: BTreeMap<Guess, i64>,
    /// Asks only for the true value of this guess.
    pub probe: Option<Guess>,
}

/// What the builders of one import share.
#[derive(Default)]
pub struct Guesses {
    pub known: BTreeMap<Guess, i64>,
    /// Those that were not known, each with the next most likely number.
    pub made: RefCell<Vec<(Guess, i64)>>,
    /// Set if a node that is refused is only to be listed.
    pub faults: Option<RefCell<Vec<String>>>,
}

/// A graph that is inconsistent may be so for the variant's sake. Any other failure is the file's.
fn may_differ(outcome: &Result<Imported>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Model)
}

impl Source {
    /// Any graph that the file stands for.
    pub fn import_whole(&self) -> Result<Imported> {
        let mut open = Openings::default();
        let first = self.search(&Variant::default(), &mut open);
        let count = open.unranked.len();
        if first.is_ok() || (count == 0 && (open.optional.is_empty() || !may_differ(&first))) {
            return first;
        }
        let uniform = RANKS.map(|rank| vec![rank; count]);
        let digit = |number: usize, place| RANKS[number / RANKS.len().saturating_pow(place) % RANKS.len()];
        let mixed = (1..).map(|number| (0..count as u32).map(|place| digit(number, place)).collect());
        let (mut seen, mut failure) = (BTreeSet::new(), None);
        let optional: BTreeSet<String> = open.optional.iter().map(|input| input.name.clone()).collect();
        for ranks in uniform.into_iter().chain(mixed).take(MAX_ATTEMPTS) {
            for given in [BTreeSet::new(), optional.clone()] {
                let is_there = |(name, _): &(String, usize)| given.contains(name) || !optional.contains(name);
                let ranks = open.unranked.iter().cloned().zip(ranks.iter().copied()).filter(is_there).collect();
                let variant = Variant { ranks, given, ..Variant::default() };
                if seen.insert(variant.clone()) {
                    match self.import_as(&variant) {
                        Ok(imported) => return Ok(imported),
                        Err(error) => _ = failure.get_or_insert(error),
                    }
                }
            }
        }
        failure.map_or(first, Err)
    }

    /// Where the likeliest guesses give no graph, others are tried.
    pub fn import_as(&self, variant: &Variant) -> Result<Imported> {
        self.search(variant, &mut Openings::default())
    }

    fn search(&self, variant: &Variant, open: &mut Openings) -> Result<Imported> {
        let first = self.attempt(variant, open);
        if !may_differ(&first) {
            return first;
        }
        // The last guesses are nearest to the failure.
        let made: Vec<(Guess, i64)> = open.guesses.iter().rev().copied().take(16).collect();
        let mut others = (1..(1usize << made.len()).min(MAX_ATTEMPTS)).map(|bits| {
            let mut other = variant.clone();
            other.known.extend((0..made.len()).filter(|place| bits >> place & 1 == 1).map(|place| made[place]));
            let imported = self.attempt(&other, &mut Openings::default())?;
            Ok(Imported { variant: variant.clone(), open: open.clone(), ..imported })
        });
        others.find(Result::is_ok).unwrap_or(first)
    }
}
