use std::fs;
use std::path::Path;

use super::*;

const SAMPLE: &str = include_str!("sample-v1.json");

fn key(problem: &str) -> Key {
    Key { problem: problem.into(), device: "device".into(), library: "library 1.0".into() }
}

fn entry(choice: &str, microseconds: f32) -> Entry {
    Entry { choice: choice.into(), microseconds }
}

fn open(path: &Path, level: u32) -> Store {
    Store::open(Settings { level, path: Some(path.into()), writeback: true })
}

fn file_with(text: &str) -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning.json");
    fs::write(&path, text).unwrap();
    (folder, path)
}

#[test]
fn version_1_is_read_and_written() {
    let (folder, path) = file_with(SAMPLE);
    let store = open(&path, 0);
    assert_eq!(store.get(&key("first")), Some(entry("engine 58,2=3", 12.5)));
    assert_eq!(store.get(&Key { device: "other".into(), ..key("first") }), None);
    assert_eq!(store.get(&Key { library: "library 1.1".into(), ..key("first") }), None);
    assert_eq!(store.warning(), None);

    let new = folder.path().join("new/folder/tuning.json");
    open(&new, 1).insert(key("first"), entry("engine 58,2=3", 12.5));
    open(&new, 9).insert(key("second"), entry("tile 64x128", 3.0));
    assert_eq!(fs::read_to_string(new).unwrap(), SAMPLE);
}

#[test]
fn a_deeper_level_times_more_and_redoes_shallow_results() {
    let timed = [0, 1, 2, 9].map(|level| Settings { level, ..Settings::default() }.candidates_to_time());
    assert_eq!(timed, [0, BEST_FEW, usize::MAX, usize::MAX]);

    let (_folder, path) = file_with(SAMPLE);
    let store = open(&path, 9);
    assert_eq!(["first", "second"].map(|name| store.get(&key(name)).is_some()), [false, true]);
    store.insert(key("first"), entry("better", 9.0));
    store.insert(key("first"), entry("unmeasured", f32::NAN));
    store.save().unwrap();
    assert_eq!(open(&path, 1).get(&key("first")), Some(entry("better", 9.0)));
}

#[test]
fn without_writeback_results_stay_in_memory() {
    let (_folder, path) = file_with(SAMPLE);
    let store = Store::open(Settings { level: 1, path: Some(path.clone()), writeback: false });
    store.insert(key("third"), entry("choice", 1.0));
    assert_eq!(store.get(&key("third")), Some(entry("choice", 1.0)));
    drop(store);
    assert_eq!(fs::read_to_string(path).unwrap(), SAMPLE);
}

#[test]
fn several_writers_lose_nothing_and_readers_see_whole_files() {
    let (_folder, path) = file_with("");
    let shared = open(&path, 1);
    std::thread::scope(|scope| {
        for writer in 0..6 {
            let (path, shared) = (&path, &shared);
            scope.spawn(move || {
                for index in 0..10 {
                    // Each store opens the lock file itself, just as another process would.
                    let own = open(path, 1);
                    let store = if writer < 2 { shared } else { &own };
                    store.insert(key(&format!("{writer} {index}")), entry("choice", 1.0));
                    store.save().unwrap();
                    assert_eq!(own.warning(), None);
                }
            });
        }
    });
    assert_eq!(file::read(&path).unwrap().records().count(), 60);
}

