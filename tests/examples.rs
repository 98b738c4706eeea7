//! Runs the examples as their users would.

use std::process::Command;

fn run(example: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo
        .args(["run", "--quiet", "--example", example])
        .env("SELVEDGE_PROVIDER", "shm")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn collectives() {
    assert!(run("collectives").starts_with("16 processes passed 1000 barriers and broadcasts"));
}
