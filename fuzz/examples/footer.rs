//! Any bytes as a Parquet footer give an error or a sound map.
#![no_main]

use colfs_format::map_columns;

const DATA_BYTES: u64 = 1 << 40;

libfuzzer_sys::fuzz_target!(|footer: &[u8]| {
    let tail = [footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat();
    let read = |bytes: std::ops::Range<u64>| {
        Ok(tail[(bytes.start - DATA_BYTES) as usize..(bytes.end - DATA_BYTES) as usize].to_vec())
    };
    let Ok(map) = map_columns(DATA_BYTES + tail.len() as u64, read) else { return };
    assert!(map.tail().start <= DATA_BYTES);
    for chunk in map.chunks() {
        assert!(
            (chunk.column as usize) < map.columns().len() && chunk.row_group < map.row_groups()
        );
        assert_eq!(map.overlapping(&chunk.bytes), std::slice::from_ref(chunk));
        assert!(map.chunks_of(chunk.row_group, chunk.column).any(|found| found == chunk));
    }
});