#[test]
fn a_file_that_is_not_understood_gives_a_warning_and_is_left_alone() {
    for (text, reason) in [
        (SAMPLE[..SAMPLE.len() / 2].to_owned(), "damaged"),
        (SAMPLE.replace("12.5", "\"soon\""), "damaged"),
        (SAMPLE.replace("12.5", "1e99"), "damaged"),
        (SAMPLE.replace("\"level\":1", "\"level\":1,\"note\":0"), "damaged"),
        ("[".repeat(100_000), "not Scull's"),
        ("conv 1 2 3\n".to_owned(), "not Scull's"),
        (SAMPLE.replace("scull-tuning", "other"), "not Scull's"),
        (r#"{"format":"scull-tuning","version":2,"entries":{}}"#.to_owned(), "version 2"),
        (" ".repeat(17 << 20), "larger than 16 MiB"),
    ] {
        let (folder, path) = file_with(&text);
        let store = open(&path, 1);
        assert!(store.warning().unwrap().contains(reason), "{:?}", store.warning());
        store.insert(key("third"), entry("choice", 1.0));
        assert!(store.save().unwrap_err().contains(reason));
        assert!(store.get(&key("third")).is_some());
        drop(store);
        assert!(fs::read_to_string(&path).unwrap() == text);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(open(folder.path(), 1).warning().unwrap().contains("not a regular file"));
}

#[test]
fn a_file_with_changed_bytes_is_extended_or_left_alone() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..500 {
        let mut text = SAMPLE.to_owned();
        let start = random.usize(..text.len() - 2);
        text.replace_range(start..start + random.usize(..3), &random.char(' '..='~').to_string());
        let (_folder, path) = file_with(&text);
        let store = open(&path, 1);
        store.insert(key("third"), entry("choice", 1.0));
        match store.save() {
            Ok(()) => assert!(open(&path, 1).get(&key("third")).is_some(), "{text}"),
            Err(_) => assert_eq!(fs::read_to_string(&path).unwrap(), text),
        }
    }
}

/// The test runs itself under a limit on file size. The limit's signal kills it in mid-write; with the signal ignored,
/// the write fails as on a full disk.
#[cfg(unix)]
#[test]
fn a_killed_writer_and_a_full_disk_lose_nothing() {
    const VARIABLE: &str = "TUNING_FILE_UNDER_TEST";
    if let Some(path) = std::env::var_os(VARIABLE) {
        let store = open(path.as_ref(), 1);
        store.insert(key("third"), entry(&"long".repeat(1000), 1.0));
        assert!(store.save().is_err() && store.get(&key("third")).is_some());
        return;
    }
    let (folder, path) = file_with(SAMPLE);
    for (setting, survives) in [("", false), ("trap '' XFSZ;", true)] {
        let script = format!("{setting} ulimit -c 0; ulimit -f 1; exec \"$0\" a_killed_writer");
        let mut shell = std::process::Command::new("sh");
        let child = shell.args(["-c", &script]).arg(std::env::current_exe().unwrap()).env(VARIABLE, &path).output();
        assert_eq!(child.unwrap().status.code(), survives.then_some(0));
        assert_eq!(fs::read_to_string(&path).unwrap(), SAMPLE);
        // Beside the file and its lock, only a killed writer leaves anything, which the next one removes.
        assert_eq!(fs::read_dir(&folder).unwrap().count(), if survives { 2 } else { 3 });
    }
    let store = open(&path, 1);
    store.insert(key("third"), entry("choice", 1.0));
    store.save().unwrap();
    assert_eq!(file::read(&path).unwrap().records().count(), 3);
}

#[test]
fn a_read_only_file_is_used_but_not_changed_and_results_wait() {
    let (_folder, path) = file_with(SAMPLE);
    let writable = fs::metadata(&path).unwrap().permissions();
    let mut read_only = writable.clone();
    read_only.set_readonly(true);
    fs::set_permissions(&path, read_only).unwrap();

    let store = open(&path, 1);
    assert!(store.get(&key("first")).is_some());
    store.insert(key("third"), entry("choice", 1.0));
    assert!(store.check_writable().unwrap_err().contains("read-only"));
    assert!(store.save().is_err());
    assert!(store.warning().unwrap().contains("read-only"));
    assert_eq!(fs::read_to_string(&path).unwrap(), SAMPLE);

    fs::set_permissions(&path, writable).unwrap();
    store.save().unwrap();
    assert_eq!(file::read(&path).unwrap().records().count(), 3);
}

#[test]
fn results_serve_from_memory_where_no_folder_can_be_made() {
    let (_folder, plain_file) = file_with("");
    let store = open(&plain_file.join("home/tuning.json"), 1);
    store.insert(key("third"), entry("choice", 1.0));
    assert!(store.save().is_err() && store.warning().is_some());
    assert_eq!(store.get(&key("third")), Some(entry("choice", 1.0)));
}

#[test]
fn checking_finds_a_file_that_cannot_be_made_and_makes_none() {
    let (folder, path) = file_with(SAMPLE);
    assert!(open(&path.join("below.json"), 1).check_writable().unwrap_err().contains("cannot be written"));
    let new = folder.path().join("new.json");
    open(&new, 1).check_writable().unwrap();
    assert!(!new.exists());
}

#[cfg(unix)]
#[test]
fn saving_keeps_a_link_and_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (folder, path) = file_with(SAMPLE);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o660)).unwrap();
    let link = folder.path().join("link");
    symlink("tuning.json", &link).unwrap();
    open(&link, 1).insert(key("third"), entry("choice", 1.0));
    assert!(link.is_symlink());
    assert!(open(&path, 1).get(&key("third")).is_some());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o660);
}

#[test]
fn the_oldest_results_make_way_at_the_size_limit() {
    let (_folder, path) = file_with("");
    let store = open(&path, 1);
    let large = entry(&"x".repeat(table::LIMIT_BYTES / 3), 1.0);
    for name in ["a", "b", "a", "c"] {
        store.insert(key(name), large.clone());
        store.save().unwrap();
    }
    for store in [store, open(&path, 1)] {
        assert_eq!(["a", "b", "c"].map(|name| store.get(&key(name)).is_some()), [true, false, true]);
    }
}
