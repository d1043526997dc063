//! The source's imports follow the layers that `docs/architecture.md` lists.

use std::{collections::BTreeSet, path::Path};

use super::{find_between, list_files, read_file};

/// Reads a source file without the unit tests at its end.
fn read_source(file: &Path) -> String {
    read_file(file).split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
}

/// Expands `a::{b::{c, d}, e}` into `a::b::c`, `a::b::d` and `a::e`.
fn expand_use_tree(tree: &str) -> Vec<String> {
    let Some((prefix, group)) = tree.split_once('{') else { return vec![tree.trim().to_owned()] };
    let mut depth = 0;
    let items = group.rsplit_once('}').unwrap().0.split(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0 && character == ','
    });
    let items = items.filter(|item| !item.trim().is_empty());
    items.flat_map(expand_use_tree).map(|path| format!("{}{path}", prefix.trim())).collect()
}

/// Returns each pair of a module and an absolute path that it imports, such as `store::redis`.
fn list_imports() -> BTreeSet<(String, String)> {
    let mut imports = BTreeSet::new();
    for file in list_files("src", "rs") {
        let module = file.strip_prefix("src").unwrap().with_extension("");
        let module = module.to_str().unwrap().trim_end_matches("/mod").replace('/', "::");
        let source = read_source(&file);
        for path in find_between(&source, "use ", ";").flat_map(|tree| {
            let is_local = ["crate::", "super::"].iter().any(|root| tree.starts_with(root));
            if is_local { expand_use_tree(tree) } else { Vec::new() }
        }) {
            let mut segments: Vec<_> = module.split("::").collect();
            for segment in path.split("::") {
                match segment {
                    "crate" => segments.clear(),
                    "super" => drop(segments.pop()),
                    name => segments.push(name),
                }
            }
            imports.insert((module.clone(), segments.join("::")));
        }
    }
    imports
}

#[test]
fn modules_import_only_lower_layers() {
    let page = read_file("docs/architecture.md");
    let table = find_between(&page, "| directory | responsibility |\n", "\n\n").next().unwrap();
    let layers: Vec<_> = find_between(table, "| `src/", "/`").collect();
    // A path belongs to the longest directory that contains it.
    let find_layer = |path: &str| {
        let directory = path.replace("::", "/") + "/";
        let matches = (0..layers.len()).filter(|&index| {
            directory.strip_prefix(layers[index]).is_some_and(|rest| rest.starts_with('/'))
        });
        matches.max_by_key(|&index| layers[index].len())
    };
    let imports = list_imports();
    assert!(imports.len() > 500);
    let violations: Vec<_> = imports
        .iter()
        .filter(|(module, path)| find_layer(path).unwrap() < find_layer(module).unwrap())
        .collect();
    assert!(violations.is_empty(), "these modules import a higher layer: {violations:#?}");
}

#[test]
fn libraries_stay_in_their_modules() {
    let owners: [(&str, &[&str]); 3] = [
        ("tonic::", &["src/transport/", "src/cli/"]),
        ("jiff::", &["src/domain/time_zone.rs"]),
        ("quotakeeper_proto", &["src/service/", "src/transport/", "src/cli/", "src/store/"]),
    ];
    for file in list_files("src", "rs") {
        let text = read_source(&file);
        for (library, paths) in owners {
            let is_owner = paths.iter().any(|path| file.starts_with(path));
            assert!(is_owner || !text.contains(library), "{file:?} uses {library}");
        }
    }
}
