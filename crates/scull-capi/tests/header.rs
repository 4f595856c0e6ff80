use std::path::Path;

#[test]
fn the_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate().unwrap();
    let header = folder.join("include/pd_inference_api.h");
    if std::env::var_os("SCULL_UPDATE_HEADER").is_some() {
        bindings.write_to_file(&header);
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    let is_current = std::fs::read(header).unwrap() == generated;
    assert!(is_current, "the header is stale: run `SCULL_UPDATE_HEADER=1 cargo test -p scull-capi`");
}
