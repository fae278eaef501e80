//! Maps an ORC file, parsing only the fields of its tail and stripe footers that locate streams.
//!
//! A stripe is a row group, and a column's consecutive data streams are a chunk. Field numbers are
//! those of `orc_proto.proto` in the format's specification.

mod codec;
mod protobuf;
mod schema;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::codec::Decompressor;
use self::protobuf::{Value, fields, integers};
use self::schema::Schema;
use super::{
    Chunk, ColumnMap, GroupMetadata, MAX_CHUNKS, MAX_FOOTER_BYTES, MAX_STRIPES, Read, Result,
    Unmapped,
};

const MAGIC: &[u8] = b"ORC";
/// The longest postscript, and the byte that gives its length.
const TRAILER_BYTES: u64 = 256;

/// The parsed end of an ORC file: its schema and the positions of its stripes.
pub(crate) struct Tail {
    schema: Schema,
    /// Ascending and disjoint.
    stripes: Vec<GroupMetadata>,
    footer: Range<u64>,
    decompressor: Decompressor,
}

impl Tail {
    /// Reads and parses the postscript and the footer of a file of `size` bytes.
    pub(crate) fn read(size: u64, read: Read) -> Result<Self> {
        let trailer = read(size.saturating_sub(TRAILER_BYTES)..size)?;
        let postscript = trailer
            .split_last()
            .and_then(|(&length, rest)| rest.get(rest.len().checked_sub(length.into())?..));
        let postscript = postscript.ok_or(Unmapped::UnknownFormat)?;
        let [length, codec, block_bytes] = integers(postscript).or(Err(Unmapped::UnknownFormat))?;
        // The first writers put the magic only at the start.
        if !postscript.ends_with(MAGIC) && (length == 0 || read(0..MAGIC.len() as u64)? != MAGIC) {
            return Err(Unmapped::UnknownFormat);
        }
        let end = size - 1 - postscript.len() as u64;
        if length > end {
            return Err(Unmapped::Damaged("it is longer than the file"));
        }
        if length > MAX_FOOTER_BYTES {
            return Err(Unmapped::OverLimit("footer size"));
        }

        let mut decompressor = Decompressor::new(codec, block_bytes)?;
        let footer = decompressor.decompress(read(end - length..end)?)?;
        let (schema, stripes) = Default::default();
        let mut tail = Self { schema, stripes, footer: end - length..size, decompressor };
        fields(&footer, |number, value| match (number, value) {
            (3, Value::Bytes(stripe)) => tail.add_stripe(stripe),
            (4, Value::Bytes(kind)) => tail.schema.add(kind),
            (10, Value::Bytes(_)) => Err(Unmapped::Encrypted),
            _ => Ok(()),
        })?;
        match tail.stripe_footers().map(|footer| footer.end - footer.start).sum::<u64>() {
            ..=MAX_FOOTER_BYTES => Ok(tail),
            _ => Err(Unmapped::OverLimit("footer size")),
        }
    }

    fn add_stripe(&mut self, message: &[u8]) -> Result<()> {
        let [start, index_bytes, data_bytes, footer_bytes] = integers(message)?;
        let index = start..start.saturating_add(index_bytes);
        let data_end = index.end.saturating_add(data_bytes);
        let footer = data_end..data_end.saturating_add(footer_bytes);
        let earliest = self.stripes.last().map_or(0, |last| last.footer.end);
        if start < earliest || footer.end > self.footer.start {
            return Err(Unmapped::Damaged("a stripe is out of place"));
        }
        if self.stripes.len() == MAX_STRIPES {
            return Err(Unmapped::OverLimit("stripes"));
        }
        self.stripes.push(GroupMetadata { index, footer });
        Ok(())
    }

    /// The byte range of each stripe's footer, in file order.
    pub(crate) fn stripe_footers(&self) -> impl Iterator<Item = Range<u64>> {
        self.stripes.iter().map(|stripe| stripe.footer.clone())
    }

    /// Reads every stripe footer and builds the map. Stripes without data are left out.
    pub(crate) fn map_columns(mut self, read: Read) -> Result<ColumnMap> {
        let (mut chunks, mut groups) = (Vec::new(), Vec::new());
        for stripe in std::mem::take(&mut self.stripes) {
            let footer = self.decompressor.decompress(read(stripe.footer.clone())?)?;
            let before = chunks.len();
            self.add_chunks(&stripe, groups.len() as u32, &footer, &mut chunks)?;
            groups.extend((chunks.len() > before).then_some(stripe));
        }
        Ok(ColumnMap::new(self.schema.paths.columns, chunks, self.footer).with_groups(groups))
    }

    /// Appends one stripe's chunks. Its footer lists only the streams' lengths, in file order, so
    /// their offsets come from summing those.
    fn add_chunks(
        &self,
        stripe: &GroupMetadata,
        row_group: u32,
        footer: &[u8],
        chunks: &mut Vec<Chunk>,
    ) -> Result<()> {
        let mut at = stripe.index.start;
        fields(footer, |number, value| {
            let (1, Value::Bytes(stream)) = (number, value) else { return Ok(()) };
            let [_, type_id, length] = integers(stream)?;
            let bytes = at..at.saturating_add(length).min(stripe.footer.start);
            at = bytes.end;
            let column = self.column_of(type_id).filter(|_| bytes.start >= stripe.index.end);
            let Some(column) = column.filter(|_| !bytes.is_empty()) else { return Ok(()) };
            if let Some(last) = chunks.last_mut()
                && (last.column, last.row_group, last.bytes.end) == (column, row_group, bytes.start)
            {
                last.bytes.end = bytes.end;
            } else if chunks.len() < MAX_CHUNKS {
                chunks.push(Chunk { bytes, column, row_group });
            } else {
                return Err(Unmapped::OverLimit("column chunks"));
            }
            Ok(())
        })
    }

    fn column_of(&self, type_id: u64) -> Option<u32> {
        let column = (*self.schema.column_of.get(usize::try_from(type_id).ok()?)?)?;
        ((column as usize) < self.schema.paths.columns.len()).then_some(column)
    }
}
