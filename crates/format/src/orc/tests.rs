//! Tests the ORC parser on files built byte by byte, both sound and damaged.

use std::io::Write;

use proptest::prelude::*;

use super::*;
use crate::{PartialMap, map_bytes};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// A message whose fields 1, 2 and so on are `values`.
fn numbers(values: &[u64]) -> Vec<u8> {
    (1..)
        .zip(values)
        .flat_map(|(number, &value)| [vec![number << 3], varint(value)].concat())
        .collect()
}

fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}

fn kind(kind: u64, children: usize, names: &[&str]) -> Vec<u8> {
    let names: Vec<u8> = names.iter().flat_map(|name| field(3, name.as_bytes())).collect();
    field(4, &[numbers(&[kind]), field(2, &vec![1; children]), names].concat())
}

fn compress(codec: u64, plain: &[u8]) -> Vec<u8> {
    let block = |plain: &[u8]| {
        let mut stored = Vec::new();
        match codec {
            1 => flate2::write::DeflateEncoder::new(&mut stored, Default::default())
                .write_all(plain)
                .unwrap(),
            2 => stored = snap::raw::Encoder::new().compress_vec(plain).unwrap(),
            3 => stored = lzokay::compress::compress(plain).unwrap(),
            4 => stored = lz4_flex::compress(plain),
            5 => stored = zstd::bulk::compress(plain, 1).unwrap(),
            _ => brotli::CompressorWriter::new(&mut stored, 64, 1, 16).write_all(plain).unwrap(),
        }
        [&(stored.len() * 2).to_le_bytes()[..3], &stored].concat()
    };
    if codec == 0 { plain.into() } else { plain.chunks(BLOCK_BYTES).flat_map(block).collect() }
}

const BLOCK_BYTES: usize = 64;

fn with_tail(mut file: Vec<u8>, codec: u64, footer: &[u8]) -> Vec<u8> {
    let footer = compress(codec, footer);
    let sizes = numbers(&[footer.len() as u64, codec, BLOCK_BYTES as u64]);
    let postscript = [sizes, field(8000, MAGIC)].concat();
    file.extend([footer, postscript.clone(), vec![postscript.len() as u8]].concat());
    file
}

/// Two stripes of `struct<a:int, s:struct<b:int, l:array<int>>, m:map<int, int>>`.
fn sample(codec: u64) -> Vec<u8> {
    let int = || kind(3, 0, &[]);
    let (root, nested) = (kind(12, 3, &["a", "s", "m"]), kind(12, 2, &["b", "l"]));
    let (list, map) = (kind(10, 1, &[]), kind(11, 2, &[]));
    let mut footer = [root, int(), nested, int(), list, int(), map, int(), int()].concat();
    // Kind, type and length. The first two are row indexes.
    let mut streams = vec![[6, 0, 5], [6, 1, 15], [0, 1, 2], [1, 1, 98]];
    streams.extend((2..=8).map(|type_id| [1, type_id, 10]));
    let streams: Vec<u8> = streams.iter().flat_map(|stream| field(1, &numbers(stream))).collect();

    let (mut file, streams) = (MAGIC.to_vec(), compress(codec, &streams));
    for _ in 0..2 {
        footer.extend(field(3, &numbers(&[file.len() as u64, 20, 170, streams.len() as u64])));
        file.extend([&[0; 190][..], &streams].concat());
    }
    with_tail(file, codec, &footer)
}

#[test]
fn streams_become_chunks_under_every_codec() {
    for codec in 0..=6 {
        let map = map_bytes(&sample(codec)).unwrap();
        assert_eq!(map.columns(), ["a", "s", "s.b", "s.l._elem", "m._key", "m._value"]);
        let sizes: Vec<_> = map.chunks().iter().map(|chunk| (chunk.column, chunk.size())).collect();
        assert_eq!(sizes, [(0, 100), (1, 10), (2, 10), (3, 20), (4, 20), (5, 10)].repeat(2));
        let (first, second) = (&map.groups()[0], &map.groups()[1]);
        assert_eq!((first.index.clone(), first.footer.start), (3..23, 193));
        assert_eq!(map.chunks()[6].bytes.start, second.index.end);
        assert_eq!(map.tail().start, second.footer.start);
    }
}

#[test]
fn an_outline_reads_only_the_tail_and_names_the_rest() {
    let file = sample(5);
    let map = map_bytes(&file).unwrap();
    let read = |range: Range<u64>| {
        assert!(range.start >= map.footer().start.min(file.len() as u64 - TRAILER_BYTES));
        Ok(file[range.start as usize..range.end as usize].to_vec())
    };
    let outline = PartialMap::read(file.len() as u64, read).unwrap();
    let footers: Vec<_> = map.groups().iter().map(|group| group.footer.clone()).collect();
    assert_eq!(outline.still_needs(), footers);
}

#[test]
fn names_the_reason_for_a_refusal() {
    let refusal =
        |codec, footer: &[u8]| map_bytes(&with_tail(vec![0; 99], codec, footer)).unwrap_err();
    let stripe = |start, length| field(3, &numbers(&[start, 0, length, 0]));
    assert_eq!(refusal(0, &kind(12, 0, &[])), Unmapped::Empty);
    assert_eq!(refusal(0, &field(10, b"")), Unmapped::Encrypted);
    assert_eq!(refusal(9, b""), Unmapped::Damaged("its codec is unknown"));
    for stripes in [stripe(3, u64::MAX), [stripe(50, 10), stripe(3, 10)].concat()] {
        assert_eq!(refusal(0, &stripes), Unmapped::Damaged("a stripe is out of place"));
    }
    assert_eq!(refusal(0, &stripe(3, 0).repeat(MAX_STRIPES + 1)), Unmapped::OverLimit("stripes"));
    assert_eq!(refusal(0, &kind(10, 1, &[]).repeat(300)), Unmapped::OverLimit("schema depth"));
    assert_eq!(refusal(0, &kind(12, 2_000_000, &[])), Unmapped::OverLimit("columns"));
}

#[test]
fn a_small_footer_cannot_decompress_to_a_huge_one() {
    let block = zstd::bulk::compress(&vec![0; 1 << 22], 1).unwrap();
    let blocks = [&(block.len() * 2).to_le_bytes()[..3], &block].concat().repeat(1000);
    let refusal = Decompressor::new(5, u64::MAX).unwrap().decompress(blocks).unwrap_err();
    assert_eq!(refusal, Unmapped::OverLimit("footer size"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_damaged_file_gives_an_error_or_a_sound_map(
        codec in 0..5u64,
        edits in prop::collection::vec((0..300usize, any::<u8>()), 1..4),
    ) {
        let mut file = sample(codec);
        for (from_end, byte) in edits {
            let at = file.len() - 1 - from_end;
            file[at] = byte;
        }
        if let Ok(map) = map_bytes(&file) {
            prop_assert!(map.chunks().windows(2).all(|c| c[0].bytes.end <= c[1].bytes.start));
            prop_assert_eq!(map.groups().len(), map.row_groups() as usize);
            prop_assert!(map.chunks().iter().all(|c| (c.column as usize) < map.columns().len()));
        }
    }
}
