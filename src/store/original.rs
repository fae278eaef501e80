//! Reads a file's original bytes, whether or not it has been replaced.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use colfs_format::whole_pages;
use colfs_system::read_range;

use super::{Layout, damaged};
use crate::device::{self};

#[derive(Clone, Copy)]
pub enum Original<'a> {
    /// A file that is itself, and its size.
    Plain(&'a File, u64),
    /// The layout inside a replacement.
    Held(&'a Layout),
}

impl<'a> Original<'a> {
    pub fn of(file: &'a File, size: u64, embedded: Option<&'a Layout>) -> Self {
        embedded.map_or(Self::Plain(file, size), Self::Held)
    }

    pub fn size(self) -> u64 {
        match self {
            Self::Plain(_, size) => size,
            Self::Held(layout) => layout.header.source.size,
        }
    }

    pub fn read(self, bytes: Range<u64>) -> io::Result<Vec<u8>> {
        if let Self::Plain(file, _) = self {
            return read_range(file, bytes);
        }
        let pages = whole_pages(&bytes);
        let mut buffer = vec![0; (pages.end - pages.start) as usize];
        self.read_pages(pages.start, &mut buffer)?;
        buffer.truncate((bytes.end - pages.start) as usize);
        Ok(buffer.split_off((bytes.start - pages.start) as usize))
    }

    /// Fills whole `pages`, with zeros past the end.
    pub(super) fn read_pages(self, offset: u64, mut pages: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Plain(file, size) => {
                let (data, padding) = pages.split_at_mut(pages.len().min((size - offset) as usize));
                padding.fill(0);
                file.read_exact_at(data, offset)
            }
            Self::Held(layout) => {
                for run in layout.pages.runs(offset..offset + pages.len() as u64) {
                    let copy = run.copies.first().zip(pages.split_off_mut(..run.size() as usize));
                    let (&copy, part) = copy.ok_or_else(|| damaged("it lacks a page"))?;
                    layout.read(copy, run.source.start, part)?;
                }
                Ok(())
            }
        }
    }

    /// Starts the device on `pages`.
    pub(super) fn fetch(self, pages: &Range<u64>) {
        match self {
            Self::Plain(file, _) => device::fetch(file, pages),
            Self::Held(layout) => {
                layout
                    .pages
                    .gather(pages.clone())
                    .iter()
                    .for_each(|run| device::fetch(&layout.file, run));
            }
        }
    }
}
