//! Finds the sections of the ELF files in an AOCX, reading only their tables.

use std::{
    cell::Cell,
    io::{Read, Seek},
    ops::Range,
};

use gatefold_model::excerpt;
use object::{Object, ObjectSection, ReadCache, ReadRef};

use crate::ParseError;

/// A file states the size of its own tables, and everything that is read of them stays in memory.
const MAX_TABLE_BYTES: u64 = 4 << 20;
/// About what it takes to remember one read.
const BYTES_PER_READ: u64 = 64;
const MAX_TEXT_BYTES: u64 = 1024;

pub(crate) struct Reader<R: Read + Seek> {
    cache: ReadCache<R>,
    spent: Cell<u64>,
}

impl<R: Read + Seek> Reader<R> {
    pub fn new(file: R) -> Self {
        Self { cache: ReadCache::new(file), spent: Cell::new(0) }
    }

    /// Parses the ELF file that takes up `range`. Errors call it `place`.
    pub fn parse(&self, range: Range<u64>, place: &'static str) -> Result<Elf<'_, R>, ParseError> {
        let window = Window { reader: self, offset: range.start, size: range.end - range.start };
        let file = object::File::parse(window);
        self.check_limit()?;
        match file {
            Ok(file) => Ok(Elf { file, window, place }),
            Err(error) => Err(ParseError::Aocx(format!("{place} is truncated or not ELF: {error}"))),
        }
    }

    fn spend(&self, bytes: u64) -> Result<(), ()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        if self.spent.get() > MAX_TABLE_BYTES { Err(()) } else { Ok(()) }
    }

    fn check_limit(&self) -> Result<(), ParseError> {
        self.spend(0).map_err(|()| {
            ParseError::Aocx(format!("its ELF tables take more than the limit of {} MiB", MAX_TABLE_BYTES >> 20))
        })
    }
}

pub(crate) struct Elf<'a, R: Read + Seek> {
    file: object::File<'a, Window<'a, R>>,
    window: Window<'a, R>,
    place: &'static str,
}

impl<R: Read + Seek> Elf<'_, R> {
    /// Where a section is in the outermost file.
    pub fn required(&self, name: &str) -> Result<Range<u64>, ParseError> {
        self.section(name)?.ok_or_else(|| ParseError::Aocx(format!("{} has no section {name}", self.place)))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>, ParseError> {
        let Some(range) = self.section(name)? else { return Ok(None) };
        let bytes = self.window.reader.cache.read_bytes_at(range.start, MAX_TEXT_BYTES.min(range.end - range.start));
        let text = String::from_utf8_lossy(bytes.map_err(|()| truncated(name))?);
        let text = text.trim_matches(|c: char| c == '\0' || c.is_whitespace());
        Ok((!text.is_empty()).then(|| excerpt(text)))
    }

    fn section(&self, name: &str) -> Result<Option<Range<u64>>, ParseError> {
        let found = self.file.section_by_name(name).map(|section| section.file_range().unwrap_or_default());
        self.window.reader.check_limit()?;
        found.map(|(offset, size)| self.window.locate(offset, size).map_err(|()| truncated(name))).transpose()
    }
}

fn truncated(section: &str) -> ParseError {
    ParseError::Aocx(format!("section {section} is truncated"))
}

/// A part of the file.
struct Window<'a, R: Read + Seek> {
    reader: &'a Reader<R>,
    offset: u64,
    size: u64,
}

impl<R: Read + Seek> Window<'_, R> {
    fn locate(self, offset: u64, size: u64) -> Result<Range<u64>, ()> {
        let end = offset.checked_add(size).filter(|end| *end <= self.size).ok_or(())?;
        Ok(self.offset + offset..self.offset + end)
    }
}

impl<R: Read + Seek> Copy for Window<'_, R> {}

impl<R: Read + Seek> Clone for Window<'_, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, R: Read + Seek> ReadRef<'a> for Window<'a, R> {
    fn len(self) -> Result<u64, ()> {
        Ok(self.size)
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        let range = self.locate(offset, size)?;
        self.reader.spend(size + BYTES_PER_READ)?;
        self.reader.cache.read_bytes_at(range.start, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        let range = self.locate(range.start, range.end.checked_sub(range.start).ok_or(())?)?;
        self.reader.spend(BYTES_PER_READ)?;
        let bytes = self.reader.cache.read_bytes_at_until(range, delimiter)?;
        self.reader.spend(<[u8]>::len(bytes) as u64).map(|()| bytes)
    }
}
