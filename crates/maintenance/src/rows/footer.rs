//! An input file, and what its footer says.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use colfs_format::{Unmapped, map_columns};
use colfs_system::read_range;
use parquet::basic::{ConvertedType as Converted, Type as Physical};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::{DataFile, Totals};

const JULIAN_DAY_OF_1970: i128 = 2_440_588;
/// From this day on, Spark's legacy (Julian) and Gregorian calendars agree.
const JULIAN_DAY_OF_1900: i128 = 2_415_021;
const NANOS_IN_A_DAY: i128 = 86_400_000_000_000;

/// An open Parquet input file and its parsed footer.
pub(crate) struct Footer {
    file: Arc<File>,
    bytes: u64,
    pub metadata: ParquetMetaData,
}

/// Which units of an INT64 timestamp can hold all the INT96 values seen so far exactly.
#[derive(Clone, Copy)]
pub(crate) struct TimestampUnits {
    pub micros: bool,
    pub nanos: bool,
}

impl Footer {
    /// Opens a file and parses its footer. Refuses ORC, and Parquet with columns in other files.
    pub(crate) fn read(data: &DataFile) -> Result<Self> {
        let read = || {
            let file = File::open(&data.path)?;
            // Run colfs's parser first: it is bounded in time and memory, and has clearer errors.
            match map_columns(data.bytes, |bytes| read_range(&file, bytes)) {
                Ok(map) => {
                    ensure!(map.groups().is_empty(), "it is ORC, and only Parquet is rewritten")
                }
                Err(Unmapped::Empty) => {}
                Err(reason) => return Err(reason.into()),
            }
            let metadata = ParquetMetaDataReader::new().parse_and_finish(&file)?;
            let mut chunks = metadata.row_groups().iter().flat_map(|group| group.columns());
            ensure!(
                chunks.all(|c| c.file_path().is_none_or(str::is_empty)),
                "it has columns in other files"
            );
            Ok(Self { file: file.into(), bytes: data.bytes, metadata })
        };
        read().with_context(|| format!("cannot read {}", data.path.display()))
    }

    /// The file's size and its counts of rows and row groups.
    pub(crate) fn totals(&self) -> Totals {
        let groups = self.metadata.row_groups();
        let rows =
            groups.iter().map(|group| group.num_rows().max(0) as u64).fold(0, u64::saturating_add);
        Totals { files: 1, bytes: self.bytes, rows, row_groups: groups.len() as u64, runs: 0 }
    }

    /// The value of `key` in the footer's key-value metadata. A key without a value gives `""`.
    pub(crate) fn value_of(&self, key: &str) -> Option<&str> {
        let mut pairs = self.metadata.file_metadata().key_value_metadata()?.iter();
        Some(pairs.find(|pair| pair.key == key)?.value.as_deref().unwrap_or_default())
    }

    /// Whether Spark reads the file's old dates by the Julian calendar. `None` if it has no date or
    /// timestamp column.
    pub(crate) fn is_julian(&self) -> Option<bool> {
        let has_dates = self.metadata.file_metadata().schema_descr().columns().iter().any(|leaf| {
            leaf.physical_type() == Physical::INT96
                || matches!(
                    leaf.converted_type(),
                    Converted::DATE | Converted::TIMESTAMP_MILLIS | Converted::TIMESTAMP_MICROS
                )
        });
        has_dates.then(|| self.is_legacy("org.apache.spark.legacyDateTime", "3.0"))
    }

    fn is_legacy(&self, key: &str, until: &str) -> bool {
        self.value_of(key).is_some()
            || self.value_of("org.apache.spark.version").is_some_and(|version| version < until)
    }

    /// Reads every INT96 value, and clears the units in `fits` that cannot hold it. Fails if no
    /// unit is left, or if converting a value would change the calendar that Spark reads it by.
    pub(crate) fn check_int96(&self, fits: &mut TimestampUnits) -> Result<()> {
        let shifts =
            Some(self.is_legacy("org.apache.spark.legacyINT96", "3.1")) != self.is_julian();
        for group in self.metadata.row_groups() {
            for chunk in group.columns().iter().filter(|c| c.column_type() == Physical::INT96) {
                let pages = SerializedPageReader::new(
                    self.file.clone(),
                    chunk,
                    group.num_rows() as usize,
                    None,
                )?;
                let mut reader =
                    ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), Box::new(pages));
                let (mut definitions, mut repetitions, mut values) = Default::default();
                while reader
                    .read_records(
                        8192,
                        Some(&mut definitions),
                        Some(&mut repetitions),
                        &mut values,
                    )?
                    .0
                    > 0
                {
                    for value in values.drain(..) {
                        let [low, high, day] = [0, 1, 2].map(|word| value.data()[word]);
                        let of_day = i128::from((u64::from(high) << 32 | u64::from(low)) as i64);
                        let nanos =
                            (i128::from(day as i32) - JULIAN_DAY_OF_1970) * NANOS_IN_A_DAY + of_day;
                        ensure!(
                            !shifts || i128::from(day as i32) >= JULIAN_DAY_OF_1900,
                            "Spark would read the old INT96 values of {} by another calendar",
                            chunk.column_path()
                        );
                        fits.micros &= nanos % 1000 == 0 && i64::try_from(nanos / 1000).is_ok();
                        fits.nanos &= i64::try_from(nanos).is_ok();
                    }
                    definitions.clear();
                    repetitions.clear();
                }
                ensure!(
                    fits.micros || fits.nanos,
                    "the INT96 values of {} fit neither micro- nor nanoseconds in 64 bits",
                    chunk.column_path()
                );
            }
        }
        Ok(())
    }
}
