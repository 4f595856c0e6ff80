use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::JoinHandle;

use super::*;

/// A hub on a loopback server that gives these answers in turn. Joining it gives the requests that it saw.
fn serving(cache: &Path, answers: &[String]) -> (Hub, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let answers = answers.to_vec();
    let serve = move |answer: String| {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(answer.as_bytes()).unwrap();
        request.join("\n")
    };
    let server = std::thread::spawn(move || answers.into_iter().map(serve).collect());
    (Hub::new(Some(endpoint), None, Some(cache.into())), server)
}

fn get(hub: &Hub, address: &str, wanted: Wanted) -> Result<PathBuf> {
    hub.obtain(&Address::parse(address)?, wanted, &mut Vec::new())
}

fn answer(status: u16, length: usize, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nConnection: close\r\nETag: \"{length}\"\r\nContent-Length: {length}\r\n\r\n{body}")
}

#[test]
fn a_file_is_cached_revalidated_updated_and_kept_through_failures() {
    let cache = tempfile::tempdir().unwrap();
    let text =
        |hub: &Hub| get(hub, "hf://owner/name/a b.txt", Wanted::File).map(|path| fs::read_to_string(path).unwrap());
    let cut = answer(200, 99, "cut short");
    let answers =
        [&cut, &answer(200, 3, "one"), &answer(304, 0, ""), &answer(200, 5, "three"), &answer(503, 0, ""), &cut];
    let (hub, server) = serving(cache.path(), &answers.map(String::clone));
    assert!(text(&hub).unwrap_err().to_string().starts_with("cannot download hf://owner/name/a b.txt"));
    for expected in ["one", "one", "three", "three", "three"] {
        assert_eq!(text(&hub).unwrap(), expected);
    }
    let requests = server.join().unwrap();
    assert!(requests[0].starts_with("GET /owner/name/resolve/main/a%20b.txt "));
    assert!(requests[2].to_lowercase().contains("if-none-match: \"3\""));
    assert_eq!(text(&Hub::new(None, None, Some(cache.path().into()))).unwrap(), "three");
}

#[test]
fn a_folder_gives_its_model_with_the_parameters() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, server) = serving(cache.path(), &[answer(200, 2, "{}"), answer(200, 1, "p")]);
    let graph = get(&hub, "hf://owner/name@v1/det/", Wanted::Model).unwrap();
    assert_eq!(graph, cache.path().join("owner/name/v1/det/inference.json"));
    assert_eq!(fs::read_to_string(graph.with_extension("pdiparams")).unwrap(), "p");
    assert!(server.join().unwrap()[1].starts_with("GET /owner/name/resolve/v1/det/inference.pdiparams "));
}

#[test]
fn a_folder_with_no_usual_name_says_what_was_tried() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, server) = serving(cache.path(), &vec![answer(404, 0, ""); USUAL_NAMES.len()]);
    let error = get(&hub, "hf://owner/name", Wanted::Model).unwrap_err();
    assert!(error.to_string().starts_with("hf://owner/name/ has none of inference.json, "), "{error}");
    server.join().unwrap();
}

#[test]
fn addresses_cannot_leave_the_cache() {
    for text in ["hf://owner", "hf://../name/f", "hf://owner/name@../f", "hf://owner/name/a/../../f", "hf://a/b//f"] {
        assert!(Address::parse(text).is_err(), "{text}");
    }
}
