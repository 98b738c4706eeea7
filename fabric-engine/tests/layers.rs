//! The engine's folders use each other in one direction.

use std::fs;
use std::path::{Path, PathBuf};

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn each_folder_uses_only_those_that_are_declared_after_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let declared = root.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    let folders: Vec<_> = declared.collect();
    assert!(folders.len() > 5, "{folders:?}");
    for (rank, folder) in folders.iter().enumerate() {
        for file in files(&source.join(folder)) {
            let text = fs::read_to_string(&file).unwrap();
            for path in text.split("crate::").skip(1) {
                let used = path.split(|letter: char| !letter.is_alphanumeric()).next().unwrap();
                assert!(folders[rank..].contains(&used), "{} uses {used:?}", file.display());
            }
        }
    }
}
