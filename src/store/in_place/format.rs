//! How a replacement is known: by its first bytes, and by an attribute that saves `stat` a seek.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use bytes::{Buf, BufMut};
use colfs_format::PAGE;
use colfs_system::{path_of, read_range, reopen};
use rustix::fs::{OFlags, fgetxattr, getxattr};
use rustix::io::Errno;
use twox_hash::XxHash3_64;

use crate::source::{FileVersion, Time, xattr};
use crate::store::header::HEADER_BYTES;
use crate::store::{Header, Layout, PlanId, damaged};

pub(crate) const XATTR: &str = "user.colfs";
/// No Parquet page starts with the second part.
const MAGIC: &[u8; 12] = b"PAR1COLFSREP";
const VERSION: u32 = 1;
pub(crate) const PROLOGUE_BYTES: u64 = 40;
const MARKER_BYTES: usize = 44;
/// How every Parquet file starts and ends.
const PARQUET_MAGIC: &[u8; 4] = b"PAR1";
pub(crate) const CUT_SHORT: &str = "it was cut short after it was reordered";

/// What comes before a replacement's layout.
#[derive(Clone, Copy, Debug)]
pub struct Prologue {
    pub size: u64,
    /// Of everything after the layout's pages.
    pub trailer_checksum: u32,
    /// The block size and the checksum of the original's sidecar, or zeros if it had none.
    pub sidecar: (u32, u32),
}

impl Prologue {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u32_le(VERSION);
        bytes.put_u64_le(self.size);
        for number in [self.trailer_checksum, self.sidecar.0, self.sidecar.1] {
            bytes.put_u32_le(number);
        }
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// `None` if the file does not start as a replacement does.
    pub fn read(file: &File) -> io::Result<Option<Self>> {
        match read_range(file, 0..PROLOGUE_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            bytes => decode_prologue(&bytes?),
        }
    }
}

pub fn decode_prologue(bytes: &[u8]) -> io::Result<Option<Prologue>> {
    let Some(mut rest) = bytes.get(..PROLOGUE_BYTES as usize).and_then(|b| b.strip_prefix(MAGIC))
    else {
        return Ok(None);
    };
    if rest.get_u32_le() != VERSION {
        return Err(damaged("its format version is unknown"));
    }
    let size = rest.get_u64_le();
    let [trailer_checksum, block, sidecar, checksum] = [(); 4].map(|()| rest.get_u32_le());
    match checksum == crc32fast::hash(&bytes[..PROLOGUE_BYTES as usize - 4]) {
        true => Ok(Some(Prologue { size, trailer_checksum, sidecar: (block, sidecar) })),
        false => Err(damaged("its first bytes fail their checksum")),
    }
}

/// The value of [`XATTR`]. A copy without it is an ordinary Parquet file to the mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marker {
    pub original_size: u64,
    pub plan: PlanId,
    /// The replacement's own. The attribute outlasts a rewrite behind the mount, and these do not.
    size: u64,
    mtime: Time,
    /// A hash of its prologue and header.
    seal: u64,
}

impl Marker {
    pub(super) fn new(file: &File, header: &Header) -> io::Result<Self> {
        let (FileVersion { size: original_size, mtime, .. }, plan) = (header.source, header.plan);
        Ok(Self { original_size, plan, size: file.metadata()?.len(), mtime, seal: seal(file)? })
    }

    /// A replacement is whole pages long, which spares nearly every other file a system call.
    pub(crate) fn is_possible(version: &FileVersion) -> bool {
        version.size > 0 && version.size.is_multiple_of(PAGE)
    }

    /// That of the regular file behind `fd`, which may be an `O_PATH` descriptor.
    /// It finds only a whole replacement, and is cheap enough for every `stat`.
    pub(crate) fn of(fd: impl AsFd, version: &FileVersion) -> io::Result<Option<Self>> {
        if !Self::is_possible(version) {
            return Ok(None);
        }
        let Some(marker) = Self::read(&fd, |value| getxattr(path_of(&fd), XATTR, value))? else {
            return Ok(None);
        };
        let holds = marker.size == version.size
            && (marker.mtime == version.mtime
                || seal(&reopen(&fd, OFlags::RDONLY)?)? == marker.seal);
        Ok(holds.then_some(marker))
    }

