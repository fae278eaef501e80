//! Chooses how each column is encoded and compressed.

use anyhow::Result;
use arrow_array::RecordBatch;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::{Compression, ConvertedType, Encoding, Type as Physical, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnDescriptor;
use rayon::prelude::*;

use super::TableSchema;

/// The false positive rate of the bloom filters that are written.
const BLOOM_FILTER_ERRORS: f64 = 0.01;
/// A choice that is slower to read must be smaller by this factor.
const WORTHWHILE: f64 = 1.05;

/// The compression of the files that are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Codec {
    /// Each column's own
    Keep,
    /// An encoding and a codec for each column, from a sample
    Auto,
    #[value(alias = "uncompressed")]
    None,
    Snappy,
    Gzip,
    Brotli,
    #[value(alias = "lz4_raw")]
    Lz4,
    Zstd,
}

fn zstd() -> Compression {
    Compression::ZSTD(ZstdLevel::try_new(3).expect("it is the codec's default"))
}

/// A way to encode a column's values. Only encodings that every current reader supports are tried.
#[derive(Clone, Copy)]
enum Scheme {
    Dictionary,
    Plain,
    Delta,
}

fn choose(
    builder: WriterPropertiesBuilder,
    leaf: &ColumnDescriptor,
    scheme: Scheme,
    codec: Compression,
) -> WriterPropertiesBuilder {
    let path = || leaf.path().clone();
    let builder = builder.set_column_compression(path(), codec);
    let encoding = match (scheme, leaf.physical_type()) {
        (Scheme::Dictionary, _) => return builder,
        (Scheme::Delta, Physical::INT32 | Physical::INT64) => Encoding::DELTA_BINARY_PACKED,
        (Scheme::Delta, Physical::BYTE_ARRAY) => Encoding::DELTA_BYTE_ARRAY,
        _ => Encoding::PLAIN,
    };
    builder.set_column_dictionary_enabled(path(), false).set_column_encoding(path(), encoding)
}

/// How to write files whose row groups have about `rows` rows, and which start with `sample`.
pub(super) fn properties(
    schema: &TableSchema,
    codec: Codec,
    rows: u64,
    sample: &RecordBatch,
) -> Result<WriterPropertiesBuilder> {
    let best = if codec == Codec::Auto { best_choices(schema, sample)? } else { Vec::new() };
    let mut builder = WriterProperties::builder()
        .set_key_value_metadata(Some(schema.metadata.clone()).filter(|m| !m.is_empty()));
    for (index, leaf) in schema.parquet.columns().iter().enumerate() {
        let (scheme, codec) = match codec {
            Codec::Auto => best[index],
            Codec::Keep => (
                Scheme::Dictionary,
                schema.codecs.get(leaf.path()).copied().unwrap_or(Compression::SNAPPY),
            ),
            Codec::None => (Scheme::Dictionary, Compression::UNCOMPRESSED),
            Codec::Snappy => (Scheme::Dictionary, Compression::SNAPPY),
            Codec::Gzip => (Scheme::Dictionary, Compression::GZIP(Default::default())),
            Codec::Brotli => (Scheme::Dictionary, Compression::BROTLI(Default::default())),
            Codec::Lz4 => (Scheme::Dictionary, Compression::LZ4_RAW),
            Codec::Zstd => (Scheme::Dictionary, zstd()),
        };
        builder = choose(builder, leaf, scheme, codec);
        if schema.bloom_filters.contains(leaf.path()) {
            builder = builder
                .set_column_bloom_filter_fpp(leaf.path().clone(), BLOOM_FILTER_ERRORS)
                .set_column_bloom_filter_max_ndv(leaf.path().clone(), rows.clamp(1 << 10, 1 << 22));
        }
        // The `parquet` crate would compare these decimals as text, and write wrong statistics.
        if (leaf.physical_type(), leaf.converted_type())
            == (Physical::BYTE_ARRAY, ConvertedType::DECIMAL)
        {
            builder =
                builder.set_column_statistics_enabled(leaf.path().clone(), EnabledStatistics::None);
        }
    }
    Ok(builder)
}

/// Writes the sample in every way, and keeps the smallest for each column.
fn best_choices(schema: &TableSchema, sample: &RecordBatch) -> Result<Vec<(Scheme, Compression)>> {
    let leaves = schema.parquet.columns();
    let schemes = [Scheme::Dictionary, Scheme::Plain, Scheme::Delta];
    let codecs = [Compression::UNCOMPRESSED, Compression::SNAPPY, zstd()];
    let choices: Vec<_> =
        codecs.iter().flat_map(|&codec| schemes.map(|scheme| (scheme, codec))).collect();
    let sizes = choices.par_iter().map(|&(scheme, codec)| {
        let builder = leaves
            .iter()
            .fold(WriterProperties::builder(), |b, leaf| choose(b, leaf, scheme, codec));
        let options = ArrowWriterOptions::new()
            .with_properties(builder.build())
            .with_parquet_schema(schema.parquet.as_ref().clone())
            .with_skip_arrow_metadata(true);
        let mut writer =
            ArrowWriter::try_new_with_options(std::io::sink(), schema.arrow.clone(), options)?;
        writer.write(sample)?;
        let footer = writer.close()?;
        let size = |leaf| {
            footer.row_groups().iter().map(|g| g.column(leaf).compressed_size() as f64).sum()
        };
        Ok((0..leaves.len()).map(size).collect())
    });
    let sizes: Vec<Vec<f64>> = sizes.collect::<Result<_>>()?;
    let best = |leaf: usize| {
        let better = |best: usize, next: usize| {
            if sizes[next][leaf] * WORTHWHILE < sizes[best][leaf] { next } else { best }
        };
        choices[(0..choices.len()).fold(0, better)]
    };
    Ok((0..leaves.len()).map(best).collect())
}
