//! Runs the examples as their users would.

mod file_daemon;
mod jobs;

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// Builds the examples and the command, which `cargo test` does only when it runs every target.
fn program(name: &str) -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let folder = FOLDER.get_or_init(|| {
        let arguments =
            ["build", "--quiet", "--workspace", "--examples", "--bins", "--message-format=json"];
        let built = Command::new(env!("CARGO")).args(arguments).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let mut notes = serde_json::Deserializer::from_slice(&built.stdout).into_iter();
        let program = |note: serde_json::Result<serde_json::Value>| {
            Some(PathBuf::from(note.ok()?["executable"].as_str()?))
                .filter(|path| path.ends_with("first_message"))
        };
        notes.find_map(program).unwrap().parent().unwrap().to_owned()
    });
    folder.join(name)
}

/// The command that runs an example under a watchdog.
fn example(name: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("300").arg(program(name));
    command
}

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_runs_everywhere(name: &str, expected: &str) {
    for provider in ["shm", "scif", "tcp"] {
        let output = output_of(example(name).env("SELVEDGE_PROVIDER", provider));
        assert!(output.contains(expected), "on {provider}: {output}");
    }
}

#[test]
fn block_cache() {
    assert_runs_everywhere("block_cache", "1024 blocks came in 8 posts");
}

#[test]
fn collectives() {
    assert_runs_everywhere("collectives", "16 processes passed 1000 barriers and broadcasts");
}

#[test]
fn first_message() {
    assert_runs_everywhere("first_message", "Bob got \"hello\"");
}

#[test]
fn mio_server() {
    assert_runs_everywhere(
        "mio_server",
        "100 lines relayed, and no wake-up of the queue was empty",
    );
}

#[test]
fn own_provider() {
    let output = output_of(&mut example("own_provider"));
    assert!(output.contains("cases passed, 0 failed, 0 skipped"), "{output}");
}

#[test]
fn scif_rma() {
    for late in ["0", "1"] {
        let output = output_of(example("scif_rma").env("SELVEDGE_SCIF_LATE", late));
        assert!(output.starts_with("1048576 bytes written and verified"));
    }
}

#[test]
fn tokio_rpc() {
    assert_runs_everywhere("tokio_rpc", "16 blobs stored, fetched and checked");
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    let listed =
        [include_str!("../../src/lib.rs"), include_str!("../../src/tokio/mod.rs")].concat();
    for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap() {
        let page = page.unwrap();
        let has_rust = std::fs::read_to_string(page.path()).unwrap().contains("```rust");
        let name = format!("docs/{}", page.file_name().display());
        assert!(!has_rust || listed.contains(&name), "list {name} in src/lib.rs");
    }
}
