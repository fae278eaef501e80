//! Writes Parquet files whose column chunks have about the sizes in a schema.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use colfs_format::{sidecar_name, sidecar_of};
use colfs_workload::rainbow::Column;
use parquet::basic::{Repetition, Type as Physical};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};
use twox_hash::XxHash3_64;

/// The rows in every generated row group.
const ROWS: usize = 2048;
/// The bytes of a chunk that are not values: a page header and the definition levels.
const CHUNK_OVERHEAD: f64 = 32.0;
/// Each value has a length of this many bytes before it.
const LENGTH_BYTES: usize = 4;
/// The shortest value. A small chunk gets fewer values rather than shorter ones.
const MIN_VALUE_BYTES: usize = 12;
/// The bytes of data that each checksum in a `.crc` sidecar covers.
const CHECKSUM_BLOCK: u32 = 512;

/// Options for generating a table's files.
#[derive(Clone, Copy, Debug)]
pub struct GenerateOptions {
    pub files: usize,
    /// The row groups in each file.
    pub row_groups: usize,
    /// Also write the `.crc` sidecars that Spark leaves beside local files.
    pub crc: bool,
    /// Seeds the random values, so that equal seeds give equal files.
    pub seed: u64,
}

/// Fills `dir` with new files, and returns their paths. A column has the same values wherever it is
/// in the schema. `progress` gets the count of finished files, and stops the work by returning an
/// error.
pub fn write_table(
    dir: &Path,
    schema: &[Column],
    generated: &GenerateOptions,
    mut progress: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(dir)?;
    let write = |number: usize| {
        let path = dir.join(format!("part-{number:05}.parquet"));
        write_file(File::create_new(&path)?, schema, generated, number)?;
        if generated.crc {
            write_checksums(&path)?;
        }
        progress(number + 1).map(|()| path)
    };
    (0..generated.files).map(write).collect()
}

fn write_file(
    file: File,
    schema: &[Column],
    generated: &GenerateOptions,
    number: usize,
) -> Result<()> {
    let field = |column: &Column| {
        let field = Type::primitive_type_builder(&column.name, Physical::BYTE_ARRAY);
        field.with_repetition(Repetition::OPTIONAL).build().map(Arc::new)
    };
    let fields = schema.iter().map(field).collect::<Result<_, _>>()?;
    let root = Arc::new(Type::group_type_builder("table").with_fields(fields).build()?);
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .build();

    let mut writer = SerializedFileWriter::new(BufWriter::new(&file), root, properties.into())?;
    for row_group in 0..generated.row_groups {
        let mut group = writer.next_row_group()?;
        for column in schema {
            let place = format!("{number} {row_group} {}", column.name);
            let values = values(
                column.bytes,
                XxHash3_64::oneshot_with_seed(generated.seed, place.as_bytes()),
            );
            let levels: Vec<i16> = (0..ROWS).map(|row| i16::from(row < values.len())).collect();
            let mut chunk =
                group.next_column()?.expect("the writer has every column of the schema");
            chunk.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None)?;
            chunk.close()?;
        }
        group.close()?;
    }
    writer.into_inner()?.flush()?;
    Ok(file.sync_all()?)
}

/// Incompressible values that encode to about `bytes`. A small chunk leaves most rows null.
fn values(bytes: f64, seed: u64) -> Vec<ByteArray> {
    let bytes = (bytes - CHUNK_OVERHEAD).max(0.0) as usize;
    let each = bytes.div_ceil(ROWS).max(LENGTH_BYTES + MIN_VALUE_BYTES);
    let (count, width) = (bytes / each, each - LENGTH_BYTES);
    let mut noise = vec![0; count * width];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut noise);
    let noise = Bytes::from(noise);
    (0..count).map(|row| noise.slice(row * width..(row + 1) * width).into()).collect()
}

/// Writes Hadoop's sidecar for the file at `path`.
pub fn write_checksums(path: &Path) -> io::Result<()> {
    let name = sidecar_name(path.file_name().unwrap_or_default());
    let sidecar = File::create_new(path.with_file_name(name))?;
    let sums = sidecar_of(io::BufReader::new(File::open(path)?), CHECKSUM_BLOCK)?;
    (&sidecar).write_all(&sums).and_then(|()| sidecar.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_have_the_sizes_asked_for() {
        let dir = tempfile::tempdir().unwrap();
        let sizes = [48.0, 700.0, 30_000.0, 3e6];
        let schema =
            sizes.map(|bytes| Column { name: format!("c{bytes}"), kind: "int".into(), bytes });
        let generated = GenerateOptions { files: 1, row_groups: 2, crc: false, seed: 1 };
        let paths = write_table(dir.path(), &schema, &generated, |_| Ok(())).unwrap();

        let map = colfs_format::map_bytes(&fs::read(&paths[0]).unwrap()).unwrap();
        assert_eq!(map.chunks().len(), 8);
        for chunk in map.chunks() {
            let wanted = sizes[chunk.column as usize];
            assert!((chunk.size() as f64 - wanted).abs() < 20.0 + wanted / 100.0, "{chunk:?}");
        }
        assert!(write_table(dir.path(), &schema, &generated, |_| Ok(())).is_err(), "it overwrote");
    }
}
