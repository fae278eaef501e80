//! Which files a mount learns from and optimises. It serves the others unchanged.

use std::path::Path;

use globset::{Glob, GlobBuilder, GlobSet};

/// The mount's include and exclude patterns. The default admits every file.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    include: GlobSet,
    exclude: GlobSet,
}

impl Filter {
    /// A filter that admits what matches `include`, or everything if that is empty, unless it
    /// matches `exclude`.
    pub fn new(include: &[Glob], exclude: &[Glob]) -> Result<Self, globset::Error> {
        Ok(Self { include: GlobSet::new(include)?, exclude: GlobSet::new(exclude)? })
    }

    /// Parses a pattern as `.gitignore` does: with a slash before its end it starts at the root,
    /// and without one it matches a name at any depth.
    pub(crate) fn glob(pattern: &str) -> Result<Glob, globset::Error> {
        let pattern = pattern.trim_end_matches('/');
        let depth = if pattern.contains('/') { "" } else { "**/" };
        let pattern = pattern.strip_prefix("./").unwrap_or(pattern).trim_start_matches('/');
        GlobBuilder::new(&format!("{depth}{pattern}")).literal_separator(true).build()
    }

    /// Whether the file at `path` passes the filter. A pattern that matches a directory covers all
    /// that is in it.
    pub(crate) fn admits(&self, path: &Path) -> bool {
        let matches = |set: &GlobSet| !set.is_empty() && path.ancestors().any(|p| set.is_match(p));
        (self.include.is_empty() || matches(&self.include)) && !matches(&self.exclude)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_names_anywhere_and_paths_from_the_root() {
        let globs = |patterns: &[&str]| -> Vec<_> {
            patterns.iter().map(|pattern| Filter::glob(pattern).unwrap()).collect()
        };
        let filter =
            Filter::new(&globs(&["db/*s/", "/top"]), &globs(&["day=0*", "*.orc"])).unwrap();
        for path in ["db/sales/day=1/a", "top/a"] {
            assert!(filter.admits(Path::new(path)), "{path}");
        }
        for path in
            ["db/sales/day=01/a", "db/sales/a.orc", "db/x/logs/a", "old/db/sales/a", "x/top/a"]
        {
            assert!(!filter.admits(Path::new(path)), "{path}");
        }
        assert!(Filter::default().admits(Path::new("a")));
    }
}
