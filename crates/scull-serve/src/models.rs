//! The loaded models, and how a new version takes over.
//!
//! A request holds on to the version that it found, so replacing one fails none. The old one is freed after its last.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use scull::hosting::{ensure, error};
use scull::{Model, Options, Result};

use crate::Limits;
use crate::batcher::Batcher;
use crate::metrics::Metrics;
use crate::refusal::{Outcome, refuse};
use crate::repository::{self, Found, Policy};

pub struct Served {
    pub name: String,
    pub found: Found,
    /// The first device's copy.
    pub model: Model,
    pub batcher: Batcher,
    pub labels: BTreeMap<String, Vec<String>>,
    batch_limit: usize,
}

/// Each one's versions, the latest first.
type Table = BTreeMap<String, Vec<Arc<Served>>>;

#[derive(Clone, Default)]
pub struct Models(Arc<RwLock<Arc<Table>>>);

impl Served {
    /// As Triton means it: with 0, the first axis is no batch.
    pub fn max_batch_size(&self) -> usize {
        self.found.config.max_batch_size.unwrap_or(if self.batcher.may_join() { self.batch_limit } else { 0 })
    }
}

impl Models {
    pub fn all(&self) -> Arc<Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// An empty version means the latest.
    pub fn get(&self, name: &str, version: &str) -> Outcome<Arc<Served>> {
        let all = self.all();
        let Some(versions) = all.get(name) else { refuse!(NOT_FOUND, "there is no model '{name}'") };
        match versions.iter().find(|own| version.is_empty() || version.parse() == Ok(own.found.version)) {
            Some(served) => Ok(served.clone()),
            None => refuse!(NOT_FOUND, "version {version} of '{name}' is not served"),
        }
    }

    pub fn versions(&self, name: &str) -> Vec<String> {
        self.all().get(name).into_iter().flatten().rev().map(|own| own.found.version.to_string()).collect()
    }

    fn set(&self, name: &str, versions: Vec<Arc<Served>>) {
        let mut table = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let table = Arc::make_mut(&mut table);
        if versions.is_empty() {
            table.remove(name)
        } else {
            table.insert(name.into(), versions)
        };
    }
}

type Scan = BTreeMap<String, Result<Vec<Found>, String>>;

pub struct Loader {
    named: Vec<(String, PathBuf)>,
    repository: Option<PathBuf>,
    devices: Vec<Options>,
    limits: Limits,
    metrics: Arc<Metrics>,
    /// What each model's files were when they were last acted on, so that a failure is not repeated.
    handled: Scan,
}

impl Loader {
    pub fn new(
        named: Vec<(String, PathBuf)>,
        repository: Option<PathBuf>,
        devices: Vec<Options>,
        limits: Limits,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        named.iter().try_for_each(|(name, _)| repository::check_name(name))?;
        Ok(Self { named, repository, devices, limits, metrics, handled: Scan::new() })
    }

    fn scan(&self) -> Result<Scan> {
        let mut all = self.repository.as_deref().map(repository::scan).transpose()?.unwrap_or_default();
        for (name, path) in &self.named {
            let other = all.insert(name.clone(), Ok(vec![Found::alone(path)]));
            ensure!(other.is_none(), Option, "two models have the name '{name}'");
        }
        Ok(all.into_iter().map(|(name, found)| (name, found.map_err(|error| error.to_string()))).collect())
    }

    fn load(&self, name: &str, found: &Found) -> Result<Served> {
        let copies =
            self.devices.iter().map(|options| Model::load(&found.path, options)).collect::<Result<Vec<_>>>()?;
        let (labels, batcher) = (found.labels()?, Batcher::start(&copies, self.limits, self.metrics.of_model(name))?);
        let joining = if batcher.may_join() { "joins requests" } else { "runs each request alone" };
        tracing::info!("loaded version {} of '{name}', which {joining}", found.version);
        let (model, batch_limit) = (copies[0].clone(), self.limits.batch);
        Ok(Served { name: name.into(), found: found.clone(), model, batcher, labels, batch_limit })
    }

    /// Serves the latest versions that load. Gives the reasons why any did not.
    fn update(&self, models: &Models, name: &str, found: &Result<Vec<Found>, String>) -> Vec<String> {
        let found = match found {
            Ok(found) => found,
            Err(cause) => return vec![format!("'{name}': {cause}")],
        };
        let current = models.all().get(name).cloned().unwrap_or_default();
        let count = if let Policy::Latest(count) = found[0].config.versions { count } else { usize::MAX };
        let (mut versions, mut faults) = (Vec::new(), Vec::new());
        for wanted in found {
            if versions.len() >= count.max(1) {
                break;
            }
            let old = current.iter().find(|own| own.found.version == wanted.version);
            if let Some(unchanged) = old.filter(|own| own.found == *wanted) {
                versions.push(unchanged.clone());
                continue;
            }
            let loaded = self.load(name, wanted).map(Arc::new);
            self.metrics.loaded(name, loaded.is_ok());
            faults
                .extend(loaded.as_ref().err().map(|error| format!("version {} of '{name}': {error}", wanted.version)));
            versions.extend(loaded.ok().or(old.cloned()));
        }
        if !versions.is_empty() {
            models.set(name, versions);
        }
        faults
    }

    /// Fails if any model has no version that loads.
    pub fn first_load(&mut self) -> Result<Models> {
        let (models, scan) = (Models::default(), self.scan()?);
        let is_idle = scan.is_empty() && self.repository.is_some();
        ensure!(!is_idle, Model, "the repository has no model: each is a folder, with one for each version inside");
        for (name, found) in &scan {
            let faults = self.update(&models, name, found);
            ensure!(models.all().contains_key(name), Model, "cannot load {}", faults[0]);
            faults.iter().for_each(|fault| tracing::warn!("cannot load {fault}"));
        }
        self.handled = scan;
        Ok(models)
    }

    /// Files are acted on once they have stayed the same for a period, since they may be on their way.
    fn follow(&mut self, models: &Models, before: &Scan, now: &Scan) {
        for (name, found) in now.iter().filter(|&(name, found)| before.get(name) == Some(found)) {
            if self.handled.insert(name.clone(), found.clone()).as_ref() != Some(found) {
                self.update(models, name, found).iter().for_each(|fault| tracing::warn!("cannot load {fault}"));
            }
        }
        for (name, _) in self.handled.extract_if(.., |name, _| !now.contains_key(name) && !before.contains_key(name)) {
            tracing::info!("'{name}' is no longer served, since its folder is gone");
            models.set(&name, Vec::new());
        }
    }

    pub fn watch(mut self, models: Models, period: Duration) -> Result<()> {
        let (mut before, mut last_fault) = (self.handled.clone(), None);
        let watch = move || {
            loop {
                std::thread::sleep(period);
                let scan = self.scan().map_err(|error| error.to_string());
                let fault = scan.as_ref().err().cloned();
                fault.iter().filter(|_| fault != last_fault).for_each(|fault| tracing::warn!("{fault}"));
                last_fault = fault;
                if let Ok(now) = scan {
                    self.follow(&models, &before, &now);
                    before = now;
                }
            }
        };
        let started = std::thread::Builder::new().name("scull-load".into()).stack_size(16 << 20).spawn(watch);
        started.map(drop).map_err(|cause| error!(Memory, "cannot start a thread: {cause}"))
    }
}