    /// That of a file that is about to be read. It takes no descriptor, and fails for a
    /// replacement that was cut short, whose bytes are no version of the file.
    pub(crate) fn of_open(file: &File, version: &FileVersion) -> io::Result<Option<Self>> {
        let is_cut_short = || {
            let size = version.size;
            // A program that edits footers leaves a whole Parquet file.
            io::Result::Ok(
                size > PARQUET_MAGIC.len() as u64
                    && starts_as_replacement(file, size)?
                    && read_range(file, size - PARQUET_MAGIC.len() as u64..size)? != PARQUET_MAGIC,
            )
        };
        match Self::read(file, |value| fgetxattr(file, XATTR, value)) {
            Ok(Some(marker)) if version.size == marker.size => {
                Ok((marker.mtime == version.mtime || seal(file)? == marker.seal).then_some(marker))
            }
            Ok(Some(marker)) if version.size < marker.size && is_cut_short()? => {
                Err(damaged(CUT_SHORT))
            }
            // A filesystem whose attributes fail must still be able to serve ordinary files.
            Err(error) if starts_as_replacement(file, version.size).unwrap_or(true) => Err(error),
            _ => Ok(None),
        }
    }

    /// The attribute as `get` gives it, whether or not it still fits the file.
    fn read(
        fd: impl AsFd,
        get: impl FnOnce(&mut [u8; MARKER_BYTES]) -> rustix::io::Result<usize>,
    ) -> io::Result<Option<Self>> {
        let mut bytes = [0; MARKER_BYTES];
        match get(&mut bytes) {
            Ok(MARKER_BYTES) => {}
            Ok(_) | Err(Errno::NODATA | Errno::NOTSUP | Errno::RANGE) => return Ok(None),
            Err(Errno::ACCESS) if !is_marked(fd)? => return Ok(None),
            Err(errno) => return Err(errno.into()),
        }
        let mut rest = &bytes[..];
        let [original_size, plan, size, seal] = [(); 4].map(|()| rest.get_u64_le());
        let mtime = Time { seconds: rest.get_i64_le(), nanos: rest.get_u32_le() };
        Ok(Some(Self { original_size, plan: PlanId(plan), size, mtime, seal }))
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for number in [self.original_size, self.plan.0, self.size, self.seal] {
            bytes.put_u64_le(number);
        }
        bytes.put_i64_le(self.mtime.seconds);
        bytes.put_u32_le(self.mtime.nanos);
        bytes
    }

    pub(crate) fn extra_bytes(&self) -> u64 {
        self.size.saturating_sub(self.original_size)
    }

    /// The layout of the file that this is on.
    pub(crate) fn open(&self, file: &Arc<File>) -> io::Result<Layout> {
        match seal(file)? == self.seal {
            true => Layout::open_whole(file.clone(), PROLOGUE_BYTES),
            false => Err(damaged("its first bytes have changed")),
        }
    }
}

fn seal(file: &File) -> io::Result<u64> {
    Ok(XxHash3_64::oneshot(&read_range(file, 0..PROLOGUE_BYTES + HEADER_BYTES as u64)?))
}

/// Whether the file behind `fd` has the attribute, which may have outlasted a rewrite.
pub(crate) fn is_marked(fd: impl AsFd) -> io::Result<bool> {
    match xattr::names(fd) {
        Err(Errno::NOTSUP) => Ok(false),
        names => Ok(names?.contains(&XATTR.into())),
    }
}

/// Whether a file of `size` bytes, however few, agrees with the start of a replacement.
pub(crate) fn starts_as_replacement(file: &File, size: u64) -> io::Result<bool> {
    Ok(MAGIC.starts_with(&read_range(file, 0..size.min(MAGIC.len() as u64))?))
}

/// The layout of a file that starts as a replacement does, if its length and its footer are still
/// as they were written. Otherwise it may hold rows that its original lacks.
pub(crate) fn check(file: &File) -> io::Result<Option<(Prologue, Layout)>> {
    let Some(prologue) = Prologue::read(file)? else { return Ok(None) };
    let changed = || damaged("it was changed or damaged after it was reordered");
    if prologue.size != file.metadata()?.len() {
        return Err(changed());
    }
    let layout = Layout::open_whole(file.try_clone()?.into(), PROLOGUE_BYTES)?;
    let mut checksum = crc32fast::Hasher::new();
    for start in (layout.pages.data().end.0..prologue.size).step_by(1 << 20) {
        checksum.update(&read_range(file, start..prologue.size.min(start + (1 << 20)))?);
    }
    if checksum.finalize() == prologue.trailer_checksum {
        Ok(Some((prologue, layout)))
    } else {
        Err(changed())
    }
}
