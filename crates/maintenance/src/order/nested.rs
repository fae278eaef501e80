//! Orders rows by which of their optional fields are present, so that definition levels form long
//! runs. After Hansert and Michel, "Schema-based Column Reordering for Dremel-encoded Data".

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, BinaryArray, RecordBatch};
use parquet::basic::Repetition;
use parquet::schema::types::{SchemaDescriptor, Type};

use super::InputScan;
use super::levels::levels;

/// For this many leading blocks, the Gray order uses the combinations of present blocks that really
/// occur. For later blocks it assumes that all occur, which needs no memory.
const EXACT_BLOCKS: usize = 16;

/// How rows are ordered by which of their nested fields are present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NestedOrder {
    /// By each optional field's presence, those with the most columns beneath them first
    Blocks,
    /// By each column's definition level, those with the fewest distinct levels first
    Cardinality,
    /// As blocks, with every other group reversed
    Gray,
}

/// An optional or repeated schema node. It is present in a row if one of its leaves reaches its
/// definition level.
#[derive(Clone, Copy)]
pub(super) struct Block {
    leaf: usize,
    level: u8,
    leaves: usize,
}

/// A `NestedOrder` prepared for one schema, which computes the rows' sort keys.
pub(super) enum Nested {
    /// The leaf columns to sort by, those with the fewest distinct levels first.
    Cardinality(Vec<usize>),
    /// The blocks to sort by, those with the most leaves first.
    Blocks(Vec<Block>),
    /// The blocks, and the position in Gray order of each combination of the leading ones.
    Gray(Vec<Block>, HashMap<u16, u16>),
}

impl Nested {
    /// Prepares `order` for a schema. The cardinality and Gray orders take a pass over the input.
    pub(super) fn new(
        schema: &SchemaDescriptor,
        order: NestedOrder,
        survey: InputScan,
    ) -> Result<Self> {
        let (mut blocks, mut leaves) = (Vec::new(), 0);
        schema
            .root_schema()
            .get_fields()
            .iter()
            .for_each(|field| add_blocks(field, 0, &mut leaves, &mut blocks));
        // The sort is stable, so ancestors stay first.
        blocks.sort_by_key(|block| std::cmp::Reverse(block.leaves));
        Ok(match order {
            NestedOrder::Blocks => Self::Blocks(blocks),
            NestedOrder::Cardinality => {
                let mut seen = vec![[false; 256]; leaves];
                survey(None, &mut |batch| {
                    for (seen, levels) in seen.iter_mut().zip(levels(&batch)) {
                        levels.iter().for_each(|&level| seen[usize::from(level)] = true);
                    }
                    Ok(())
                })?;
                let mut order = Vec::from_iter(0..leaves);
                order.sort_by_key(|&leaf| seen[leaf].iter().filter(|&&seen| seen).count());
                Self::Cardinality(order)
            }
            NestedOrder::Gray => {
                let mut groups = BTreeSet::new();
                survey(None, &mut |batch| {
                    let levels = levels(&batch);
                    groups.extend((0..batch.num_rows()).map(|row| group(&blocks, &levels, row)));
                    Ok(())
                })?;
                let mut ordered = Vec::new();
                reflect(&Vec::from_iter(groups), 0, &mut [false; EXACT_BLOCKS], &mut ordered);
                Self::Gray(blocks, ordered.into_iter().zip(0..=u16::MAX).collect())
            }
        })
    }

    /// The binary sort key of each row.
    pub(super) fn keys(&self, batch: &RecordBatch) -> ArrayRef {
        let levels = levels(batch);
        let key = |row: usize| match self {
            Self::Cardinality(leaves) => leaves.iter().map(|&leaf| levels[leaf][row]).collect(),
            Self::Blocks(blocks) => pack(blocks.iter().map(|block| block.is_present(&levels, row))),
            Self::Gray(blocks, places) => {
                let place = places.get(&group(blocks, &levels, row)).copied().unwrap_or(0);
                let rest =
                    blocks.iter().skip(EXACT_BLOCKS).scan(place % 2 == 1, |reversed, block| {
                        *reversed ^= block.is_present(&levels, row);
                        Some(*reversed)
                    });
                [place.to_be_bytes().into(), pack(rest)].concat()
            }
        };
        Arc::new(BinaryArray::from_iter_values((0..batch.num_rows()).map(key)))
    }
}

impl Block {
    fn is_present(&self, levels: &[Vec<u8>], row: usize) -> bool {
        levels[self.leaf][row] >= self.level
    }
}

fn add_blocks(node: &Type, level: u8, leaves: &mut usize, blocks: &mut Vec<Block>) {
    let is_block = node.get_basic_info().repetition() != Repetition::REQUIRED;
    let (leaf, level, place) = (*leaves, level.saturating_add(is_block.into()), blocks.len());
    match node {
        Type::GroupType { fields, .. } => {
            fields.iter().for_each(|field| add_blocks(field, level, leaves, blocks))
        }
        Type::PrimitiveType { .. } => *leaves += 1,
    }
    if is_block && *leaves > leaf {
        blocks.insert(place, Block { leaf, level, leaves: *leaves - leaf });
    }
}

/// A bit mask of the leading blocks that are present in a row, the first in the highest bit.
fn group(blocks: &[Block], levels: &[Vec<u8>], row: usize) -> u16 {
    let bits = (0..EXACT_BLOCKS).rev().zip(blocks);
    bits.map(|(bit, block)| u16::from(block.is_present(levels, row)) << bit).sum()
}

/// Puts ascending `groups` in reflected Gray order: within each subgroup, a block starts with the
/// value that it had `last`, so that its run continues.
fn reflect(groups: &[u16], block: usize, last: &mut [bool; EXACT_BLOCKS], ordered: &mut Vec<u16>) {
    if block == EXACT_BLOCKS {
        return ordered.extend(groups);
    }
    let (absent, present) =
        groups.split_at(groups.partition_point(|group| group << block < 0x8000));
    let sides = if last[block] {
        [(true, present), (false, absent)]
    } else {
        [(false, absent), (true, present)]
    };
    for (side, groups) in sides.into_iter().filter(|(_, groups)| !groups.is_empty()) {
        last[block] = side;
        reflect(groups, block + 1, last, ordered);
    }
}

fn pack(bits: impl Iterator<Item = bool>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (index, bit) in bits.enumerate() {
        bytes.resize(index / 8 + 1, 0);
        bytes[index / 8] |= u8::from(bit) << (7 - index % 8);
    }
    bytes
}
