//! Any text as a schema and a workload gives an error or queries of known columns.
#![no_main]

use colfs_workload::rainbow::{parse_schema, parse_workload};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (schema, workload) = text.split_once('|').unwrap_or((text, text));
    let Ok(schema) = parse_schema(schema) else { return };
    assert!(schema.iter().all(|column| column.bytes.is_finite() && column.bytes >= 0.0));
    for query in parse_workload(workload, &schema).unwrap_or_default() {
        assert!(query.weight.is_finite() && query.weight >= 0.0);
        assert!(query.columns.last().is_some_and(|&last| (last as usize) < schema.len()));
    }
});
