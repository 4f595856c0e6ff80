//! Models on disk: named one by one, or laid out as Triton's `NAME/VERSION/`.

mod config;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use scull::Result;
use scull::hosting::{ensure, error};

pub use config::{Config, Policy};

const MAX_TEXT_BYTES: u64 = 16 << 20;

/// One version, as its files are now. Two are equal if nothing has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub version: u64,
    pub path: PathBuf,
    pub config: Config,
    /// Where its label files lie.
    folder: PathBuf,
    stamps: Vec<(PathBuf, u64, Option<SystemTime>)>,
}

/// A name goes into paths of the protocol and labels of metrics as it is.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |own: char| own.is_alphanumeric() || "-_.".contains(own);
    let is_valid = name.chars().all(is_plain) && name.starts_with(|own| own != '.');
    ensure!(is_valid, Option, "a model's name has only letters, digits, '-', '_' and '.', unlike '{name}'");
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|entry| entry.map(|it| it.path())).collect());
    let mut paths: Vec<PathBuf> =
        listed.map_err(|cause| error!(Model, "cannot read '{}': {cause}", folder.display()))?;
    paths.retain(|path| !name_of(path).starts_with('.'));
    paths.sort();
    Ok(paths)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read_text(path: &Path) -> Result<String> {
    let fits = fs::metadata(path).map_or(true, |own| own.len() <= MAX_TEXT_BYTES);
    ensure!(fits, Model, "'{}' has more than {MAX_TEXT_BYTES} bytes", path.display());
    fs::read_to_string(path).map_err(|cause| error!(Model, "cannot read '{}': {cause}", path.display()))
}

fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(stays, Model, "config.pbtxt names '{name}', which is outside its folder");
    Ok(folder.join(name))
}

impl Found {
    fn new(version: u64, path: PathBuf, config: Config, folder: PathBuf) -> Self {
        // Weights that lie beside a graph begin with its name.
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let files = match path.parent().filter(|_| !path.is_dir()) {
            Some(parent) => {
                let beside = entries(&Path::new(".").join(parent)).unwrap_or_default().into_iter();
                let is_own = |file: &PathBuf| {
                    name_of(file).strip_prefix(&*stem).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
                };
                beside.filter(is_own).collect()
            }
            None => entries(&path).unwrap_or_default(),
        };
        let stamp = |file: PathBuf| fs::metadata(&file).ok().map(|own| (file, own.len(), own.modified().ok()));
        let stamps = files.into_iter().filter_map(stamp).collect();
        Self { version, path, config, folder, stamps }
    }

    /// One from the command line.
    pub fn alone(path: &Path) -> Self {
        Self::new(1, path.into(), Config::default(), PathBuf::new())
    }

    /// By the output's name.
    pub fn labels(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let read = |(output, file): (&String, &String)| {
            let text = read_text(&inside(&self.folder, file)?)?;
            Ok((output.clone(), text.trim_start_matches('\u{feff}').lines().map(String::from).collect()))
        };
        self.config.label_files.iter().map(read).collect()
    }
}

/// Those that its policy allows, the latest first.
fn versions(folder: &Path) -> Result<Vec<Found>> {
    check_name(&name_of(folder))?;
    let file = folder.join("config.pbtxt");
    let config = if file.exists() { Config::parse(&read_text(&file)?) } else { Ok(Config::default()) };
    let (config, mut found) = (config.map_err(|error| error.at("config.pbtxt"))?, Vec::new());
    for path in entries(folder)?.into_iter().filter(|path| path.is_dir()) {
        let Ok(version) = name_of(&path).parse() else { continue };
        if !matches!(&config.versions, Policy::Specific(chosen) if !chosen.contains(&version)) {
            let model = config.default_model_filename.as_ref().map_or(Ok(path.clone()), |name| inside(&path, name))?;
            found.push(Found::new(version, model, config.clone(), folder.into()));
        }
    }
    found.sort_by_key(|own| std::cmp::Reverse(own.version));
    ensure!(!found.is_empty(), Model, "it has no folder of a version to serve, such as '1'");
    Ok(found)
}

pub fn scan(repository: &Path) -> Result<BTreeMap<String, Result<Vec<Found>>>> {
    let folders = entries(repository)?.into_iter().filter(|path| path.is_dir());
    let is_model = |folder: &PathBuf| !["__MACOSX", "lost+found"].contains(&&*name_of(folder));
    Ok(folders.filter(is_model).map(|folder| (name_of(&folder), versions(&folder))).collect())
}
