//! Generates the list of files in `presets/`, so that a new preset needs no code change.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=presets");
    let mut names = Vec::new();
    for entry in fs::read_dir("presets")? {
        let file_name = entry?.file_name();
        names.extend(file_name.to_string_lossy().strip_suffix(".toml").map(str::to_owned));
    }
    names.sort();
    let format_entry = |name: &String| {
        let path = format!("/presets/{name}.toml");
        format!("({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?}))),")
    };
    let entries: String = names.iter().map(format_entry).collect();
    let output_directory = env::var_os("OUT_DIR").expect("cargo sets `OUT_DIR` for build scripts");
    fs::write(Path::new(&output_directory).join("presets.rs"), format!("&[{entries}]"))
}
