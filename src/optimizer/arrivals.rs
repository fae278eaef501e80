//! Notices the files that are added to a table on a network filesystem, with few listings.
//!
//! A walk of every partition would be slow, and may be billed. New files come to new partitions and
//! to those that have just had some, so only those are listed, with the path to the last partition.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use colfs_workload::is_hidden;

/// A directory stays watched for this many looks after its last new entry.
const PATIENCE: u32 = 8;

/// What a look needs of the source.
pub(super) trait Tree {
    /// The names in a directory. `None` if it cannot be listed.
    fn names(&self, dir: &Path) -> Option<Vec<String>>;
    /// Whether this is a directory of the table.
    fn is_partition(&self, path: &Path) -> bool;
}

/// A directory as it was last listed.
struct Listed {
    names: HashSet<String>,
    /// For how many more looks it is watched.
    patience: u32,
}

/// The watched directories of one table.
#[derive(Default)]
pub(super) struct Arrivals(HashMap<PathBuf, Listed>);

impl Arrivals {
    /// Looks at the table in `dir`, and returns what has come since the last look, other than partitions.
    pub(super) fn look(&mut self, tree: &impl Tree, dir: &Path) -> Vec<PathBuf> {
        let mut arrived = Vec::new();
        self.visit(tree, dir, false, true, &mut arrived);
        arrived
    }

    /// Lists `dir`, which may be new and may be the last of its table. Returns whether it stays watched.
    fn visit(
        &mut self,
        tree: &impl Tree,
        dir: &Path,
        is_new: bool,
        is_last: bool,
        arrived: &mut Vec<PathBuf>,
    ) -> bool {
        let Some(mut names) = tree.names(dir) else { return self.0.contains_key(dir) };
        names.retain(|name| !is_hidden(name.as_ref()));
        // Numbers may lack leading zeros, so the longer name is the later.
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        let old = self.0.remove(dir);
        let mut patience = if is_new {
            PATIENCE
        } else {
            old.as_ref().map_or(0, |old| old.patience.saturating_sub(1))
        };
        let mut is_watched = is_last;
        for name in &names {
            let path = dir.join(name);
            let is_new = is_new || old.as_ref().is_some_and(|old| !old.names.contains(name));
            let is_last = is_last && names.last() == Some(name);
            if (is_new || is_last || self.0.contains_key(&path)) && tree.is_partition(&path) {
                is_watched |= self.visit(tree, &path, is_new, is_last, arrived);
            } else if is_new {
                arrived.push(path);
            }
            patience = if is_new { PATIENCE } else { patience };
        }
        let names = HashSet::from_iter(names);
        for gone in old.iter().flat_map(|old| old.names.difference(&names)) {
            let gone = dir.join(gone);
            self.0.retain(|watched, _| !watched.starts_with(&gone));
        }
        is_watched |= patience > 0;
        self.0.extend(is_watched.then(|| (dir.into(), Listed { names, patience })));
        is_watched
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The paths of some files, and a count of listings.
    struct Files(Vec<String>, Cell<usize>);

    impl Tree for Files {
        fn names(&self, dir: &Path) -> Option<Vec<String>> {
            self.1.update(|count| count + 1);
            let below = self.0.iter().filter_map(|file| Path::new(file).strip_prefix(dir).ok());
            let names = below.filter_map(|rest| Some(rest.iter().next()?.to_str()?.to_owned()));
            Some(Vec::from_iter(HashSet::<String>::from_iter(names)))
        }

        fn is_partition(&self, path: &Path) -> bool {
            path.to_string_lossy().rsplit('/').next().is_some_and(|name| name.contains('='))
        }
    }

    #[test]
    fn only_new_and_latest_partitions_are_listed() {
        let days =
            (1..=12).flat_map(|month| (1..=28).map(move |day| format!("t/m={month}/d={day}/a")));
        let (mut files, mut arrivals) = (Files(days.collect(), 0.into()), Arrivals::default());
        let mut look = |added: &[&str]| {
            files.0.extend(added.iter().map(|&file| file.into()));
            let arrived = arrivals.look(&files, "t".as_ref());
            (
                Vec::from_iter(arrived.iter().map(|path| path.display().to_string())).join(" "),
                files.1.take(),
            )
        };
        assert_eq!(look(&[]), (String::new(), 3));
        let added = ["t/m=12/d=28/b", "t/m=12/d=29/a", "t/m=12/d=29/_SUCCESS"];
        assert_eq!(look(&added), (added[..2].join(" "), 4));
        assert_eq!(look(&["t/m=12/d=28/c"]), ("t/m=12/d=28/c".into(), 4));
        assert_eq!((0..=PATIENCE).map(|_| look(&[])).last(), Some((String::new(), 3)));
    }
}
