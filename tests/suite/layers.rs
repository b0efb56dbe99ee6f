//! The layers that `docs/architecture.md` draws are those of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module or an item, from the crate's root.
type Route = Vec<String>;

/// For each module of the library, what it imports.
#[derive(Default)]
struct Imports(BTreeMap<Route, Vec<Route>>);

/// The paths of a `use` tree, such as `a::{b, c::{d, e}}`, as far as the text goes on being one.
fn paths(tree: &str) -> Vec<Route> {
    let mut found = Vec::new();
    let mut route = Route::new();
    let mut starts = Vec::new();
    for piece in tree.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != '_') {
        let (word, mark) = piece.split_at(piece.trim_end_matches(|x: char| !x.is_alphanumeric() && x != '_').len());
        route.extend((!word.is_empty()).then(|| word.to_owned()));
        match (mark, starts.last().copied()) {
            (":", _) | (" " | "\n", Some(_)) => {}
            ("{", _) if word.is_empty() => starts.push(route.len()),
            (_, start) => {
                found.push(route.clone());
                route.truncate(start.unwrap_or(0));
                starts.pop_if(|_| mark == "}");
                if starts.is_empty() {
                    break;
                }
            }
        }
    }
    found
}

impl Imports {
    fn read(&mut self, module: Route, file: &Path) {
        let whole = fs::read_to_string(file).unwrap();
        let lines = whole.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = lines.map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>().join("\n");
        let code = code.replace("#[cfg(test)]\nmod ", "").replace("$crate", "");
        let children: Vec<&str> =
            code.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')).collect();
        let folder = if file.ends_with("mod.rs") || module.is_empty() {
            file.with_file_name("")
        } else {
            file.with_extension("")
        };
        for child in &children {
            let own = [folder.join(format!("{child}.rs")), folder.join(child).join("mod.rs")];
            self.read([&module[..], &[child.to_string()]].concat(), own.iter().find(|path| path.exists()).unwrap());
        }
        let mut routes = Vec::new();
        for first in ["crate", "super"].iter().chain(&children) {
            let starts = code.match_indices(&format!("{first}::")).map(|(at, _)| at).collect::<Vec<_>>();
            for at in starts
                .into_iter()
                .filter(|&at| !code[..at].ends_with(|x: char| x.is_alphanumeric() || "_:".contains(x)))
            {
                routes.extend(paths(&code[at..]));
            }
        }
        let absolute = |route: Route| match route.iter().take_while(|part| *part == "super").count() {
            _ if route[0] == "crate" => route[1..].to_vec(),
            up => [&module[..module.len() - up], &route[up..]].concat(),
        };
        self.0.insert(module.clone(), routes.into_iter().map(absolute).collect());
    }

    /// The module that defines an item, through any that pass it up.
    fn home(&self, item: &[String]) -> Route {
        let module = (0..=item.len()).rev().map(|len| &item[..len]).find(|start| self.0.contains_key(*start)).unwrap();
        let is_source = |other: &&Route| {
            other.len() > module.len() + 1 && other.starts_with(module) && other.last() == item.get(module.len())
        };
        self.0[module].iter().find(is_source).map_or(module.to_vec(), |source| self.home(source))
    }

    /// Each import as an edge between two modules of one parent.
    fn edges(&self) -> BTreeSet<(Route, Route)> {
        let edge = |from: &Route, item: &Route| {
            let to = self.home(item);
            let fork = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs)?;
            Some((from[..=fork].to_vec(), to[..=fork].to_vec()))
        };
        self.0.iter().flat_map(|(from, items)| items.iter().filter_map(|item| edge(from, item))).collect()
    }
}

fn library() -> Imports {
    let mut imports = Imports::default();
    imports.read(Route::new(), &Path::new(env!("CARGO_MANIFEST_DIR")).join("src/lib.rs"));
    imports
}

#[test]
fn every_import_points_down_the_diagram() {
    let diagram = include_str!("../../docs/architecture.md").split("```").nth(1).unwrap();
    let rows = diagram.lines().enumerate().map(|(row, line)| (row, line.split("  ").next().unwrap()));
    let rows: BTreeMap<&str, usize> =
        rows.flat_map(|(row, names)| names.split(", ").map(move |name| (name, row))).collect();
    let imports = library();
    assert!(imports.0.keys().filter_map(|module| module.first()).all(|name| rows.contains_key(&**name)));
    let edges: Vec<_> = imports.edges().into_iter().filter(|(from, _)| from.len() == 1).collect();
    let upward: Vec<_> = edges.iter().filter(|(from, to)| rows[&*from[0]] >= rows[&*to[0]]).collect();
    assert!(edges.contains(&(vec!["train".into()], vec!["tensor".into()])) && upward.is_empty(), "{upward:?}");
}

#[test]
fn no_two_modules_import_each_other() {
    let edges = library().edges();
    let mutual: Vec<_> = edges.iter().filter(|(from, to)| edges.contains(&(to.clone(), from.clone()))).collect();
    assert!(edges.len() > 300 && mutual.is_empty(), "{} edges: {mutual:?}", edges.len());
}
