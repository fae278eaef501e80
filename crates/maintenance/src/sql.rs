//! Generates the Spark or Hive SQL that copies a table with its columns in a given order.

use anyhow::{Result, ensure};
use colfs_workload::rainbow::Column;

/// The engine that SQL statements are written for.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Dialect {
    Spark,
    /// Also accepted by Spark with Hive support
    Hive,
}

/// The lines that create `into` from `table`. Types are taken from `table` itself.
pub fn load_statements(
    columns: &[&Column],
    table: &str,
    into: &str,
    row_group_bytes: Option<u64>,
    dialect: Dialect,
) -> Result<Vec<String>> {
    let mut names = columns.iter().map(|column| &*column.name).chain([table, into]);
    let unsafe_name = names.find(|name| name.contains("${") || name.contains(char::is_control));
    ensure!(
        unsafe_name.is_none(),
        "{:?} cannot be quoted for Hive or Spark; rename it",
        unsafe_name.unwrap_or_default()
    );
    let qualified = |name: &str| name.split('.').map(quoted).collect::<Vec<_>>().join(".");

    // Hadoop reads this setting as a 32-bit integer in places.
    let block_size = row_group_bytes.map(|bytes| bytes.min(i32::MAX as u64));
    let mut lines: Vec<String> =
        block_size.iter().map(|bytes| format!("SET parquet.block.size={bytes};")).collect();
    let storage = match dialect {
        Dialect::Spark => "USING",
        Dialect::Hive => "STORED AS",
    };
    lines.push(format!("CREATE TABLE {} {storage} PARQUET AS SELECT", qualified(into)));
    let separator = |index| if index + 1 < columns.len() { "," } else { "" };
    lines.extend(
        columns
            .iter()
            .enumerate()
            .map(|(index, c)| format!("  {}{}", quoted(&c.name), separator(index))),
    );
    lines.push(format!("FROM {};", qualified(table)));
    Ok(lines)
}

fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(names: &[&str]) -> Result<String> {
        let columns: Vec<_> = names
            .iter()
            .map(|&name| Column { name: name.into(), kind: "int".into(), bytes: 1.0 })
            .collect();
        load_statements(&columns.iter().collect::<Vec<_>>(), "db.t", "u", Some(64), Dialect::Hive)
            .map(|lines| lines.join("\n"))
    }

    #[test]
    fn names_are_quoted_or_refused() {
        let expected = "SET parquet.block.size=64;\nCREATE TABLE `u` STORED AS PARQUET AS SELECT\n  \
                        `select`,\n  `a``; drop`\nFROM `db`.`t`;";
        assert_eq!(statements(&["select", "a`; drop"]).unwrap(), expected);
        assert!(statements(&["${env:HOME}"]).is_err(), "both substitute variables inside quotes");
    }
}
