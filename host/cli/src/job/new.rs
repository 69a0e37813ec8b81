//! Making a job crate, or its like in Python.

use std::path::Path;

use anyhow::{Result, ensure};

use super::write_file;

/// Paths in the repository, and their contents.
static VENDORED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/vendored.rs"));

/// Cargo cannot build a crate that has the name of one that it depends on, or of one of Rust's own.
const TAKEN_NAMES: [&str; 8] = ["alloc", "core", "proc_macro", "serde", "serde_json", "std", "test", "wasmgrid_sdk"];

/// Writes a crate that needs nothing from the repository.
pub fn create(folder: &Path) -> Result<()> {
    check_unused(folder)?;
    let name = crate_name(&std::path::absolute(folder)?.file_name().unwrap_or_default().to_string_lossy());
    let own = [
        ("Cargo.toml", &*include_str!("template/Cargo.toml.in").replace("{name}", &name)),
        // Cargo keeps the versions that the SDK was tested with, and drops the entries that it does not need.
        ("Cargo.lock", include_str!("../../../../jobs/Cargo.lock")),
        (".gitignore", "/target\n"),
        ("src/lib.rs", include_str!("template/lib.rs")),
    ];
    own.iter().try_for_each(|(path, text)| write_file(&folder.join(path), text))?;
    VENDORED.iter().try_for_each(|(path, text)| write_file(&folder.join("vendor/wasmgrid").join(path), text))
}

pub fn create_python(folder: &Path) -> Result<()> {
    check_unused(folder)?;
    write_file(&folder.join("jobs.py"), include_str!("template/jobs.py"))?;
    write_file(&folder.join("test_jobs.py"), include_str!("template/test_jobs.py"))
}

fn check_unused(folder: &Path) -> Result<()> {
    let unused = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(unused, "{} exists and is not an empty folder; pick another name", folder.display());
    Ok(())
}

/// A name that Cargo accepts, as near to the folder's as can be.
fn crate_name(folder: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c.to_ascii_lowercase() } else { '-' };
    let name: String = folder.chars().map(allowed).collect();
    let name = name.trim_matches('-');
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) && !TAKEN_NAMES.contains(&&*name.replace('-', "_")) {
        return name.to_owned();
    }
    format!("job-{name}").trim_end_matches('-').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_folder_gives_a_name_that_cargo_accepts() {
        for (folder, name) in
            [("top_ten", "top_ten"), ("My Job", "my-job"), ("2024", "job-2024"), ("test", "job-test"), ("報告", "job")]
        {
            assert_eq!(crate_name(folder), name);
        }
    }
}
