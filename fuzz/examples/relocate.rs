//! Any Parquet file is refused, or gets a footer that leads to the same chunks in their new places.
#![no_main]

use colfs_format::{Relocation, map_bytes};

/// Enough to make offsets longer.
const SHIFT: u64 = 20_000;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = colfs::internals::decode_prologue(file);
    let Ok(map) = map_bytes(file) else { return };
    let read =
        |bytes: std::ops::Range<u64>| Ok(file[bytes.start as usize..bytes.end as usize].into());
    let Ok(relocation) = Relocation::read(&map, read) else { return };
    let places: Vec<u64> = relocation.blocks().iter().map(|block| block.start + SHIFT).collect();
    let Ok(trailer) = relocation.trailer(&places, SHIFT + file.len() as u64, 1) else { return };

    let moved = map_bytes(&[&[0; SHIFT as usize], file, &trailer].concat()).unwrap();
    assert_eq!(moved.chunks().len(), map.chunks().len());
    for (old, new) in map.chunks().iter().zip(moved.chunks()) {
        assert_eq!((old.bytes.start + SHIFT, old.size()), (new.bytes.start, new.size()));
    }
});
