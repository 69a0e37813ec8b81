//! Lists the sources that `wasmgrid job new` copies into a new crate, and those of the Python guest library, so that the binary can carry them.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The SDK, and the crates under its test grid.
const CRATES: [&str; 7] =
    ["guest-sdk", "guest-sdk/macros", "guest-sdk/record", "host/model", "host/scope", "host/sql", "host/store"];

fn main() -> io::Result<()> {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("Cargo sets it"));
    let root = folder("CARGO_MANIFEST_DIR").join("../..");
    let of_crates = CRATES.iter().flat_map(|name| [format!("{name}/Cargo.toml"), format!("{name}/src")]);
    let mut list = String::new();
    // The crates inherit their settings from the workspace's manifest.
    for path in of_crates.chain(["Cargo.lock", "Cargo.toml", "wit"].map(String::from)) {
        println!("cargo::rerun-if-changed={}", root.join(&path).display());
        add(&root, &path, &mut list)?;
    }
    fs::write(folder("OUT_DIR").join("vendored.rs"), format!("&[{list}]"))?;

    let (library, mut list) = (root.join("guest-sdk/python"), String::new());
    println!("cargo::rerun-if-changed={}", library.display());
    add(&library, ".", &mut list)?;
    fs::write(folder("OUT_DIR").join("python.rs"), format!("&[{list}]"))
}

fn add(root: &Path, path: &str, list: &mut String) -> io::Result<()> {
    let source = root.join(path);
    if source.is_file() {
        return writeln!(list, "({path:?}, include_str!({source:?})),").map_err(io::Error::other);
    }
    let mut names = fs::read_dir(source)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    // Editors leave hidden files beside the ones that are open, and Python leaves its caches.
    let is_source = |name: &&str| !name.starts_with('.') && *name != "__pycache__";
    let mut names = names.iter().filter_map(|name| name.to_str()).filter(is_source);
    names.try_for_each(|name| add(root, &format!("{path}/{name}"), list))
}
