//! Opens a tuning file and adds a result. A good file must take it, and a bad one must stay as it was.

#![no_main]

use scull_compile::tuning::{Entry, Key, Settings, Store};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning.json");
    std::fs::write(&path, bytes).unwrap();
    let open = || Store::open(Settings { level: 1, path: Some(path.clone()), writeback: true });
    let (store, key) = (open(), Key { problem: "new".into(), device: "fuzz".into(), library: "none".into() });
    store.insert(key.clone(), Entry { choice: "tile".into(), microseconds: 1.0 });
    let _ = store.save();
    match store.warning() {
        Some(_) => assert_eq!(std::fs::read(&path).unwrap(), bytes),
        None => assert!(open().get(&key).is_some()),
    }
});
